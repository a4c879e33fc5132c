"""Tests of the x86 rules that replace slow kernels and preserve the blocked layout."""

import keras
import numpy as np
import onnx_ir as ir
import pytest
from keras import layers

import cnnx
from cnnx.onnx_io.serialization import serialize_model
from cnnx.targets import X86
from tests.helpers import count_file_ops
from tests.passes.networks import (
    SEEDS,
    NetworkBuilder,
    count_ops,
    count_runtime_ops,
    draw_sizes,
    optimize_network,
)


@pytest.mark.parametrize(
    ("channels", "size", "slope", "expected"),
    [
        (16, 17, (16, 1, 1), {"Conv": 3, "Relu": 2, "Add": 1}),
        (16, 17, (), {"Conv": 3, "Relu": 2, "Add": 1}),
        (16, 17, (16, 17, 17), {"Conv": 1, "Relu": 1, "Clip": 1, "Mul": 1, "Add": 1}),
        (16, 16, (16,), {"Conv": 1, "Relu": 1, "Clip": 1, "Mul": 1, "Add": 1}),
        (10, 21, (10, 1, 1), {"Conv": 1, "Relu": 1, "Clip": 1, "Mul": 1, "Add": 1}),
        (16, 3, (16, 1, 1), {"Conv": 1, "PRelu": 1}),
    ],
)
def test_decomposes_large_prelu(channels, size, slope, expected):
    net = NetworkBuilder(size, 4, size, size)
    x = net.add_conv(net.x, channels, 1)
    _, model = optimize_network(net, net.op.PRelu(x, np.asarray(net.rng.normal(0, 2, slope))))
    assert count_ops(model) == expected


@pytest.mark.parametrize("is_native", [True, False])
def test_decomposed_mish_is_accurate_at_all_magnitudes(is_native):
    x = np.float32([[-1e30, -80, -30, -5, -1e-3, 0, 1e-20, 0.7, 9, 19.9, 21, 100, 1e30]])
    net = NetworkBuilder(0, x.size)
    op = net.op
    y = op.Mish(net.x) if is_native else op.Mul(net.x, op.Tanh(op.Softplus(net.x)))
    model = X86.optimize(net.build_model(y))
    assert not count_ops(model).keys() & {"Softplus", "Mish"}
    expected = x * np.tanh(np.logaddexp(0, x.astype("float64")))
    (float64_output,) = cnnx.reference.run(model, {"x": x}).values()
    np.testing.assert_allclose(float64_output, expected, rtol=1e-12)
    (actual,) = cnnx.Session(serialize_model(model)).run({"x": x}).values()
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_decomposes_large_max_pool_by_axis(seed):
    net = NetworkBuilder(seed, 3, *draw_sizes(seed, low=9, high=13))
    kernel, stride = net.choose_option([5, 5], [6, 9], [9, 5], [3, 7]), net.choose_option(1, 1, 2)
    attributes = {"pads": net.rng.integers(0, 3, 4), "strides": [stride, 1]}
    _, model = optimize_network(net, net.op.MaxPool(net.x, kernel_shape=kernel, **attributes))
    assert count_ops(model)["MaxPool"] == 1 + (min(kernel) >= 5 and stride == 1)


@pytest.mark.parametrize(
    ("split_shape", "order", "is_match"),
    [
        ((5, 4, 2, 3), [0, 1, 2, 4, 3], True),
        ((5, 4, 3, 2), [0, 1, 2, 4, 3], True),
        ((5, 2, 2, 6), [0, 1, 3, 2, 4], True),
        ((5, 2, 2, 6), [0, 1, 2, 4, 3], False),
        ((5, 4, 2, 3), [0, 1, 4, 3, 2], False),
        ((4, 5, 2, 3), [0, 1, 2, 4, 3], False),
    ],
)
def test_fuses_channel_shuffle_into_gather(split_shape, order, is_match):
    net = NetworkBuilder(0, 5, 4, 6)
    swapped = net.op.Transpose(net.op.Reshape(net.x, [0, *split_shape]), perm=order)
    _, model = optimize_network(net, net.op.Reshape(swapped, [0, 5, 4, 6]))
    assert (count_ops(model) == {"Gather": 1}) == is_match


@pytest.mark.parametrize(("shape", "is_match"), [((5, 8), True), ((8,), False)])
def test_replaces_residual_add_before_layer_norm_with_sum(shape, is_match):
    net = NetworkBuilder(0, *shape)
    skip = net.op.Add(net.x, net.op.Tanh(net.x))
    _, model = optimize_network(net, net.op.LayerNormalization(skip, *net.rng.normal(size=(2, 8))))
    assert count_ops(model)["Sum"] == is_match


