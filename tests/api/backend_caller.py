"""A script that calls cnnx as a notebook does, on the Keras backend in `KERAS_BACKEND`."""

import importlib.util
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock

if importlib.util.find_spec("jax") is None and os.environ["KERAS_BACKEND"] == "numpy":
    # The NumPy backend imports these modules, but calls none of them for the layers below.
    STUBS = "jax jax.numpy jax.experimental jax.experimental.sparse scipy scipy.linalg"
    sys.modules.update({name: MagicMock() for name in STUBS.split()})
    sys.modules["keras.src.backend.jax.ops.math"] = MagicMock()
    sys.modules["tensorflow"] = None

import keras
import numpy as np
import pytest
from keras import layers, ops

if isinstance(sys.modules.get("jax"), MagicMock):
    for name in STUBS.split():
        del sys.modules[name]

import cnnx

SCALE = 3.0
SAMPLES = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")


class Block(keras.Layer):
    """Has no `get_config`, so `model.save` cannot store it."""

    def __init__(self, sublayers, offset):
        super().__init__()
        self.sublayers, self.offset = sublayers, ops.convert_to_tensor(offset)

    def build(self, input_shape):
        self.sublayers[0].build(input_shape)

    def call(self, x):
        return ops.tanh(self.sublayers[0](x)) + self.offset


@keras.saving.register_keras_serializable()
class BackendDependent(keras.Layer):
    def call(self, x):
        return x * (1.0 if keras.backend.backend() == "tensorflow" else 1.01)


def export_live_model():
    inputs = keras.Input((4,), name="x")
    features = Block([layers.Dense(3)], np.float32([1, 2, 3]))(inputs)
    scaled = layers.Lambda(lambda x: ops.sin(x) * SCALE)(features)
    model = keras.Model(inputs, {"z": layers.Dense(2)(scaled), "a": features})
    events = []
    report = cnnx.export(model, "live.onnx", progress=events.append)
    assert report.passed and report.source.endswith(f"on the {keras.backend.backend()} backend")
    assert (events[0].stage, events[-1].stage) == ("Loading", "Writing")
    actual, expected = cnnx.Session("live.onnx").run({"x": SAMPLES}), model(SAMPLES)
    for name in ("z", "a"):
        np.testing.assert_allclose(actual[name], ops.convert_to_numpy(expected[name]), atol=1e-5)


def export_backend_dependent_model():
    model = keras.Sequential([keras.Input((4,)), BackendDependent(name="scale"), layers.Dense(2)])
    with pytest.raises(cnnx.VerificationError, match="The cause is layer 'scale'") as raised:
        cnnx.export(model, "dependent.onnx", report="report.html")
    assert not raised.value.report.passed and not Path("dependent.onnx").exists()
    assert "The cause is layer" in Path("report.html").read_text("utf-8")
    model.save("dependent.keras")
    assert cnnx.export("dependent.keras").passed


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    environment = dict(os.environ)
    export_live_model()
    export_backend_dependent_model()
    assert sys.modules["keras"] is keras
    assert keras.backend.backend() == os.environ["KERAS_BACKEND"] == environment["KERAS_BACKEND"]
