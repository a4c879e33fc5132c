"""Pruned, clustered and quantization-aware models export as they are."""

import json
import os
import sys

import numpy as np
import pytest
import tf_keras

import cnnx
from tests.helpers import run_onnxruntime
from tests.tensorflow_helpers import count_runtime_ops, draw_normal


@pytest.fixture
def tfmot(monkeypatch):
    import keras
    import tensorflow as tf

    assert tf.keras.Model is keras.Model
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "0")  # This restores the variable afterward.
    pytest.importorskip("setuptools")
    library = pytest.importorskip("tensorflow_model_optimization")
    del os.environ["TF_USE_LEGACY_KERAS"]
    return library


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("name", [None, "model.h5", "model.keras", "saved_model"])
@pytest.mark.parametrize("method", ["quantize", "prune", "cluster"])
def test_trained_model_exports(tfmot, tmp_path, out, method, name):
    layers, x = tf_keras.layers, draw_normal(8, 8, 8, 1)
    tf_keras.utils.set_random_seed(0)
    body = [layers.Conv2D(8, 3, activation="relu"), layers.Flatten(), layers.Dense(4)]
    model, callbacks = tf_keras.Sequential([tf_keras.Input((8, 8, 1)), *body]), []
    if method == "quantize":
        model = tfmot.quantization.keras.quantize_model(model)
    elif method == "prune":
        model = tfmot.sparsity.keras.prune_low_magnitude(
            model, tfmot.sparsity.keras.ConstantSparsity(0.5, 0)
        )
        callbacks.append(tfmot.sparsity.keras.UpdatePruningStep())
    else:
        model = tfmot.clustering.keras.cluster_weights(model, 4)
    model.compile("sgd", "mse")
    model.fit(x, draw_normal(8, 4), callbacks=callbacks, verbose=0)
    if name:
        model.save(tmp_path / name)
    cnnx.export(tmp_path / name if name else model, out)
    step = 12 / 255 if method == "quantize" else 0
    np.testing.assert_allclose(run_onnxruntime(out, x)[0], model(x), atol=1e-5 + step)
    assert count_runtime_ops(out)["QLinearConv"] == (method == "quantize")
    assert "TF_USE_LEGACY_KERAS" not in os.environ


def test_missing_library_is_reported(tmp_path, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_model_optimization", None)
    model = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dense(2)])
    model.save_weights(tmp_path / "model.h5")
    config = json.loads(model.to_json())
    config["config"]["layers"][1] = {"class_name": "PruneLowMagnitude", "config": {}}
    (tmp_path / "model.json").write_text(json.dumps(config))
    with pytest.raises(cnnx.CnnxError, match=r"pip install .*tensorflow-model-optimization"):
        cnnx.export(tmp_path / "model.json", out)
