"""Test sparse, 4-bit and dynamic-range weights, and 16-bit activations, against LiteRT."""

import importlib.util

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

import cnnx
from cnnx.sources.tflite import interpreter
from tests.helpers import run_onnxruntime
from tests.sources.model_files import to_tflite, write_file
from tests.sources.test_tflite import (
    CALIBRATED,
    DYNAMIC_RANGE,
    SPEC,
    X,
    make_weights,
)
from tests.sources.tflite.model_builder import run_litert

INT16_SPEC = tf.lite.TargetSpec(
    [tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
)


def measure_error(source, out, x):
    """Return the largest difference from LiteRT, relative to the largest output."""
    pairs = zip(run_onnxruntime(out, x), run_litert(source, x), strict=True)
    return max(abs(y.astype(float) - expected).max() / abs(expected).max() for y, expected in pairs)


def write_sparse_model(directory, **options):
    def prune(weights, block_size):
        mask = np.random.default_rng(0).random((len(weights) // block_size, weights.shape[1])) < 0.2
        return weights * mask.repeat(block_size, 0) * 2

    def apply_network(x):
        x = tf.nn.conv2d(x, prune(make_weights(72, 32), 1).reshape(3, 3, 8, 32), 2, "SAME")
        return tf.tanh(tf.reduce_max(x, (1, 2)) @ prune(make_weights(32, 64), 16)) @ prune(
            make_weights(64, 32), 4
        )

    optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY, *options.get("optimizations", ())]
    content = to_tflite(apply_network, SPEC, **options | {"optimizations": optimizations})
    return write_file(directory / "model.tflite", content)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 1e-5), (DYNAMIC_RANGE, 0.01), (CALIBRATED, 0.03)]
)
def test_sparse_weights(builder, options, tolerance, tmp_path, out):
    source = write_sparse_model(tmp_path, **options)
    tensors = flatbuffer_utils.read_model(str(source)).subgraphs[0].tensors
    assert any(tensor.sparsity and tensor.sparsity.blockMap is not None for tensor in tensors)
    cnnx.export(source, out)
    assert measure_error(source, out, X) < tolerance


@pytest.mark.parametrize("fault", ["invalid indices", "exceeds 2 GiB"])
def test_rejects_corrupt_sparse_weights(builder, fault, tmp_path, out):
    model = flatbuffer_utils.read_model(str(source := write_sparse_model(tmp_path)))
    tensor = next(tensor for tensor in model.subgraphs[0].tensors if tensor.sparsity)
    if fault == "invalid indices":
        indices = next(x.arrayIndices for x in tensor.sparsity.dimMetadata if x.arrayIndices)
        indices.values = np.full_like(indices.values, 255)
    else:
        tensor.shape = np.full_like(tensor.shape, 1 << 20)
    flatbuffer_utils.write_model(model, str(source))
    with pytest.raises(cnnx.CnnxError, match=f"corrupt.*{fault}"):
        cnnx.export(source, out)


def apply_classifier(x):
    x = tf.nn.relu6(
        tf.nn.conv2d(x, make_weights(3, 3, 8, 16), 2, "SAME") + make_weights(16) / 9, name="stem"
    )
    y = tf.nn.leaky_relu(tf.nn.depthwise_conv2d(x, make_weights(3, 3, 16, 1), [1] * 4, "SAME"))
    x = tf.concat([tf.nn.max_pool2d(x + y, 2, 2, "SAME"), tf.nn.avg_pool2d(y, 2, 2, "SAME")], -1)
    x = tf.reduce_mean(x * tf.sigmoid(x), (1, 2))
    return tf.nn.softmax(
        tf.tanh(x @ make_weights(32, 40)) @ make_weights(40, 6) * 3 + make_weights(6)
    )


@pytest.mark.parametrize("io_type", [tf.float32, tf.int16])
def test_16bit_activations(builder, io_type, tmp_path, out):
    io_types = {"inference_input_type": io_type, "inference_output_type": io_type}
    content = to_tflite(apply_classifier, SPEC, **CALIBRATED, **io_types, target_spec=INT16_SPEC)
    cnnx.export(source := write_file(tmp_path / "model.tflite", content), out)
    x = X if io_type == tf.float32 else (X * 32767).astype("int16")
    assert measure_error(source, out, x) < 2e-3


