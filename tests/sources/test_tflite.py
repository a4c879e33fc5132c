"""Test the export of TFLite files against LiteRT."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

import cnnx
from tests.helpers import count_file_ops, run_onnxruntime
from tests.sources.model_files import (
    IMAGES,
    LOGITS,
    assert_output_close,
    save_tf2_saved_model,
    to_tflite,
    write_file,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter", "ignore:Statistics")
X = np.random.default_rng(1).uniform(-1, 1, (8, 9, 8, 8)).astype("float32")
SPEC = tf.TensorSpec((None, *X.shape[1:]), name="x")
DYNAMIC_RANGE = {"optimizations": [tf.lite.Optimize.DEFAULT]}
CALIBRATED = DYNAMIC_RANGE | {"representative_dataset": lambda: ([x[None]] for x in X)}


def make_weights(*shape):
    rng = np.random.default_rng(shape)
    return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype("float32")


def apply_mobile_network(x):
    x = tf.nn.relu6(
        tf.nn.conv2d(x, make_weights(3, 3, 8, 16), 2, "SAME") + make_weights(16) / 9, name="stem"
    )
    y = tf.nn.depthwise_conv2d(x, make_weights(3, 3, 16, 1), [1] * 4, "SAME")
    y = tf.nn.conv2d(y * tf.nn.relu6(y + 3) / 6, make_weights(3, 3, 16, 16), 1, "SAME", dilations=2)
    x = tf.concat([tf.nn.max_pool2d(x + y, 2, 2, "SAME"), tf.nn.avg_pool2d(y, 2, 2, "SAME")], -1)
    x = tf.reduce_mean(x * tf.sigmoid(tf.reduce_mean(x, (1, 2), keepdims=True)), (1, 2))
    return tf.nn.softmax(
        tf.tanh(x @ make_weights(32, 40)) @ make_weights(40, 6) * 3 + make_weights(6)
    )


def apply_operators(x):
    ids = tf.argmax(x, -1, tf.int32)
    upsampled = tf.nn.conv2d_transpose(
        x, make_weights(3, 3, 4, 8), [tf.shape(x)[0], 18, 16, 4], 2
    ) + make_weights(4)
    rows = tf.reshape(x, [-1, 72, 8])
    return [
        tf.nn.relu(upsampled),
        tf.nn.conv2d(x, make_weights(2, 3, 4, 6), [2, 1], "VALID"),
        tf.nn.depthwise_conv2d(x, make_weights(3, 2, 8, 2), [1, 2, 2, 1], "SAME"),
        tf.nn.conv3d(x[..., None], make_weights(2, 2, 3, 1, 2), [1, 1, 2, 1, 1], "SAME"),
        tf.image.resize(x, (5, 13)) + tf.image.resize(x, (5, 13), "nearest"),
        tf.compat.v1.image.resize_bilinear(x, (4, 11), align_corners=True),
        tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2)[:, 2:], 4),
        tf.pad(tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], "REFLECT"), [[0, 1]] * 4, "CONSTANT", 2),
        tf.nn.leaky_relu(x, 0.1) + tf.nn.elu(x) + tf.nn.gelu(x, True),
        tf.nn.local_response_normalization(x, 2, 1.5, 0.3, 0.6) + tf.math.l2_normalize(x, -1),
        tf.exp(x) - tf.math.log(x + 2) * tf.sin(x) + tf.cos(x) / tf.sqrt(x + 2) + tf.abs(x) ** 1.5,
        tf.where(x > 0, tf.maximum(x, 0.3), tf.math.squared_difference(x, 0.5)),
        tf.matmul(rows, rows, transpose_a=True),
        tf.nn.log_softmax(rows @ make_weights(8, 5)),
        tf.stack(tf.split(x, 2, -1)[::-1] + tf.split(x, [4, 4], 3), 1)[:, ::-1, 1, 2:7:2],
        tf.add_n(tf.unstack(tf.transpose(x, (0, 3, 1, 2)), axis=1)),
        tf.cumsum(tf.reverse(x, [2]), 1, exclusive=True, reverse=True),
        tf.reduce_max(x, 1) + tf.reduce_min(x, 1) + tf.reduce_sum(x, 1) + tf.reduce_prod(x, 1),
        tf.gather(make_weights(8, 3), ids),
        tf.one_hot(ids // 2 + ids % 3, 7),
        tf.math.top_k(x, 3).values,
        tf.tile(tf.squeeze(x[:, :1], 1), [1, 2, 1]),
        tf.cond(tf.reduce_sum(x) > 0, lambda: x * 2, lambda: tf.tanh(x)),
        tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.sin(y) + x), (0, x))[1],
    ]


def run_litert(path, x):
    interpreter = tf.lite.Interpreter(str(path))
    (input_details,), (output_details,) = (
        interpreter.get_input_details(),
        interpreter.get_output_details(),
    )
    interpreter.resize_tensor_input(input_details["index"], x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(input_details["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(output_details["index"])


@pytest.fixture(scope="module")
def int8_export(tmp_path_factory):
    io_types = {"inference_input_type": tf.int8, "inference_output_type": tf.int8}
    content = to_tflite(apply_mobile_network, SPEC, **CALIBRATED, **io_types)
    source = write_file(tmp_path_factory.mktemp("int8") / "model.tflite", content)
    return source, cnnx.export(source, source.with_suffix(".onnx"))


def test_operators_match_tensorflow(tmp_path, out):
    cnnx.export(write_file(tmp_path / "m.tflite", to_tflite(apply_operators, SPEC)), out)
    expected = apply_operators(tf.constant(X))
    names = [output.name for output in onnx.load(out).graph.output]
    for name, actual in zip(names, run_onnxruntime(out, X), strict=True):
        np.testing.assert_allclose(actual, expected[int(name.removeprefix("output_"))], atol=1e-4)


@pytest.mark.parametrize("is_fused", [True, False])
def test_exports_fused_and_unfused_lstm(is_fused, tmp_path, out):
    x = tf_keras.Input((5, 3), batch_size=2)
    model = tf_keras.Model(x, tf_keras.layers.LSTM(4, return_sequences=True)(x))
    spec = tf.TensorSpec(x.shape)
    traced = tf.function(model).get_concrete_function(spec)
    owner = tf.Module()
    owner.weights = model.weights  # The converter needs a trackable object to fuse the LSTM.
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [traced], owner if is_fused else None
    )
    content = converter.convert()
    report = cnnx.export(write_file(tmp_path / "m.tflite", content), out)
    assert ("zero state" in " ".join(report.notes)) == is_fused
    assert_output_close(out, model(X[:2, :5, 0, :3]), X[:2, :5, 0, :3])


def test_exports_float16_weights(tmp_path, out):
    float16_spec = tf.lite.TargetSpec(supported_types=[tf.float16])
    content = to_tflite(apply_mobile_network, SPEC, **DYNAMIC_RANGE, target_spec=float16_spec)
    cnnx.export(source := write_file(tmp_path / "m.tflite", content), out)
    assert_output_close(out, run_litert(source, X), X)


def test_dynamic_range_note_reports_litert_error(tmp_path, out):
    source = write_file(
        tmp_path / "m.tflite", to_tflite(apply_mobile_network, SPEC, **DYNAMIC_RANGE)
    )
    (note,) = cnnx.export(source, out, data=X).notes
    expected = run_litert(source, X)
    relative_error = abs(run_onnxruntime(out, X)[0] - expected).max() / expected.max()
    assert 0 < relative_error < 0.02
    assert 0 < float(note.split("by up to ")[1].split("%")[0]) < 2


def test_int8_preserves_io_dtypes_and_is_verified_in_lsb(int8_export):
    source, report = int8_export
    assert [spec.dtype for spec in (*report.inputs, *report.outputs)] == [np.int8] * 2
    assert report.checks[0].unit == "integer steps"
    assert 0.4 < report.checks[0].worst < 1.5
    x = (X * 127).astype("int8")
    assert abs(run_onnxruntime(report.path, x)[0].astype(int) - run_litert(source, x)).max() <= 4


def test_int8_runs_on_integer_kernels(int8_export, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(int8_export[1].path, options)
    counts = count_file_ops(tmp_path / "fused.onnx")
    assert (counts["QLinearConv"], counts["QGemm"], counts["Conv"]) == (3, 2, 0)


def test_exports_int8_with_float_inputs_and_outputs(tmp_path, out):
    source = write_file(tmp_path / "m.tflite", to_tflite(apply_mobile_network, SPEC, **CALIBRATED))
    cnnx.export(source, out, nchw=True, shape="N,12,7,8")
    x = np.resize(X, (3, 12, 7, 8))
    actual = run_onnxruntime(out, x.transpose(0, 3, 1, 2))[0]
    np.testing.assert_allclose(actual, run_litert(source, x), atol=4 / 256)


def test_exports_tf1_style_uint8_model(tmp_path, out):
    def apply_network(x):
        x = tf.nn.relu6(tf.nn.conv2d(x, make_weights(3, 3, 8, 4), 2, "SAME") + make_weights(4))
        x = tf.nn.depthwise_conv2d(x, make_weights(3, 3, 4, 2), [1] * 4, "SAME")
        return tf.nn.softmax(tf.reshape(tf.nn.avg_pool2d(x, (5, 4), 1, "VALID"), (-1, 8)))

    content = to_tflite(apply_network, SPEC, **CALIBRATED, _experimental_disable_per_channel=True)
    model = flatbuffer_utils.read_model_from_bytearray(content)
    for tensor in model.subgraphs[0].tensors:
        if tensor.type == schema.TensorType.INT8:
            tensor.type, buffer = schema.TensorType.UINT8, model.buffers[tensor.buffer]
            tensor.quantization.zeroPoint = tensor.quantization.zeroPoint + 128
            buffer.data = None if buffer.data is None else buffer.data ^ 128
    flatbuffer_utils.write_model(model, str(source := tmp_path / "m.tflite"))
    cnnx.export(source, out)
    np.testing.assert_allclose(run_onnxruntime(out, X)[0], apply_network(X), atol=4 / 256)


def test_rejects_zero_activation_scale(int8_export, tmp_path, out):
    model = flatbuffer_utils.read_model(str(int8_export[0]))
    graph = model.subgraphs[0]
    graph.tensors[graph.operators[0].outputs[0]].quantization.scale = [0.0]
    flatbuffer_utils.write_model(model, str(source := tmp_path / "m.tflite"))
    with pytest.raises(cnnx.CnnxError, match=r"corrupt.*'stem' has no valid scale"):
        cnnx.export(source, out)


@pytest.mark.parametrize("fault", ["one weight", "scale"])
def test_localizes_injected_fault_in_int8_model(int8_export, fault, out):
    source, report = int8_export
    model = onnx.load(report.path)
    producers = {node.output[0]: node for node in model.graph.node}
    conv = next(node for node in model.graph.node if node.op_type == "Conv")
    name = producers[conv.input[1]].input[fault == "scale"]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    array = onnx.numpy_helper.to_array(tensor).copy()
    if fault == "scale":
        array *= 1.02
    else:
        array[3, 0, 1, 1] ^= 32
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, out)
    mismatch = cnnx.verify(out, source).first_mismatch
    assert (mismatch.stage, mismatch.layer) == ("conversion", "stem")


def test_selects_signature(tmp_path, out):
    directory = save_tf2_saved_model(tmp_path, ["plus", "minus"])
    content = tf.lite.TFLiteConverter.from_saved_model(str(directory), ["plus", "minus"]).convert()
    source = write_file(tmp_path / "m.tflite", content)
    with pytest.raises(cnnx.CnnxError, match=r"plus: image -> logits\n(.*\n)*.*signature='minus'"):
        cnnx.export(source, out)
    for key, sign in (("plus", 1), ("minus", -1)):
        cnnx.export(source, out, signature=key)
        assert_output_close(out, sign * LOGITS)


def test_rejects_custom_op_and_suggests_outputs_before_it(saved, tmp_path, out):
    model = flatbuffer_utils.read_model(str(saved("tflite")))
    code = model.operatorCodes[model.subgraphs[0].operators[-1].opcodeIndex]
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode = b"PosenetDecoderOp"
    flatbuffer_utils.write_model(model, str(source := tmp_path / "m.tflite"))
    with pytest.raises(cnnx.UnsupportedOpsError, match=r"DecoderOp(.*\n)*.*outputs=") as caught:
        cnnx.export(source, out)
    cnnx.export(source, out, **caught.value.cut)
    assert run_onnxruntime(out, IMAGES)[0].shape == (2, 4)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint32", "int32", "int64"])
def test_cast_to_integer_saturates(dtype, tmp_path, out):
    x = np.float32([[-1e20, -3e9, -200, -1.5, 0.9, 255.9, 256, 7e4, 3e9, 1e20, np.nan, -np.inf]])
    content = to_tflite(lambda x: tf.cast(x, dtype), tf.TensorSpec(x.shape, name="x"))
    cnnx.export(source := write_file(tmp_path / "m.tflite", content), out)
    np.testing.assert_array_equal(run_onnxruntime(out, x)[0], run_litert(source, x), strict=True)
