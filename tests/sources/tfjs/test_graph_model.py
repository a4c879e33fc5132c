"""TensorFlow.js graph models."""

import json

import numpy as np
import onnx
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import cnnx
from tests.helpers import run_onnxruntime
from tests.sources import model_files
from tests.sources.model_files import IMAGES, WEIGHTS, assert_output_close, build_graph_def, v1
from tests.sources.tfjs.model_writer import edit_model, encode_weight, write_graph_model

VECTORS, MATRIX = IMAGES[:, 0, 0], WEIGHTS["kernel"][0, 0, :, :3]
ALPHA = np.float32([-0.5, 0.25, 2])
ACTIVATIONS = {
    "Relu6": tf.nn.relu6,
    "Elu": tf.nn.elu,
    "LeakyRelu": lambda x: np.where(x > 0, x, 0.3 * x),
    "Prelu": lambda x: np.where(x > 0, x, ALPHA * x),
}
CONTRACTIONS = {
    "_FusedConv2D": lambda x, **kw: tf.nn.conv2d(x, WEIGHTS["kernel"][..., :3], 2, "SAME", **kw),
    "FusedDepthwiseConv2dNative": lambda x, **kw: tf.nn.depthwise_conv2d(
        x, WEIGHTS["kernel"][..., :1], [1] * 4, "VALID", **kw
    ),
    "_FusedMatMul": lambda x, **kw: tf.matmul(x[:, 0, 0], MATRIX, transpose_b=True, **kw),
}


def fuse_node(node, op, fused_ops, arguments):
    node.op = op
    node.input.extend(arguments)
    node.attr["fused_ops"].list.s.extend(name.encode() for name in fused_ops)
    node.attr["leakyrelu_alpha"].f = 0.3


def create_signature(inputs, outputs):
    tensors = {"inputs": inputs, "outputs": outputs}
    return {kind: {key: {"name": name} for key, name in x.items()} for kind, x in tensors.items()}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("op", CONTRACTIONS)
def test_fused_op(op, activation, tmp_path, out):
    def build_graph():
        CONTRACTIONS[op](model_files.create_image_input(), name="y")
        tf.constant(WEIGHTS["bias"][:3], name="bias"), tf.constant(ALPHA, name="alpha")

    graph_def = build_graph_def(build_graph)
    arguments = ["bias", "alpha"] if activation == "Prelu" else ["bias"]
    fuse_node(
        next(n for n in graph_def.node if n.name == "y"), op, ["BiasAdd", activation], arguments
    )
    cnnx.export(write_graph_model(tmp_path, graph_def), out)
    expected = ACTIVATIONS[activation](CONTRACTIONS[op](IMAGES) + WEIGHTS["bias"][:3])
    assert_output_close(out, expected)


def test_standalone_prelu(tmp_path, out):
    graph_def = build_graph_def(lambda: tf.multiply(model_files.create_image_input(), ALPHA))
    graph_def.node[-1].op = "Prelu"
    graph_def.node[-1].ClearField("attr")
    cnnx.export(write_graph_model(tmp_path, graph_def), out)
    assert_output_close(out, ACTIVATIONS["Prelu"](IMAGES))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16"])
def test_quantized_weights_and_int64_constants(dtype, tmp_path, out):
    matrix = np.random.default_rng(0).normal(0, 0.3, (3, 128)).astype("float32")

    def build_graph():
        x = v1.placeholder("float32", (None, 3), "x")
        tf.gather(x @ matrix, np.int64([5, 100]), axis=1)

    cnnx.export(write_graph_model(tmp_path, build_graph_def(build_graph), dtype), out)
    assert_output_close(out, (VECTORS @ encode_weight("", matrix, dtype)[2])[:, [5, 100]], VECTORS)


@pytest.mark.parametrize("is_lowered", [True, False], ids=["switch_merge", "functions"])
def test_control_flow_with_a_fused_op_in_the_loop(is_lowered, tmp_path, out):
    def compute_step(index, x):
        return index + 1, tf.matmul(x, MATRIX, name="product")

    @tf.function(input_signature=[tf.TensorSpec((None, 3))], autograph=False)
    def compute_output(x):
        x = tf.while_loop(lambda index, _: index < 2, compute_step, (0, x))[1]
        return tf.cond(tf.shape(x)[0] > 1, lambda: x + ALPHA, lambda: -x)

    frozen = convert_variables_to_constants_v2(compute_output.get_concrete_function(), is_lowered)
    graph_def = frozen.graph.as_graph_def()
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        for node in (node for node in nodes if node.op == "MatMul"):
            fuse_node(node, "_FusedMatMul", ["BiasAdd", "Relu"], node.input[:1])  # A matrix bias.
    signature = create_signature({"x": "x:0"}, {"y": "Identity:0"})
    cnnx.export(write_graph_model(tmp_path, graph_def, signature=signature), out)
    expected = VECTORS
    for _ in range(2):
        expected = np.maximum(expected @ MATRIX + expected, 0)
    assert_output_close(out, expected + ALPHA, VECTORS)
    assert_output_close(out, -expected[:1], VECTORS[:1])


