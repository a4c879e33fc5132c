"""Time every command and API function on a tiny model, ResNet-50, and jobs of ten times the size.

The default job is ten convolutions on 200 images of 32x32. 10x-side has 100 times the pixels.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import cnnx
from tools.benchmark.process_metrics import measure_command
from tools.model_zoo import networks

_QUANTIZE = "-o int8.onnx --data data.npy --allow-slower --max-drop 100"
COMMANDS = [
    "export model.keras",
    "inspect model.keras",
    "inspect model.onnx",
    "verify model.onnx",
    "verify model.onnx --source model.keras --data data.npy",
    "run model.onnx data.npy -o out.csv",
    "bench model.onnx",
    "optimize model.onnx -o again.onnx",
    f"quantize model.onnx {_QUANTIZE}",
]


def _build_conv_stack(depth: int = 10, side: int = 32) -> keras.Model:
    x = image = keras.Input((side, side, 3))
    x = layers.Rescaling(1 / 255)(x)
    for _ in range(depth):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same")(x)))
    return keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


# Each job's model, and its number of samples.
JOBS: dict[str, tuple[networks.ModelFactory, int]] = {
    "tiny": (partial(_build_conv_stack, depth=1, side=8), 200),
    "default": (_build_conv_stack, 200),
    "10x-depth": (partial(_build_conv_stack, depth=100), 200),
    "10x-side": (partial(_build_conv_stack, side=320), 200),
    "10x-samples": (_build_conv_stack, 2000),
    "resnet50": (networks.ZOO["resnet50"], 200),
}


def main(jobs: list[str]) -> None:
    def measure_job(directory: Path) -> Iterator[tuple[str, str]]:
        for command in COMMANDS:
            cost = measure_command(command.split(), directory)
            if cost.exit_code:
                raise SystemExit(f"cnnx {command} failed:\n{cost.stderr}")
            times = _format_seconds(cost.seconds, cost.cpu_seconds)
            yield command.partition(" -o ")[0], f"{times}, {cost.peak_bytes / 1e6:.0f} MB"

    _print_table(jobs or list(JOBS), measure_job)


def measure_functions(jobs: list[str]) -> None:
    def measure_job(directory: Path) -> Iterator[tuple[str, str]]:
        for name, call in _create_calls(directory).items():
            start, cpu_start = time.perf_counter(), time.process_time()
            call()
            yield (
                name,
                _format_seconds(time.perf_counter() - start, time.process_time() - cpu_start),
            )

    with tempfile.TemporaryDirectory() as scratch:  # A warm-up, so that no time includes an import.
        list(measure_job(_write_job_files("tiny", Path(scratch))))
    _print_table(jobs or list(JOBS), measure_job)


def _create_calls(directory: Path) -> dict[str, Callable[[], Any]]:
    source, file, data = (directory / name for name in ("model.keras", "model.onnx", "data.npy"))
    first = np.load(data, mmap_mode="r")[:1]

    def create_feeds() -> dict[str, np.ndarray]:
        return {cnnx.Session(file).inputs[0].name: first}

    return {
        "export": lambda: cnnx.export(source, file),
        "inspect, source": lambda: cnnx.inspect(source),
        "inspect, file": lambda: cnnx.inspect(file),
        "verify": lambda: cnnx.verify(file),
        "verify, source and data": lambda: cnnx.verify(file, source, data),
        "run": lambda: cnnx.run(file, data),
        "Session, load": lambda: cnnx.Session(file),
        "reference.run, one sample": lambda: cnnx.reference.run(file, create_feeds()),
        "read_arrays": lambda: cnnx.read_arrays(data),
        "bench": lambda: cnnx.bench(file),
        "optimize": lambda: cnnx.optimize(file, directory / "again.onnx"),
        "quantize": lambda: cnnx.quantize(
            file, directory / "int8.onnx", data, max_drop=100, allow_slower=True
        ),
    }


def _print_table(jobs: list[str], measure_job: Callable[[Path], Iterator[tuple[str, str]]]) -> None:
    rows: dict[str, list[str]] = {}
    for job in jobs:
        with tempfile.TemporaryDirectory() as scratch:
            for name, cell in measure_job(_write_job_files(job, Path(scratch))):
                rows.setdefault(name, []).append(cell)
                print(f"{job}, {name}: {cell}", file=sys.stderr)
    print(f"| Seconds (of CPU) | {' | '.join(jobs)} |\n|---{'|---' * len(jobs)}|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def _write_job_files(job: str, directory: Path) -> Path:
    builder, count = JOBS[job]
    model, _ = networks.build_network(job, {job: builder})
    model.save(directory / "model.keras")
    np.save(directory / "data.npy", networks.generate_inputs(model, count)[0])
    return directory


def _format_seconds(wall: float, cpu: float) -> str:
    return f"{wall:.2f} ({cpu:.2f})"
