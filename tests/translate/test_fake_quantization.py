"""Fake quantization becomes QuantizeLinear and DequantizeLinear, on integer kernels."""

import numpy as np
import onnx
import pytest
import tensorflow as tf

import cnnx
from tests.helpers import count_file_ops, run_onnxruntime
from tests.tensorflow_helpers import (
    assert_export_matches,
    build_function,
    count_runtime_ops,
    draw_normal,
    list_weights,
)

fake_quant = tf.quantization.fake_quant_with_min_max_vars
fake_quant_per_channel = tf.quantization.fake_quant_with_min_max_vars_per_channel
quantize_and_dequantize = tf.quantization.quantize_and_dequantize_v2
LOW, HIGH = np.float32([-1, -2, 0, 0]), np.float32([1.5, 2.1, 3, 0])
IMAGE_SHAPE = (None, 8, 8, 4)


def quantize_kernel(*shape, bits=8, seed=0):
    kernel = draw_normal(*shape, seed=seed, scale=np.prod(shape[:-1]) ** -0.5)
    bound = abs(kernel).reshape(-1, shape[-1]).max(0)
    return fake_quant_per_channel(kernel, -bound, bound, bits, narrow_range=True)


def apply_conv(x, filter_count, bits=8, seed=0):
    kernel = quantize_kernel(3, 3, x.shape[-1], filter_count, bits=bits, seed=seed)
    return tf.nn.conv2d(x, kernel, 1, "SAME") + draw_normal(filter_count, seed=seed, scale=0.1)


def apply_network(x, bits=8):
    x = fake_quant(tf.nn.relu6(apply_conv(fake_quant(x, -3, 3.1), 16, bits)), 0, 5)
    gamma, beta, mean = (draw_normal(16, seed=seed) for seed in range(3))  # Of either sign.
    y = tf.nn.batch_normalization(apply_conv(x, 16, bits), mean, np.float32(2), beta, gamma, 1e-3)
    x = fake_quant(x + fake_quant(tf.nn.relu(y), -2, 6), 0, 8)
    x = tf.reshape(tf.nn.max_pool2d(x, 2, 2, "VALID"), [-1, 256])
    return fake_quant(x @ quantize_kernel(256, 10, bits=bits) + draw_normal(10), -8, 9)


def test_fake_quantization_becomes_quantize_linear(out):
    weights = draw_normal(16, 8)

    def apply_dense(x):
        return fake_quant(fake_quant(x, -1, 1) @ fake_quant(weights, -3, 3), -8, 8)

    cnnx.export(build_function(apply_dense, (None, 16)), out)
    assert count_file_ops(out)["QuantizeLinear"] == 2
    assert count_runtime_ops(out)["QLinearMatMul"] == 1


@pytest.mark.parametrize(("bits", "dtype"), [(8, "uint8"), (7, "int8"), (4, "int8")])
def test_network_runs_on_integer_kernels_that_cannot_saturate(out, bits, dtype):
    function = build_function(lambda x: apply_network(x, bits), IMAGE_SHAPE)
    assert_export_matches(function, out, draw_normal(5, 8, 8, 4), atol=2.1 * 17 / 255)
    kernels = count_runtime_ops(out)
    assert (kernels["QLinearConv"], kernels["QGemm"], kernels["QLinearAdd"]) == (2, 1, 1)
    assert list_weights(out) == [(dtype, 576), (dtype, 2304), (dtype, 2560)]


@pytest.mark.parametrize("options", [{"opset": 11}, {"opset": 21}, {"optimize": False}], ids=str)
def test_network_keeps_narrow_weights_with_other_options(out, options):
    cnnx.export(build_function(apply_network, IMAGE_SHAPE), out, **options)
    assert {dtype for dtype, _ in list_weights(out)} <= {"int8", "uint8"}


QUANTIZERS = {
    "args": lambda x: tf.quantization.fake_quant_with_min_max_args(x, -1.3, 2),
    "narrow_range": lambda x: fake_quant(x, -1, 2, narrow_range=True),
    "positive_minimum": lambda x: fake_quant(x, 0.5, 2, 3),
    "zero_range": lambda x: fake_quant(x, 0, 0),
    "signed": lambda x: quantize_and_dequantize(x, -1, 2, range_given=True),
    "unsigned": lambda x: quantize_and_dequantize(x, 0, 2, False, 4, True, "HALF_UP"),
    "per_axis": lambda x: tf.raw_ops.QuantizeAndDequantizeV3(
        input=x, input_min=LOW[:3], input_max=HIGH[:3], num_bits=8, narrow_range=True, axis=1
    ),
    "v3": lambda x: tf.raw_ops.QuantizeAndDequantizeV3(
        input=x, input_min=-2, input_max=1, num_bits=6
    ),
}
FLOAT_QUANTIZERS = {
    "per_channel": lambda x: fake_quant_per_channel(x, LOW, HIGH, 5),
    "16_bits": lambda x: fake_quant(x, -1, 2, 16),
    "12_bits": lambda x: quantize_and_dequantize(x, -1, 2, num_bits=12, range_given=True),
    "computed_range": lambda x: quantize_and_dequantize(x, 0, 0),
    "computed_range_per_axis": lambda x: quantize_and_dequantize(x, LOW, HIGH, axis=2),
}


