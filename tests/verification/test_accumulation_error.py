"""Accumulation error causes no false positive, and widens no tolerance where it is absent."""

import keras
import numpy as np
import pytest
from keras import layers

import cnnx


def build_group_norm_model(activation, groups):
    keras.utils.set_random_seed(0)
    conv = layers.Conv2D(16, 3, padding="same", activation=activation)
    norm = layers.GroupNormalization(groups, beta_initializer="normal", name="norm")
    return keras.Sequential([keras.Input((128, 128, 3)), conv, norm])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("groups", [1, 4, 16])
def test_exports_large_group_norm_after_relu(groups, tmp_path):
    model = build_group_norm_model("relu", groups)
    model.layers[0].bias.assign([-100] + [0] * 15)  # One channel is all zeros.
    assert cnnx.export(model, tmp_path / "model.onnx").passed
    assert cnnx.verify(tmp_path / "model.onnx").passed


@pytest.mark.parametrize(("activation", "fault"), [("relu", 1.005), (None, 1.0005)])
def test_detects_wrong_group_norm_scale(activation, fault, tmp_path):
    model, path = build_group_norm_model(activation, 4), tmp_path / "model.onnx"
    cnnx.export(model, path)
    model.get_layer("norm").gamma.assign(np.full(16, fault))
    report = cnnx.verify(path, model)
    assert not report.passed
    assert "'norm'" in report.verdict


def test_exports_mean_of_constant_image(tmp_path):
    model = keras.Sequential([keras.Input((300, 300, 4)), layers.GlobalAveragePooling2D()])
    images = np.full((2, 300, 300, 4), [0.1, 0.3, 0.7, 0.9], "float32")
    assert cnnx.export(model, tmp_path / "model.onnx", data=images).passed


@pytest.mark.parametrize("side", [20, 44, 62])
@pytest.mark.parametrize("is_global", [True, False])
def test_pool_over_mostly_equal_values_causes_no_false_positive(side, is_global, tmp_path):
    """After a ReLU and a BatchNorm, most elements of a channel equal its offset."""
    keras.utils.set_random_seed(0)
    offsets = keras.initializers.RandomNormal(stddev=0.5)
    sparse = keras.layers.Conv2D(
        32, 1, activation="relu", bias_initializer=keras.initializers.Constant(-0.3)
    )
    pool = (
        keras.layers.GlobalAveragePooling2D()
        if is_global
        else keras.layers.AveragePooling2D(side - 1, 1)
    )
    stack = [sparse, keras.layers.BatchNormalization(beta_initializer=offsets), pool]
    assert cnnx.export(
        keras.Sequential([keras.Input((side, side, 1)), *stack]), tmp_path / "m.onnx"
    ).passed
