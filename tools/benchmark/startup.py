"""Measure the startup time of the command line, and the overhead of `Session.run`."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

import cnnx
from cnnx.runtime.latency import compute_speedup, interleave_calls

MODELS = Path(__file__).parents[2] / "models"
COMMAND = Path(sys.executable).with_name("cnnx")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        digits, mnist = Path(scratch, "digits.onnx"), Path(scratch, "mnist_cnn.onnx")
        _run_command(COMMAND, "export", MODELS / "digits.keras", "-o", digits)
        _run_command(COMMAND, "export", MODELS / "mnist_cnn.py", "-o", mnist)
        print("| Call | ms | Times the first |\n|---|---|---|")
        commands = {
            '`python -c "import onnxruntime"`': (sys.executable, "-c", "import onnxruntime"),
            "`cnnx --help`": (COMMAND, "--help"),
            "`cnnx run` on ten digits": (COMMAND, "run", digits, MODELS / "sample_digits.npy"),
        }
        calls = {name: partial(_run_command, *arguments) for name, arguments in commands.items()}
        _print_rows(interleave_calls(calls, round_count=15))

        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        baseline, session = ort.InferenceSession(mnist, options), cnnx.Session(mnist, threads=1)
        feeds = {spec.name: np.ones((1, *spec.shape[1:]), spec.dtype) for spec in session.inputs}
        calls = {
            "plain onnxruntime on `mnist_cnn`, one thread": partial(baseline.run, None, feeds),
            "`Session.run`": partial(session.run, feeds),
        }
        print("\n| Call | ms | Times the first |\n|---|---|---|")
        _print_rows(interleave_calls(calls, round_count=41, seconds_per_round=0.05))


def _run_command(*arguments: object) -> None:
    subprocess.run(list(map(str, arguments)), check=True, capture_output=True)


def _print_rows(seconds: dict[str, list[float]]) -> None:
    first = next(iter(seconds.values()))
    for name, times in seconds.items():
        ratio = compute_speedup(times, first)
        print(f"| {name} | {statistics.median(times) * 1e3:.3g} | {ratio:.2f}x |")