def test_detects_small_fault_in_16bit_model(builder, tmp_path, out):
    content = to_tflite(apply_classifier, SPEC, **CALIBRATED, target_spec=INT16_SPEC)
    cnnx.export(source := write_file(tmp_path / "model.tflite", content), out)
    model = flatbuffer_utils.read_model(str(source))
    kernel = next(x for x in model.subgraphs[0].tensors if list(x.shape) == [16, 3, 3, 8])
    model.buffers[kernel.buffer].data = model.buffers[kernel.buffer].data ^ (np.arange(1152) == 40)
    flatbuffer_utils.write_model(model, str(source))
    assert cnnx.verify(out, source).first_mismatch.layer == "stem"


def add_fully_connected(builder, weights, shape, dtype="float32", is_asymmetric=True):
    units = builder.graph.tensors[weights].shape[0]
    scales = [None, None] if dtype == "float32" else [1 / 128, 1 / 16]
    inputs = [builder.add_input(shape, dtype, scales[0]), weights, -1]
    options = schema.FullyConnectedOptionsT(asymmetricQuantizeInputs=is_asymmetric)
    outputs = [builder.add_output((shape[0], units), dtype, scales[1])]
    builder.add_operator("FULLY_CONNECTED", inputs, outputs, options)
    return (builder.rng.uniform(-1, 1, shape) * (1 if dtype == "float32" else 127)).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "shape", "tolerance"),
    [("float32", (256, 128), 1e-5), ("float32", (5, 7), 1e-5), ("int8", (256, 128), 0.02)],
)
def test_4bit_weights_stay_packed(builder, dtype, shape, tolerance, tmp_path, out):
    weights = builder.add_weights(shape, "int4", channel_axis=0)
    x = add_fully_connected(builder, weights, (3, shape[1]), dtype)
    cnnx.export(source := builder.write_model(tmp_path), out)
    assert measure_error(source, out, x) < tolerance
    assert out.stat().st_size < source.stat().st_size + 5000


def test_blockwise_4bit_weights(builder, tmp_path, out):
    weights = builder.add_weights((8, 64), "int4")
    scales = builder.add_constant(builder.rng.integers(1, 9, (8, 2)) / 64, "float16")
    builder.graph.tensors[weights].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales, -1, 32),
    )
    x = add_fully_connected(builder, weights, (3, 64))
    cnnx.export(source := builder.write_model(tmp_path), out)
    assert measure_error(source, out, x) < 1e-5


def apply_log_spectrum(x, is_per_tensor):
    """The rounding of the large elements erases the small ones, which the logarithm amplifies."""
    energies = tf.reshape(x, [-1, 72]) ** 8 @ np.eye(72, 64, dtype="float32") + 1e-6
    image = tf.reshape(tf.math.log(energies), [-1, 4, 4, 32])
    image = tf.nn.relu(tf.nn.conv2d(image, make_weights(2, 2, 32, 16), 1, "SAME"))
    if is_per_tensor:  # The other hybrid convolutions require a scale for each channel.
        return image
    image = tf.nn.depthwise_conv2d(image, make_weights(9, 9, 16, 1), [1] * 4, "SAME")
    return tf.nn.conv2d_transpose(
        image, make_weights(3, 3, 8, 16), [tf.shape(image)[0], 8, 8, 8], 2
    )


@pytest.mark.parametrize("is_per_tensor", [False, True])
def test_reproduces_rounding_that_changes_outputs(builder, is_per_tensor, tmp_path, out):
    options = DYNAMIC_RANGE | {"_experimental_disable_per_channel": is_per_tensor}
    source = write_file(
        tmp_path / "model.tflite",
        to_tflite(lambda x: apply_log_spectrum(x, is_per_tensor), SPEC, **options),
    )
    assert "rounds the inputs" in " ".join(cnnx.export(source, out).notes)
    assert measure_error(source, out, X) < 0.01
    # A dynamic scale cancels a layer's gain, so only a later check can detect this fault.
    model = flatbuffer_utils.read_model(str(source))
    kernel = next(x for x in model.subgraphs[0].tensors if list(x.shape) == [16, 2, 2, 32])
    kernel.quantization.scale = kernel.quantization.scale * 1.001
    flatbuffer_utils.write_model(model, str(source))
    assert cnnx.verify(out, source).first_mismatch.stage == "conversion"


