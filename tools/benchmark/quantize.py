"""Measure the latency of int8 files from cnnx, `quantize_static`, LiteRT and OpenVINO with NNCF.

The networks are untrained, so the budget is disabled. quantized_accuracy.py measures accuracy.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import cnnx
from cnnx.runtime.latency import compute_speedup
from tools.benchmark import baselines
from tools.benchmark.inference_latency import measure_latencies
from tools.benchmark.int8_baselines import get_int8_baseline
from tools.benchmark.keras_export import get_keras_export
from tools.benchmark.tables import MarkdownTable, format_milliseconds

COLUMNS = ["Keras", "`quantize_static`", "LiteRT int8", "NNCF", "cnnx float", "cnnx int8"]
RATIOS = ["int8 / Keras", "int8 / cnnx float", "int8 / LiteRT int8", "int8 / NNCF"]


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # A subprocess keeps TensorFlow's threads and memory out of the measurements.
        command = [sys.executable, "-m", __name__, scratch, *names]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
        samples = {name: np.load(Path(scratch, f"{name}.npy")) for name in names}
        for rank, title in ((4, "2-D network"), (3, "1-D network")):
            if selected := [name for name in names if samples[name].ndim == rank]:
                table = MarkdownTable(title, COLUMNS, RATIOS)
                for name in selected:
                    table.add_row(
                        name, *_measure_row(name, Path(scratch, f"{name}.onnx"), samples[name])
                    )
                table.print_means()
                print()


def _measure_row(
    name: str, exported: Path, samples: np.ndarray
) -> tuple[list[str], list[float | None]]:
    x, int8, failures = samples[:1], exported.with_suffix(".int8.onnx"), {}
    calls = {"cnnx float": baselines.bind_onnxruntime(exported, x)}
    try:
        cnnx.quantize(exported, int8, samples, max_drop=100, threads=baselines.THREAD_COUNT)
        calls["cnnx int8"] = baselines.bind_onnxruntime(int8, x)
    except cnnx.BudgetError:
        failures["cnnx int8"] = "not written"
    extra_feeds = get_keras_export(name)[1]
    loaders = {
        "Keras": lambda: baselines.load_keras_baseline(name, x),
        "`quantize_static`": lambda: baselines.bind_onnxruntime(
            get_int8_baseline(name, ".onnx"), x, extra_feeds
        ),
        "LiteRT int8": lambda: baselines.bind_litert(get_int8_baseline(name, ".tflite"), x),
        "NNCF": lambda: baselines.bind_openvino(get_int8_baseline(name, ".xml"), x),
    }
    for label, load in loaders.items():
        try:
            (run := load())()
            calls[label] = run
        except Exception:  # The runtimes share no exception class.
            failures[label] = "fails"
    seconds = measure_latencies(calls)
    # Where no int8 file is written, the user deploys the float one.
    deployed = seconds.get("cnnx int8", seconds["cnnx float"])
    baseline_seconds = (
        seconds.get(label) for label in ("Keras", "cnnx float", "LiteRT int8", "NNCF")
    )
    cells = [failures.get(column) or format_milliseconds(seconds[column]) for column in COLUMNS]
    return cells, [
        baseline and compute_speedup(baseline, deployed) for baseline in baseline_seconds
    ]


def _export_networks(directory: str, *names: str) -> None:
    from tools.model_zoo import networks

    for name in names:
        model, _ = networks.build_network(name)
        np.save(Path(directory, f"{name}.npy"), networks.generate_inputs(model, batch_size=4)[0])
        cnnx.export(model, Path(directory, f"{name}.onnx"))


if __name__ == "__main__":
    _export_networks(*sys.argv[1:])