@pytest.mark.parametrize("seed", range(24))
def test_converts_squeeze_excitation_dense_layers_to_convs(seed):
    net = NetworkBuilder(seed, 16, *draw_sizes(seed, low=2))
    op, is_shared = net.op, net.choose_option(0, 0, 1)

    def add_dense(x, width):
        weights = net.rng.normal(size=(x.shape[1], width))
        shape = net.choose_option(None, (width,), (1, width), ())
        bias = np.asarray(net.rng.normal(size=shape))
        return op.MatMul(x, weights) if shape is None else op.Gemm(x, weights, bias)

    reduced = add_dense(op.Reshape(op.GlobalAveragePool(net.x), [0, 16]), 3)
    hidden = net.choose_option(op.Relu, lambda x: op.Mul(x, op.Sigmoid(x)))(reduced)
    scale = op.Reshape(op.Sigmoid(add_dense(hidden, 16)), [0, 16, 1, 1])
    _, model = optimize_network(net, op.Mul(net.x, scale), *[reduced] * is_shared)
    assert (count_ops(model)["Conv"], count_ops(model)["Resize"]) == (
        (0, 0) if is_shared else (2, 1)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_expands_per_channel_addend(seed):
    net = NetworkBuilder(seed, 16, *draw_sizes(seed, low=2))
    terms = [net.x, net.add_conv(net.op.GlobalMaxPool(net.x), 16, 1)]
    _, model = optimize_network(net, net.op.Add(*terms[:: net.choose_option(1, -1)]))
    assert count_ops(model)["Resize"] == 1


def add_excitation(x, squeeze):
    scale = layers.Dense(16, "sigmoid")(layers.Dense(4, "relu")(squeeze(x)))
    return layers.Multiply()([x, scale])


def pool_to_1x1(x):
    return layers.Reshape((1, 1, 16))(layers.GlobalAveragePooling2D()(x))


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((7, 5, 16), lambda x: add_excitation(x, layers.GlobalAveragePooling2D())),
        ((7, 5, 16), lambda x: add_excitation(x, layers.GlobalMaxPooling2D(keepdims=True))),
        ((7, 5, 16), lambda x: add_excitation(x, pool_to_1x1)),
        ((9, 16), lambda x: add_excitation(x, layers.GlobalAveragePooling1D())),
        ((9, 16), lambda x: layers.Dense(24, "relu")(x)),
    ],
)
def test_converts_keras_dense_layers_between_convs_to_convs(shape, block, tmp_path):
    conv = layers.Conv1D if len(shape) == 2 else layers.Conv2D
    x = keras.Input(shape)
    model = keras.Model(x, conv(16, 3)(block(conv(16, 3, activation="relu")(x))))
    cnnx.export(model, tmp_path / "model.onnx")
    counts = count_file_ops(tmp_path / "model.onnx")
    assert (counts["MatMul"], counts["Gemm"], counts["Transpose"]) == (0, 0, 2)


@pytest.mark.parametrize("shape", [(40, 16), (9, 8, 16)])
def test_runtime_fuses_transposes_around_layer_norm(shape, tmp_path):
    conv = layers.Conv1D if len(shape) == 2 else layers.Conv2D
    middle = [layers.LayerNormalization(), layers.ReLU()]
    model = keras.Sequential([keras.Input(shape), conv(32, 3), *middle, conv(16, 3)])
    cnnx.export(model, tmp_path / "model.onnx")
    counts = count_runtime_ops(ir.load(tmp_path / "model.onnx"), tmp_path)
    if not counts["ReorderInput"]:
        pytest.skip("onnxruntime has no blocked layout on this CPU")
    assert not counts["Transpose"]


@pytest.mark.parametrize("seed", range(24))
def test_sinks_increasing_activation_below_max_pool(seed):
    net = NetworkBuilder(seed, 4, *draw_sizes(seed, low=3))
    name, alpha = net.choose_option(("Elu", 0.7), ("Elu", -1.0), ("Selu", None), ("Softplus", None))
    x, is_shared = net.op.call(name, net.x, alpha=alpha), net.choose_option(0, 0, 1)
    pooled = net.op.MaxPool(
        x, kernel_shape=[3, 3], strides=[2, 2], pads=net.choose_option(None, [1] * 4)
    )
    _, model = optimize_network(net, pooled, *[x] * is_shared)
    assert (model.graph[0].op_type == "MaxPool") == (alpha != -1 and not is_shared)
