import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_array_equal

from cnnx import reference
from cnnx.errors import CnnxError
from cnnx.reference import Executor, UnsupportedOpError
from tests.reference.model_builders import parse_model

X = np.float32([[1, -2], [3, -4]])
W = np.float32([10, 100])


def build_chain_model():
    return parse_model(
        """g (float[N, 2] x, float[N, 2] z) => (float[N, 2] y) {
            a = Mul(x, w)
            b = Relu(a)
            [sum] y = Add(b, z)
        }""",
        w=W,
    )


def build_loop_model():
    return parse_model(
        """g (float[2] x, int64 n) => (float[2] last, float[K, 2] all) {
            step = Neg(x)
            last, all = Loop<body = body (int64 i, bool go, float[2] s)
                                      => (bool again, float[2] next, float[2] seen) {
                again = Identity(go)
                next = If<then_branch = a () => (float[2] t) { t = Add(s, step) },
                          else_branch = b () => (float[2] e) { e = Mul(s, s) }>(go)
                seen = Identity(s)
            }>(n, "", x)
        }"""
    )


def create_recording_intercept(op_types):
    def record_node(node, inputs, compute):
        op_types.append(node.op_type)
        return compute(inputs)

    return record_node


def test_accepts_path_proto_or_ir_model(tmp_path):
    onnx.save(build_chain_model(), tmp_path / "m.onnx")
    for model in (
        tmp_path / "m.onnx",
        str(tmp_path / "m.onnx"),
        build_chain_model(),
        ir.from_proto(build_chain_model()),
    ):
        y = reference.run(model, {"x": X, "z": X})["y"]
        assert_array_equal(y, np.float64([[11, -2], [33, -4]]), strict=True)


def test_does_not_modify_unsorted_model_or_strided_weights():
    proto = build_chain_model()
    proto.graph.node.reverse()
    model = ir.from_proto(proto)
    weights = np.float32([10, 0, 100, 0])
    model.graph.initializers["w"].const_value = ir.Tensor(weights[::2], name="w")
    before = ir.to_proto(model)
    assert_array_equal(reference.run(model, {"x": X, "z": X})["y"], [[11, -2], [33, -4]])
    assert ir.to_proto(model) == before
    assert weights.flags.writeable


def test_outputs_do_not_alias_feeds_or_weights():
    model = parse_model("g (float[2, 2] x) => (y, v) { y = Transpose(x) v = Identity(w) }", w=W)
    executor, x = Executor(model, np.float32), X.copy()
    for result in executor.run({"x": x}).values():
        result[...] = 0
    assert_array_equal(x, X)
    assert_array_equal(executor.run({"x": x})["v"], W)


def test_runs_only_subgraph_between_feeds_and_outputs():
    op_types = []
    results = Executor(build_chain_model()).run(
        {"a": X}, ["b"], create_recording_intercept(op_types)
    )
    assert_array_equal(results["b"], [[1, 0], [3, 0]])
    assert op_types == ["Relu"]


def test_feed_overrides_node_output():
    model = parse_model("g (float[2] x) => (y) { a, b = Split<num_outputs = 2>(x) y = Add(a, b) }")
    assert reference.run(model, {"x": W, "a": np.float32([1])})["y"] == 101


def test_input_with_initializer_is_optional():
    executor = Executor(parse_model("g (float[2] w) => (y) { y = Neg(w) }", w=W))
    assert_array_equal(executor.run({})["y"], -W)
    assert_array_equal(executor.run({"w": [1, 2]})["y"], [-1, -2])


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": X}, "Missing feed for the input 'z'"),
        ({"x": X, "z": X, "q": X}, r"'q' is not in the model.*\['x', 'z'\]"),
        ({"x": X[0], "z": X}, r"'x' has shape \[2\]; expected \[N,2\]"),
        ({"x": X[:, :1], "z": X}, r"'x' has shape \[2, 1\]"),
        ({"x": X, "z": X[:1]}, "'N' is 2 in the feed 'x', but 1 in 'z'"),
        ({"x": X.astype(str), "z": X}, "but the model expects float32"),
        ({"x": [[1, 2], [3]], "z": X}, "'x' is not an array"),
    ],
)
def test_rejects_invalid_feeds(feeds, message):
    with pytest.raises(CnnxError, match=message):
        reference.run(build_chain_model(), feeds)


def test_integer_input_accepts_only_representable_values():
    assert len(reference.run(build_loop_model(), {"x": W, "n": np.uint8(2)})["all"]) == 2
    with pytest.raises(CnnxError, match="cannot represent"):
        reference.run(build_loop_model(), {"x": W, "n": 2.5})


def test_intercept_receives_subgraph_nodes():
    op_types = []
    results = Executor(build_loop_model()).run(
        {"x": W, "n": 2}, intercept=create_recording_intercept(op_types)
    )
    assert_array_equal(results["all"], [W, 0 * W])
    assert_array_equal(results["last"], -W)
    assert op_types == ["Neg", "Loop", *["Identity", "If", "Add", "Identity"] * 2]


