"""The rewrites of the web target, and the recovery of a web file's layers."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import cnnx
from cnnx.targets import WEB
from tests.passes.networks import NetworkBuilder, count_dynamic_ops, optimize_network


@pytest.mark.parametrize("seed", range(24))
def test_narrow_depthwise_conv_spans_entire_rows(seed):
    net = NetworkBuilder(seed, 6, *np.random.default_rng(seed).integers(7, 9, 2).tolist())
    options = {
        "strides": net.choose_option([1, 1], [2, 2], [1, 2]),
        "pads": net.rng.integers(2, 4, 4),
    }
    _, model = optimize_network(
        net, net.add_conv(net.x, 6, net.choose_option(5, 7), group=6, **options), target=WEB
    )
    (conv,) = (node for node in model.graph if node.op_type == "Conv")
    assert conv.inputs[1].shape[3] == conv.inputs[0].shape[3]


def test_wide_depthwise_conv_and_its_fused_activation_are_unchanged():
    net = NetworkBuilder(0, 6, 56, 56)
    _, model = optimize_network(net, net.op.Relu(net.add_conv(net.x, 6, 3, group=6)), target=WEB)
    assert count_dynamic_ops(model) == {"Conv": 1, "Relu": 1}


def test_unfused_activations_use_vectorized_ops():
    net = NetworkBuilder(0, 3, 4)
    op, x = net.op, net.x
    outputs = (
        op.Relu(x),
        op.Clip(x, -0.5, 1),
        op.LeakyRelu(x, alpha=0.25),
        op.PRelu(x, [[2], [-1], [0]]),
    )
    _, model = optimize_network(net, *outputs, op.Mul(x, op.Sigmoid(x)), target=WEB)
    assert count_dynamic_ops(model).keys() == {"Max", "Min", "Mul", "Add", "Tanh"}


@pytest.fixture
def source(tmp_path):
    """A stem, two wide Convs, and a depthwise layer on a narrow map."""
    net = NetworkBuilder(0, 3, 14, 14)
    x = net.x
    for kernel, group in [(1, 1), (3, 1), (3, 1), (5, 64)]:
        x = net.op.Relu(net.add_conv(x, 64, kernel, group))
    ir.save(net.build_model(net.op.Flatten(net.op.GlobalAveragePool(x))), tmp_path / "source.onnx")
    return tmp_path / "source.onnx"


def count_convs(path):
    return sum(node.op_type == "Conv" for node in onnx.load(path).graph.node)


def test_file_has_winograd_tiles_at_the_original_size(source, out):
    assert cnnx.optimize(source, out, target="web").rewrites["select_winograd"] == 2
    # The tiles' nodes take some kilobytes; transformed kernels would quadruple the size.
    assert out.stat().st_size < 1.2 * source.stat().st_size
    assert cnnx.verify(out, source).passed


@pytest.mark.parametrize("options", [{}, {"top": 2, "rename": {"x": "image"}}])
def test_other_target_starts_from_the_original_layers(source, out, tmp_path, options):
    cnnx.optimize(source, out, target="web", **options)
    cnnx.optimize(out, portable := tmp_path / "portable.onnx", target="portable")
    assert (count_convs(out), count_convs(portable)) == (2, 4)
    assert cnnx.verify(portable, out).passed
    assert not {"cnnx.direct_graph", "cnnx.rewrite_noise"} & {*cnnx.inspect(portable).metadata}


@pytest.mark.parametrize("edit", ["weight", "attribute", "metadata"])
def test_edited_file_is_not_replaced_by_its_stored_graph(source, out, tmp_path, edit):
    cnnx.optimize(source, out, target="web")
    model = ir.load(out)
    stem = next(node for node in model.graph if node.op_type == "Conv")
    if edit == "weight":
        stem.inputs[2].const_value = ir.tensor(np.ones(64, "float32"))
    elif edit == "attribute":
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"
    else:
        model.metadata_props["cnnx.direct_graph"] = "corrupt"
    ir.save(model, out)
    cnnx.optimize(out, portable := tmp_path / "portable.onnx", target="portable")
    assert count_convs(portable) == 2
    assert cnnx.verify(portable, out).passed


def test_quantize_keeps_short_filters_in_float(source, out, tmp_path):
    cnnx.optimize(source, out, target="web")
    samples = np.random.default_rng(0).normal(size=(8, 3, 14, 14)).astype("float32")
    report = cnnx.quantize(out, int8 := tmp_path / "int8.onnx", samples, max_drop=100)
    assert (report.lowered, report.latency, set(report.kept.values())) == (2, None, {"speed"})
    assert int8.stat().st_size < 0.45 * source.stat().st_size
    assert cnnx.inspect(int8).target == "web"
    assert cnnx.verify(int8, source).passed
