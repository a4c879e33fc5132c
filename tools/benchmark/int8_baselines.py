"""Create and cache the int8 files that other tools produce for the benchmark networks."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tools.benchmark.baselines import get_converted_path
from tools.benchmark.keras_export import get_keras_export

CACHE = Path(".cache", f"int8-ort{version('onnxruntime')}-tf{version('tensorflow')}")


def get_int8_baseline(name: str, suffix: str) -> Path | None:
    """Return `quantize_static`'s ".onnx", LiteRT's ".tflite", NNCF's ".xml", or None."""
    path, log = CACHE / f"{name}{suffix}", CACHE / f"{name}{suffix}.log"
    if not path.exists() and not log.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # A subprocess keeps TensorFlow out of the measurements, and isolates a crash.
        command = [sys.executable, "-m", __name__, name, suffix]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        log.write_text(f"{result.stderr}\nexit status {result.returncode}\n")
    return path if path.exists() else None


def write_ort_int8(source: Path, path: Path, feeds: list[dict]) -> None:
    from onnxruntime import quantization

    class FeedReader(quantization.CalibrationDataReader):
        def __init__(self):
            self._feeds = iter(feeds)

        def get_next(self):
            return next(self._feeds, None)

    quantization.quantize_static(source, path, FeedReader())


def write_litert_int8(model, path: Path, batches: list) -> None:
    """Write a full-integer model with float inputs and outputs, at batch size 1."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    spec = tf.TensorSpec((1, *model.inputs[0].shape[1:]))
    traced = tf.function(lambda x: model(x, training=False)).get_concrete_function(spec)
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([frozen])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([batch] for batch in batches)
    path.write_bytes(converter.convert())


def write_nncf_int8(source: Path, path: Path, x: np.ndarray) -> None:
    os.environ["NNCF_CI"] = "1"  # It disables NNCF's telemetry.
    import nncf
    import openvino as ov

    ov.save_model(nncf.quantize(ov.Core().read_model(source), nncf.Dataset([x])), path, False)


def _write_baseline(name: str, suffix: str) -> None:
    path = CACHE / f"{name}{suffix}"
    if suffix == ".onnx":
        keras_path, feeds = get_keras_export(name)
        write_ort_int8(keras_path, path, [feeds])
    elif suffix == ".xml":
        x, *_ = get_keras_export(name)[1].values()
        write_nncf_int8(get_converted_path(name, "xml"), path, x)
    else:
        from tools.model_zoo import networks

        model, inputs = networks.build_network(name)
        write_litert_int8(model, path, inputs)


if __name__ == "__main__":
    _write_baseline(*sys.argv[1:])
