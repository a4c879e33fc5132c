"""An export leaves the caller's models, random state and environment unchanged."""

import gc
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import cnnx
from tests.helpers import ROOT, run_onnxruntime
from tests.sources.model_files import IMAGE_SHAPE, build_keras_model, write_file

SEQUENCES = np.ones((1, 6, 4), "float32")
ENVIRONMENT_SCRIPT = """
import os, sys, cnnx
os.environ.pop("TF_CPP_MIN_LOG_LEVEL")
cnnx.export(*sys.argv[1:])
assert not {"TF_CPP_MIN_LOG_LEVEL", "KERAS_BACKEND"} & os.environ.keys()
"""


def build_recurrent_model(library, *last_layers):
    layers = [library.layers.Conv1D(4, 3, activation="relu"), library.layers.LSTM(3)]
    return library.Sequential([library.Input((6, 4)), *layers, *last_layers])


def test_concurrent_exports_leave_model_usable(tmp_path):
    model = build_recurrent_model(keras, keras.layers.Dense(2))
    expected = model(SEQUENCES).numpy()
    paths = [tmp_path / f"{index}.onnx" for index in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda path: cnnx.export(model, path), paths))
    np.testing.assert_array_equal(model(SEQUENCES), expected)
    assert len({path.read_bytes() for path in paths}) == 1
    assert gc.get_freeze_count() == 0


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_layers_are_not_patched_during_export(library, out):
    snapshots = []

    class Observer(library.layers.Layer):
        def call(self, x):
            snapshots.append([vars(layer).get("call") for layer in observed_layers])
            snapshots[-1] += [vars(layer).get("activation") for layer in observed_layers]
            return x

    observed_layers = []
    model = build_recurrent_model(library, Observer())
    observed_layers += model._flatten_layers()
    snapshots.clear()
    model(SEQUENCES)
    cnnx.export(model, out)
    assert len(snapshots) > 2
    assert all(snapshot == snapshots[0] for snapshot in snapshots)


def test_callers_tf_function_is_not_traced_with_native_nodes(out):
    class Recurrent(keras.Model):
        def __init__(self):
            super().__init__()
            self.lstm = keras.layers.LSTM(3)

        @tf.function(reduce_retracing=True)
        def call(self, x):
            return self.lstm(x)

    model = Recurrent()
    cnnx.export(model, out, data=SEQUENCES)
    batch = SEQUENCES.repeat(5, axis=0)
    np.testing.assert_allclose(run_onnxruntime(out, batch)[0], model(batch), atol=1e-6)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_selection_adds_no_nodes_to_layers(library, out):
    model = build_keras_model(library)
    expected = [len(layer._inbound_nodes) for layer in model.layers]
    cnnx.export(model, out, inputs="conv", outputs="features")
    cnnx.export(model, out, shape=(1, 9, 9, IMAGE_SHAPE[-1]))
    assert [len(layer._inbound_nodes) for layer in model.layers] == expected


@pytest.mark.parametrize(
    "model_format", ["keras3_keras", "keras2_h5", "keras2_json", "graph", "python"]
)
def test_random_state_is_preserved(model_format, saved, tmp_path, out):
    script = "from tests.sources.model_files import build_keras_model as build"
    source = (
        write_file(tmp_path / "net.py", script) if model_format == "python" else saved(model_format)
    )

    def draw_numbers_after(action):
        keras.backend.clear_session()
        keras.utils.set_random_seed(1)
        tf_keras.utils.set_random_seed(1)
        draw_numbers()
        action()
        return draw_numbers()

    def draw_numbers():
        initializer = tf_keras.initializers.RandomNormal()
        tensors = [tf.random.uniform(()), keras.random.normal(()), initializer(())]
        return [random.random(), np.random.random(), *map(float, tensors), keras.Layer().name]

    assert draw_numbers_after(lambda: cnnx.export(source, out)) == draw_numbers_after(lambda: None)


def test_environment_is_preserved(saved, out):
    command = [sys.executable, "-c", ENVIRONMENT_SCRIPT, saved("keras3_keras"), out]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
