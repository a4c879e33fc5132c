"""Measure what a file's preprocessing and post-processing add to its latency."""

import tempfile
from pathlib import Path

import numpy as np

import cnnx
from cnnx.runtime.latency import LatencyBenchmark, compute_speedup, interleave_calls
from tools.benchmark.baselines import THREAD_COUNT
from tools.benchmark.tables import format_milliseconds
from tools.model_zoo import networks

_PHOTO_SIZE = 480, 640
_VARIANTS = {
    "default": {},
    "bilinear, center-crop": {"interpolation": "bilinear", "resize": "center-crop"},
    "nearest, letterbox": {"interpolation": "nearest", "resize": "letterbox"},
    "caffe": {"pixel_scale": "caffe"},
}


def main(jobs: list[str], batch: int = 1) -> None:
    """`jobs` are names of image classifiers. The default is MobileNetV2."""
    print("| Network | Steps | Threads | Without, ms | With, ms | Added | On 640x480 |")
    print("|---" * 7 + "|")
    for name in jobs or ["mobilenet_v2"]:
        with tempfile.TemporaryDirectory() as directory:
            _measure_network(name, batch, Path(directory))


def _measure_network(name: str, batch: int, directory: Path) -> None:
    model, _ = networks.build_network(name)
    report = cnnx.export(model, baseline := directory / "baseline.onnx")
    (spec,), class_count = report.inputs, report.outputs[0].shape[-1]
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (batch, *spec.shape[1:]), np.uint8)
    photo = rng.integers(0, 256, (batch, *_PHOTO_SIZE, spec.shape[-1]), np.uint8)
    steps = {"image_input": True, "pixel_scale": "-1..1", "softmax": True, "top": 5}
    steps["classes"] = list(map(str, range(class_count)))
    for variant, options in _VARIANTS.items():
        cnnx.export(model, path := directory / "processing.onnx", **steps | options)
        cases = {
            "baseline": (baseline, (image / 127.5 - 1).astype(np.float32)),
            "image": (path, image),
            "photo": (path, photo),
        }
        for threads in dict.fromkeys((1, THREAD_COUNT)):
            calls = {
                case: LatencyBenchmark({spec.name: x}, threads).bind_model(file)
                for case, (file, x) in cases.items()
            }
            before, *after = interleave_calls(
                calls, round_count=60, seconds_per_round=0.03
            ).values()
            cells = [name, variant, str(threads), *map(format_milliseconds, (before, after[0]))]
            cells += [f"{compute_speedup(seconds, before) - 1:+.1%}" for seconds in after]
            print("|", " | ".join(cells), "|", flush=True)
