"""Measure portable files, x86 files and Keras's export without onnxruntime's NCHWc layout.

ARM processors lack that layout, but have other kernels too, so these are no ARM timings.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from cnnx.runtime.latency import compute_speedup
from tools.benchmark.baselines import bind_onnxruntime
from tools.benchmark.inference_latency import measure_latencies
from tools.benchmark.keras_export import get_keras_export
from tools.benchmark.tables import MarkdownTable, format_milliseconds

COLUMNS = ["Keras", "x86", "portable"]


def main(names: list[str]) -> None:
    table = MarkdownTable("Network", COLUMNS, ["portable / Keras", "portable / x86"])
    for name in names:
        keras_path, feeds = get_keras_export(name)
        x, calls = next(iter(feeds.values())), {}
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", __name__, scratch, name]
            subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
            for column in COLUMNS:
                path = keras_path if column == "Keras" else Path(scratch, f"{column}.onnx")
                try:
                    calls[column] = bind_onnxruntime(path, x, feeds, ["NchwcTransformer"])
                except Exception:  # onnxruntime's exceptions have no common base class.
                    if column != "Keras":
                        raise
        seconds = measure_latencies(calls, total_seconds=5)
        cells = [format_milliseconds(seconds[c]) if c in seconds else "fails" for c in COLUMNS]
        baselines = map(seconds.get, COLUMNS[:2])
        table.add_row(
            name, cells, [s and compute_speedup(s, seconds["portable"]) for s in baselines]
        )
    table.print_means()


if __name__ == "__main__":
    import cnnx
    from tools.model_zoo import networks

    model, _ = networks.build_network(sys.argv[2])
    for target in COLUMNS[1:]:
        cnnx.export(model, Path(sys.argv[1], f"{target}.onnx"), target=target)
