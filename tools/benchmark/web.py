"""Measure web files, x86 files, Keras's export and LiteRT.js on WebAssembly, on one thread."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import Error

from cnnx.runtime.latency import compute_speedup
from tools.benchmark.baselines import get_converted_path
from tools.benchmark.keras_export import get_keras_export
from tools.benchmark.tables import MarkdownTable, format_milliseconds
from tools.benchmark.web_runtime import WebPage, open_web_runtime

COLUMNS = ["Keras", "LiteRT.js", "x86", "web", "web int8"]
RATIOS = ["web / Keras", "web / LiteRT.js", "int8 / web", "size, web / x86"]
_SECONDS = 8


def main(names: list[str]) -> None:
    table = MarkdownTable("Network", [*COLUMNS, "load, s: x86, web"], RATIOS)
    with open_web_runtime() as open_page:
        for name in names:
            with tempfile.TemporaryDirectory() as scratch:
                # A subprocess keeps TensorFlow's threads and memory out of the measurements.
                command = [sys.executable, "-m", __name__, scratch, name]
                subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
                page = open_page()
                table.add_row(name, *_measure_row(page, name, Path(scratch)))
                page.page.close()
    table.print_means()


def _measure_row(page: WebPage, name: str, directory: Path) -> tuple[list[str], list[float | None]]:
    x, expected = np.load(directory / "keras.npz").values()
    keras_path, feeds = get_keras_export(name)
    paths = {"Keras": keras_path, "LiteRT.js": get_converted_path(name, "1.tflite")}
    paths |= {column: directory / f"{column}.onnx" for column in COLUMNS[2:]}
    models, failures = {}, {column: "not written" for column in paths if not paths[column].exists()}
    for column in (column for column in COLUMNS if column not in failures):
        inputs = [x, *list(feeds.values())[1:]] if column == "Keras" else [x]
        try:
            model = page.load_model(paths[column], inputs)
        except Error:
            failures[column] = "fails"
            continue
        tolerance = 1e-3 * np.abs(expected).max()
        if column == "web int8" or np.allclose(model.output, expected.ravel(), 0, tolerance):
            models[column] = model
        else:
            failures[column] = "wrong"
    seconds = page.measure_latencies(models, _SECONDS)
    cells = [failures.get(column) or format_milliseconds(seconds[column]) for column in COLUMNS]
    cells.append(", ".join(f"{models[column].load_seconds:.1f}" for column in ("x86", "web")))
    pairs = [("Keras", "web"), ("LiteRT.js", "web"), ("web", "web int8")]
    ratios = [
        compute_speedup(seconds[a], seconds[b]) if {a, b} <= seconds.keys() else None
        for a, b in pairs
    ]
    return cells, [*ratios, paths["web"].stat().st_size / paths["x86"].stat().st_size]


def _export_network(directory: Path, name: str) -> None:
    import cnnx
    from tools.model_zoo import networks

    model, (x,) = networks.build_network(name)
    np.savez(directory / "keras.npz", x, model(x))
    for target in ("x86", "web"):
        cnnx.export(model, directory / f"{target}.onnx", target=target)
    try:
        cnnx.quantize(directory / "web.onnx", directory / "web int8.onnx", x, max_drop=100)
    except cnnx.BudgetError as error:
        print(error, file=sys.stderr)


if __name__ == "__main__":
    _export_network(Path(sys.argv[1]), sys.argv[2])
