"""The cuda target emits few nodes, and only those that have a CUDA kernel."""

import numpy as np
import onnx_ir as ir
import pytest

import cnnx
from cnnx import sources
from cnnx.targets import CUDA, TARGETS, X86
from cnnx.targets.cuda_kernels import list_cpu_nodes
from cnnx.translate import translate_source
from tests.model_builders import run_cli, save_text_model
from tests.passes.networks import NetworkBuilder, count_ops, optimize_network
from tools.model_zoo import networks


@pytest.mark.slow
@pytest.mark.parametrize("name", networks.ZOO)
def test_zoo_network_stays_on_the_gpu(name):
    model = CUDA.optimize(
        translate_source(sources.load_source(networks.ZOO[name]())).model, legalize=False
    )
    CUDA.guard_kernels(model)
    assert list_cpu_nodes(model) == []


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("pads", [[0, 0, 1, 1], [2, 0, 0, 1]])
def test_asymmetric_conv_transpose_stays_on_the_gpu(target, pads):
    net = NetworkBuilder(0, 3, 5, 4)
    y = net.op.ConvTranspose(net.x, net.rng.normal(size=(3, 2, 3, 3)), pads=pads, strides=[2, 2])
    baseline, model = optimize_network(net, y, target=target)
    assert [op_type for _, op_type in list_cpu_nodes(baseline)] == ["ConvTranspose"]
    assert list_cpu_nodes(model) == []


def test_decoder_has_fewer_nodes_than_on_x86_and_padded_channels():
    net = NetworkBuilder(0, 64, 4, 4)
    x = net.op.Resize(
        net.x,
        None,
        np.float32([1, 1, 2, 2]),
        mode="nearest",
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
    baseline, model = optimize_network(
        net, net.add_conv(net.op.Relu(net.add_conv(x, 20, 3)), 3, 3), target=CUDA
    )
    assert count_ops(model) == {"Resize": 1, "Conv": 2, "Relu": 1}
    assert len(X86.optimize(baseline).graph) > 3 * len(model.graph)
    assert model.graph[1].outputs[0].shape[1] == 24


@pytest.mark.parametrize("op_type", ["Tan", "Sinh", "Cosh", "Mish"])
def test_unary_op_keeps_relative_precision(tmp_path, out, op_type):
    path = save_text_model(tmp_path / "m.onnx", "(float[N] x) => (float[N] y)", f"y = {op_type}(x)")
    cnnx.optimize(path, out, target="cuda")
    feeds = {"x": np.float32([0, 1e-6, -1e-3, 0.5, -3, 20, 89])}
    expected = cnnx.reference.run(path, feeds)["y"]
    np.testing.assert_allclose(cnnx.Session(out).run(feeds)["y"], expected, rtol=1e-5)
    assert cnnx.inspect(out).cuda_cpu_nodes == []


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        *(
            (dtype, f"m = Constant<value = {dtype} {{{mask}}}>() y = Bitwise{name}(x, m)")
            for dtype, mask in [("int8", 15), ("int8", -86), ("uint32", 2**31 + 5)]
            for name in ("And", "Or", "Xor")
        ),
        *(
            (dtype, "p = Constant<value_ints = [1, 2]>() y = Pad(x, p)")
            for dtype in ("uint8", "int32", "int64")
        ),
        ("int32", "m = Constant<value = int32 {-7}>() y = Clip(x, m)"),
    ],
)
def test_integer_op_is_exact_over_the_full_range(tmp_path, dtype, body):
    path = save_text_model(tmp_path / "m.onnx", f"({dtype}[N] x) => ({dtype}[M] y)", body)
    cnnx.optimize(path, output := tmp_path / "cuda.onnx", target="cuda")
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.append(
        np.random.default_rng(0).integers(low, high, 99, dtype), np.array([low, high], dtype)
    )
    expected, actual = (cnnx.Session(file).run({"x": x})["y"] for file in (path, output))
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert [len(cnnx.inspect(file).cuda_cpu_nodes) for file in (path, output)] == [1, 0]


@pytest.mark.parametrize(("parts", "attributes"), [(1, {"onesided": 1}), (2, {"inverse": 1})])
@pytest.mark.parametrize("axis", [1, 2])
def test_dft_becomes_a_matrix_product(parts, attributes, axis):
    net = NetworkBuilder(0, 6, 5, parts)
    y = net.op.DFT(net.x, 8, axis=axis, **attributes)
    _, model = optimize_network(net, y, target=CUDA, tolerance=1e-6)
    assert count_ops(model)["MatMul"] == 1 and list_cpu_nodes(model) == []


def test_remaining_cpu_node_is_named(tmp_path, out):
    body = '["angle/Atan"] a = Atan(x) s = Shape(x) n = ReduceProd(s) y = Reshape(a, n)'
    path = save_text_model(tmp_path / "m.onnx", "(float[N, 3] x) => (float[M] y)", body)
    note = "On CUDA, 1 node would leave the GPU for the CPU: angle/Atan."
    assert note in run_cli("inspect", path).stdout
    assert note in cnnx.optimize(path, out, target="cuda").notes


def test_fp16_keeps_recurrence_in_float32(tmp_path, out):
    net = NetworkBuilder(0, 4, 6, 1)
    x = net.op.Transpose(net.op.Squeeze(net.add_conv(net.x, 8, 1), [3]), perm=[2, 0, 1])
    weights = net.rng.normal(0, 0.3, (2, 1, 32, 8))
    _, state = net.op.LSTM(x, *weights, hidden_size=8, outputs=2)
    ir.save(net.build_model(net.op.Squeeze(state, [0])), path := tmp_path / "m.onnx")
    report = cnnx.quantize(path, out, net.draw_feeds(8), max_drop=100, to="fp16")
    (lstm,) = (node for node in ir.load(out).graph if node.op_type == "LSTM")
    assert lstm.inputs[1].dtype == ir.DataType.FLOAT
    assert 0 < report.drop.points < 0.5