def test_reproduces_rounding_inside_loop(builder, tmp_path, out):
    def apply_loop(x):
        def compute_step(index, y):
            return index + 1, tf.sin(y @ make_weights(72, 72) * 3)

        state = (0, tf.reshape(x, [-1, 72]))
        return tf.while_loop(lambda i, _: i < 5, compute_step, state)[1] @ make_weights(72, 16)

    source = write_file(tmp_path / "model.tflite", to_tflite(apply_loop, SPEC, **DYNAMIC_RANGE))
    assert "rounds the inputs of 2 layers" in " ".join(cnnx.export(source, out).notes)
    errors = abs(run_onnxruntime(out, X)[0] - run_litert(source, X)[0]).max(1)
    assert np.median(errors) < 1e-5  # A few rows round a near tie the other way.


@pytest.mark.parametrize("supported_types", [[], [tf.float16]])
def test_weights_keep_their_width(builder, supported_types, tmp_path, out):
    def apply_network(x):
        x = tf.nn.relu(tf.nn.conv2d(x, make_weights(3, 3, 8, 250), 2, "SAME"))
        return tf.reduce_mean(x, (1, 2)) @ make_weights(250, 200)

    target_spec = tf.lite.TargetSpec(supported_types=supported_types)
    content = to_tflite(apply_network, SPEC, **DYNAMIC_RANGE, target_spec=target_spec)
    report = cnnx.export(write_file(tmp_path / "model.tflite", content), out)
    assert out.stat().st_size < 1.1 * len(content)
    assert "float16" not in " ".join(report.notes)


def test_data_selects_rounding_and_verify_follows_the_file(builder, tmp_path, out):
    kernel = builder.rng.integers(-127, 128, (8, 16)) * (np.arange(16) > 0)
    x = add_fully_connected(builder, builder.add_constant(kernel, "int8", scale=0.01), (4, 16))
    x[:, 0] = 100  # The weights ignore this feature, but it determines the scale.
    source = builder.write_model(tmp_path)
    cnnx.export(source, out)
    assert measure_error(source, out, x) > 0.05
    assert cnnx.verify(out, source, data=x).passed
    cnnx.export(source, out, data=x)
    assert measure_error(source, out, x) < 1e-5
    assert cnnx.verify(out, source).passed


def test_legacy_uint8_hybrid_weights_are_signed(builder, tmp_path, out):
    weights = builder.add_weights((8, 16), "int8")
    builder.graph.tensors[weights].type = schema.TensorType.UINT8
    x = add_fully_connected(builder, weights, (4, 16), is_asymmetric=False)
    cnnx.export(source := builder.write_model(tmp_path), out)
    assert measure_error(source, out, x) < 0.02


def test_saturates_tensor_whose_multiplier_overflows(builder, tmp_path, out):
    x, y = (builder.add_input((1, 32), "uint8", 0.02) for _ in range(2))
    product = builder.add_tensor((1, 32), "uint8", 3e-35)
    builder.add_operator("MUL", [x, y], [product], schema.MulOptionsT())
    builder.add_operator(
        "ADD", [product, x], [builder.add_output((1, 32), "uint8", 0.02)], schema.AddOptionsT()
    )
    cnnx.export(builder.write_model(tmp_path), out)
    array = np.arange(32, dtype="uint8")[None]
    np.testing.assert_array_equal(run_onnxruntime(out, array, array + 9)[0], array)


def test_falls_back_to_ai_edge_litert(builder, monkeypatch, tmp_path, out):
    def reject_model(**_):
        raise ValueError("Didn't find op for builtin opcode")

    pytest.importorskip("ai_edge_litert")
    add_fully_connected(builder, builder.add_weights((8, 16)), (4, 16))
    source = builder.write_model(tmp_path)
    monkeypatch.setattr(interpreter.bundled_interpreter, "Interpreter", reject_model)
    assert cnnx.export(source, out).passed
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(cnnx.CnnxError, match=r"builtin opcode.*install ai-edge-litert"):
        cnnx.export(source, out)
