"""Create the baseline files with Keras's export. They are cached: delete `.cache` to renew."""

import subprocess
import sys
from pathlib import Path

import numpy as np

CACHE_DIRECTORY = Path(".cache", "benchmark")


def get_keras_export(name: str) -> tuple[Path, dict[str, np.ndarray]]:
    """Return the file of network `name`, and batch-1 feeds for all of its inputs."""
    path = CACHE_DIRECTORY / f"{name}.onnx"
    if not path.with_suffix(".npz").exists():
        # A subprocess keeps TensorFlow's threads and memory out of the measurements.
        subprocess.run([sys.executable, "-m", __name__, name], check=True, capture_output=True)
    return path, dict(np.load(path.with_suffix(".npz")))


def _write_export(name: str) -> None:
    import keras
    import onnx

    from tools.model_zoo import networks

    model, inputs = networks.build_network(name)
    model(inputs[0])  # Keras's export rejects a model that was never called.
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path = CACHE_DIRECTORY / f"{name}.onnx"
    model.export(path, format="onnx", verbose=False)
    # Keras's export turns a Normalization layer's statistics into extra inputs. Feeding them
    # keeps such a file in the comparison.
    for layer in model.layers:
        if isinstance(layer, keras.layers.Normalization):
            inputs += [np.asarray(layer.mean), np.asarray(layer.variance)]
    names = [value.name for value in onnx.load(path).graph.input]
    np.savez(path.with_suffix(".npz"), **dict(zip(names, inputs, strict=False)))


if __name__ == "__main__":
    _write_export(sys.argv[1])