@pytest.mark.parametrize("name", QUANTIZERS | FLOAT_QUANTIZERS)
def test_quantizer_matches_tensorflow_on_activations_and_weights(out, name):
    quantize, weights = (QUANTIZERS | FLOAT_QUANTIZERS)[name], draw_normal(30, 3, 4)
    function = build_function(lambda x: (quantize(x), x[:1] * quantize(weights)), (None, 3, 4))
    assert_export_matches(function, out, draw_normal(9, 3, 4))
    assert count_file_ops(out)["QuantizeLinear"] == (name in QUANTIZERS)
    ((dtype, _),) = list_weights(out)
    assert np.dtype(dtype).itemsize == (2 if name.endswith("bits") else 1)


def test_exact_ties_pass_verification(out):
    ties = np.arange(-40, 40, dtype="float32").reshape(-1, 4) + 0.5
    function = build_function(lambda x: fake_quant(x, -128, 127), (None, 4))
    cnnx.export(function, out, data=ties)
    assert abs(run_onnxruntime(out, ties)[0] - ties).max() == 0.5


FLOAT_OPS = {
    "float_weights": lambda x: tf.nn.conv2d(x, draw_normal(3, 3, 4, 4, scale=0.2), 1, "SAME"),
    "float_dense": lambda x: tf.reshape(x, [-1, 256]) @ draw_normal(256, 8, scale=0.1) + 0.3,
    "dense_of_rank_4": lambda x: tf.matmul(x, quantize_kernel(4, 80)) + draw_normal(80),
    "transposed_conv": lambda x: tf.nn.conv2d_transpose(
        x, quantize_kernel(3, 3, 4, 4), [2, 16, 16, 4], 2
    ),
    "depthwise_conv": lambda x: tf.nn.depthwise_conv2d(
        x, fake_quant(draw_normal(3, 3, 4, 2, scale=0.3), -1, 0.8), [1] * 4, "SAME"
    ),
    "second_quantizer": lambda x: x,
    "softmax": tf.nn.softmax,
    "sigmoid": tf.sigmoid,
    "leaky_relu": tf.nn.leaky_relu,
    "average_pool": lambda x: tf.nn.avg_pool2d(x, 2, 1, "SAME"),
    "global_pool": lambda x: tf.reduce_mean(x, [1, 2]),
    "product": lambda x: x * fake_quant(tf.tanh(x), -1, 1),
    "concatenation": lambda x: tf.concat([x, fake_quant(-x, -1, 2)], -1),
    "resize": lambda x: tf.image.resize(x, [16, 16]),
    "attention": lambda x: x @ tf.linalg.matrix_transpose(x),
}


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_op_between_quantizers_is_within_one_step(out, name):
    function = build_function(
        lambda x: fake_quant(FLOAT_OPS[name](fake_quant(x, -3, 3.2)), -2.1, 3), (2, 8, 8, 4)
    )
    assert_export_matches(function, out, draw_normal(2, 8, 8, 4), atol=1.01 * 5.1 / 255)


def test_nan_reaches_only_the_output_of_its_sample(out):
    cnnx.export(build_function(apply_network, IMAGE_SHAPE), out)
    x = draw_normal(3, 8, 8, 4)
    x[1, 2, 3, 0] = np.nan
    assert np.isnan(run_onnxruntime(out, x)[0]).mean(1).tolist() == [0, 1, 0]


def test_other_commands_accept_the_file(out, tmp_path):
    cnnx.export(build_function(apply_network, IMAGE_SHAPE), out)
    assert cnnx.verify(out).passed
    cnnx.optimize(out, tmp_path / "optimized.onnx")
    assert count_runtime_ops(tmp_path / "optimized.onnx")["QLinearConv"] == 2


@pytest.mark.parametrize("fault", ["weight", "bias", "weight_scale", "zero_point"])
def test_verification_rejects_a_small_fault(out, fault):
    function = build_function(apply_network, IMAGE_SHAPE)
    cnnx.export(function, out)
    assert cnnx.verify(out, function).passed
    model = onnx.load(out)
    producers = {node.output[0]: node for node in model.graph.node}
    conv = [node for node in model.graph.node if node.op_type == "Conv"][1]
    x, kernel, bias = (producers[name].input for name in conv.input)
    name = {"weight": kernel[0], "bias": bias[0], "weight_scale": kernel[1], "zero_point": x[2]}
    tensor = next(t for t in model.graph.initializer if t.name == name[fault])
    array = onnx.numpy_helper.to_array(tensor).copy()
    if fault == "weight_scale":
        array *= 1.001
    elif fault == "weight":
        array[:, 3, 1, 1] ^= 1
    else:
        array += 3 if fault == "bias" else 1
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    onnx.save(model, out)
    assert not cnnx.verify(out, function).passed
