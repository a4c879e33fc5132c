"""Measure the latency of default and tuned files on onnxruntime, and of every baseline."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from cnnx.runtime.latency import compute_speedup, interleave_calls
from tools.benchmark.baselines import (
    BASELINE_LOADERS,
    THREAD_COUNT,
    InferenceCall,
    bind_onnxruntime,
)
from tools.benchmark.keras_export import get_keras_export
from tools.benchmark.tables import MarkdownTable, format_milliseconds

_SECONDS = 16  # For each network and batch size, unless five rounds take longer.
RATIOS = ["cnnx / Keras", "tuned / Keras", "tuned / best baseline"]


def main(names: list[str], batch: int = 1) -> None:
    table = MarkdownTable(f"Network, batch {batch}", [*BASELINE_LOADERS, "cnnx", "tuned"], RATIOS)
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            # A subprocess keeps TensorFlow's threads and memory out of the measurements.
            command = [sys.executable, "-m", __name__, scratch, name, str(batch)]
            subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
            seconds, failures = _measure_network(name, Path(scratch), batch)
        cells = [
            failures.get(c) or format_milliseconds(seconds[c])
            for c in (*BASELINE_LOADERS, "cnnx", "tuned")
        ]
        keras_seconds = seconds.get("Keras")
        ratios = [
            keras_seconds and compute_speedup(keras_seconds, seconds[variant])
            for variant in ("cnnx", "tuned")
        ]
        speedups = [
            compute_speedup(seconds[baseline], seconds["tuned"])
            for baseline in BASELINE_LOADERS
            if baseline in seconds
        ]
        table.add_row(name, cells, [*ratios, min(speedups, default=None)])
    table.print_means()


def _measure_network(
    name: str, directory: Path, batch: int
) -> tuple[dict[str, list[float]], dict[str, str]]:
    x, expected = np.load(directory / "keras.npz").values()
    calls: dict[str, InferenceCall] = {}
    failures = {}
    for variant in ("cnnx", "tuned"):
        calls[variant] = bind_onnxruntime(directory / f"{variant}.onnx", x)
        assert is_output_close(calls[variant], expected), f"{variant} is wrong on {name}"
    get_keras_export(name)
    for baseline, load in BASELINE_LOADERS.items():
        try:
            if is_output_close(run := load(name, x), expected):
                calls[baseline] = run
            else:
                failures[baseline] = "wrong"
        except Exception:  # The runtimes share no exception class.
            failures[baseline] = "fails"
    return measure_latencies(calls), failures


def is_output_close(run: InferenceCall, expected: np.ndarray) -> bool:
    return np.allclose(run()[0], expected, rtol=0, atol=1e-3 * np.abs(expected).max())


def measure_latencies(
    calls: dict[str, InferenceCall],
    seconds_per_round: float = 0.06,
    total_seconds: float = _SECONDS,
) -> dict[str, list[float]]:
    first = interleave_calls(calls, round_count=1, seconds_per_round=seconds_per_round)
    round_seconds = sum(max(seconds, seconds_per_round) for (seconds,) in first.values())
    round_count = max(int(total_seconds / round_seconds), 5)
    return interleave_calls(calls, round_count=round_count, seconds_per_round=seconds_per_round)


def _export_network(directory: Path, name: str, batch: int) -> None:
    import cnnx
    from tools.model_zoo import networks

    model, _ = networks.build_network(name)
    (x,) = networks.generate_inputs(model, batch)
    np.savez(directory / "keras.npz", x, model(x))
    cnnx.export(model, directory / "cnnx.onnx")
    cnnx.export(model, directory / "tuned.onnx", tune=True, threads=THREAD_COUNT, batch=batch)


if __name__ == "__main__":
    _export_network(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