def test_zero_iteration_loop_preserves_output_shapes():
    results = reference.run(build_loop_model(), {"x": W, "n": 0})
    assert_array_equal(results["last"], W)
    assert results["all"].shape == (0, 2)


def test_scan_applies_axes_and_directions():
    model = parse_model(
        """g (float[2] s, float[2, 2] x) => (last, all) {
            last, all = Scan<num_scan_inputs = 1, scan_input_axes = [1],
                             scan_input_directions = [1], scan_output_axes = [-1],
                             scan_output_directions = [1],
                             body = b (s0, e) => (s1, o) { s1 = Add(s0, e) o = Identity(s1) }>(s, x)
        }"""
    )
    assert_array_equal(reference.run(model, {"s": W, "x": X})["all"], [[9, 8], [99, 96]])


def test_sequence_ops_insert_erase_and_concatenate():
    model = parse_model(
        """g (float[2, 2] x) => (y) {
            none = SequenceEmpty()
            one = SequenceInsert(none, x)
            negated = Neg(x)
            two = SequenceInsert(one, negated, first)
            three = SequenceInsert(two, x)
            rest = SequenceErase(three)
            y = ConcatFromSequence<axis = 0, new_axis = 1>(rest)
        }""",
        first=np.array(0),
    )
    assert_array_equal(reference.run(model, {"x": X})["y"], [-X, X])


def test_intercept_can_compute_unsupported_op():
    executor = Executor(
        parse_model("g (float[2] x) => (y) { [odd] a = local.Twice(x) y = Neg(a) }")
    )
    with pytest.raises(UnsupportedOpError, match=r"local\.Twice node 'odd'"):
        executor.run({"x": W})

    def compute_with_fallback(node, inputs, compute):
        try:
            return compute(inputs)
        except UnsupportedOpError:
            return [np.float32(2 * inputs[0])]

    y = executor.run({"x": W}, intercept=compute_with_fallback)["y"]
    assert_array_equal(y, np.float64(-2 * W), strict=True)


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("Cast<to = 8>(x)", 18, "dtype STRING"),
        ("Add<broadcast = 1>(x, x)", 6, "attribute 'broadcast'"),
        ("Bernoulli(x)", 18, "Bernoulli.*needs RandomUniformLike"),
    ],
)
def test_error_names_unsupported_feature(node, opset, message):
    with pytest.raises(UnsupportedOpError, match=message):
        reference.run(parse_model(f"g (float[2] x) => (y) {{ y = {node} }}", opset), {"x": W})


def test_kernel_error_names_node_and_inputs():
    message = r"Add node 'sum' with inputs \(float64\[3\], float64"
    with pytest.raises(CnnxError, match=message) as raised:
        reference.run(build_chain_model(), {"b": np.ones(3), "z": X})
    assert not isinstance(raised.value, UnsupportedOpError)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [("a = Add(x, y) y = Neg(a)", "cycle"), ("y = Add(x, missing)", "undefined value 'missing'")],
)
def test_rejects_invalid_graph(nodes, message):
    with pytest.raises(CnnxError, match=message):
        reference.run(parse_model(f"g (float[2] x) => (y) {{ {nodes} }}"), {"x": W})


def test_local_functions_forward_attributes_and_omitted_inputs():
    model = parse_model(
        """g (float[2, 2] x) => (explicit, default) {
            explicit = local.Outer<slope = 0.25>(x)
            default = local.Outer(x)
        }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Outer <slope: float = 0.5> (x) => (y) { y = local.Inner<a: float = @slope>(x) }
        <domain: "local", opset_import: ["": 18]>
        Inner <a> (x, low) => (y) { t = LeakyRelu<alpha: float = @a>(x) y = Clip(t, low) }
        """
    )
    results = reference.run(model, {"x": X})
    assert_array_equal(results["explicit"], [[1, -0.5], [3, -1]])
    assert_array_equal(results["default"], [[1, -1], [3, -2]])


def test_rejects_recursive_function():
    model = parse_model(
        """g (float[2] x) => (y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x) }"""
    )
    with pytest.raises(CnnxError, match="calls itself"):
        reference.run(model, {"x": W})


@pytest.mark.filterwarnings("error")
def test_nan_and_infinity_propagate_without_warnings():
    model = parse_model(
        "g (float[4] x) => (y, r, i) { y = Log(x) r = Relu(y) i = Cast<to = 7>(y) }"
    )
    results = reference.run(model, {"x": [-1, 0, 1, np.inf]})
    assert_array_equal(results["y"], [np.nan, -np.inf, 0, np.inf])
    assert_array_equal(results["r"], [np.nan, 0, 0, np.inf])


def test_imports_no_other_executor():
    code = (
        "import sys; from cnnx.reference import Backend; "
        "print([m for m in ('onnxruntime', 'onnx.reference', 'tensorflow') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