@pytest.mark.parametrize("key", ["signature", "userDefinedMetadata", None])
def test_outputs_have_the_names_and_order_of_tfjs(key, tmp_path, out):
    def build_graph():
        x = v1.placeholder("float32", (None, 3), "x")
        tf.abs(x, "magnitude"), tf.negative(x, "negation"), tf.constant(1), tf.no_op()

    signature = create_signature({"x:0": "x:0"}, {"z": "magnitude:0", "negation:0": "negation:0"})
    fields = {key: signature if key == "signature" else {"signature": signature}} if key else {}
    cnnx.export(write_graph_model(tmp_path, build_graph_def(build_graph), **fields), out)
    graph = onnx.load(out).graph
    names = [value.name for value in (*graph.input, *graph.output)]
    assert names == ["x", "z" if key else "magnitude", "negation"]
    np.testing.assert_array_equal(run_onnxruntime(out, VECTORS), [np.abs(VECTORS), -VECTORS])


@pytest.mark.parametrize("has_resource_id", [False, True])
def test_table_initializer(has_resource_id, tmp_path, out):
    def create_table():
        return tf.raw_ops.HashTableV2(key_dtype=tf.int64, value_dtype=tf.float32, name="table")

    def build_initializer():
        keys, values = tf.constant([3, 7], "int64", name="keys"), tf.constant([1.5, 2.5], name="v")
        table = create_table()
        writer = tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=values)
        with tf.control_dependencies([writer]):
            tf.identity(table, "result")

    def build_graph():
        table = v1.placeholder(tf.resource, (), "unknown") if has_resource_id else create_table()
        keys = v1.placeholder("int64", [None], "x")
        tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=-1.0, name="y")

    fields = {"signature": create_signature({"x": "x:0"}, {"y": "y:0"})}
    if has_resource_id:
        fields["signature"]["inputs"]["unknown:0"] = {"name": "unknown:0", "resourceId": 3}
        fields["initializerSignature"] = {"outputs": {"t": {"name": "result:0", "resourceId": 3}}}
    graph_def, initializer = build_graph_def(build_graph), build_graph_def(build_initializer)
    cnnx.export(write_graph_model(tmp_path, graph_def, initializer=initializer, **fields), out)
    assert_output_close(out, [2.5, -1, 1.5], np.int64([7, 1, 3]))


def test_op_that_reads_a_file_is_rejected(tmp_path, out):
    def build_graph():
        length = tf.strings.length(tf.io.read_file(str(tmp_path / "model.json")))
        tf.add(v1.placeholder("int32", [None], "x"), length)

    with pytest.raises(cnnx.CnnxError, match=r"\(ReadFile\) may access files"):
        cnnx.export(write_graph_model(tmp_path, build_graph_def(build_graph)), out)


def test_constant_without_a_weight_is_rejected(tmp_path, out):
    source = write_graph_model(tmp_path, build_graph_def())
    edit_model(source, lambda x: x["weightsManifest"][0]["weights"][0].update(name="other"))
    with pytest.raises(cnnx.CnnxError, match="no value for the constant"):
        cnnx.export(source, out)


def test_attribute_bytes_stored_as_integers(tmp_path, out):
    convolve = CONTRACTIONS["_FusedConv2D"]
    write_graph_model(tmp_path, build_graph_def(lambda: convolve(model_files.create_image_input())))
    path = tmp_path / "model.json"
    document = json.loads(path.read_text())
    attributes = next(n for n in document["modelTopology"]["node"] if n["op"] == "Conv2D")["attr"]
    attributes["padding"]["s"], attributes["data_format"]["s"] = list(b"SAME"), list(b"NHWC")
    attributes["strides"]["list"]["s"] = []
    path.write_text(json.dumps(document))
    cnnx.export(path, out)
    assert_output_close(out, convolve(IMAGES))
