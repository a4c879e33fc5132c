"""Tests of the x86 pass that pads channel counts to a multiple of the block size."""

import pytest

from tests.passes.networks import (
    NetworkBuilder,
    optimize_network,
)


def add_se_block(net, width, reduced_width):
    x = net.op.Relu(net.add_conv(net.x, width, 1))
    x = net.op.HardSwish(net.add_conv(x, width, 3, group=width))
    scale = net.op.Relu(net.add_conv(net.op.GlobalAveragePool(x), reduced_width, 1))
    return net.op.Mul(x, net.op.Sigmoid(net.add_conv(scale, width, 1)))


@pytest.mark.parametrize(("width", "reduced_width"), [(72, 6), (120, 10), (32, 4)])
def test_squeeze_excitation_pads_channels_and_expands_scale(width, reduced_width):
    net = NetworkBuilder(0, 16, 5, 3)
    _, model = optimize_network(net, net.add_conv(add_se_block(net, width, reduced_width), 16, 1))
    assert all(node.outputs[0].shape[1] % 16 == 0 for node in model.graph)
    (product,) = (node for node in model.graph if node.op_type == "Mul")
    assert product.inputs[0].shape == product.inputs[1].shape


def test_does_not_pad_channels_of_graph_output():
    net = NetworkBuilder(0, 16, 5, 3)
    _, model = optimize_network(net, add_se_block(net, 72, 16))
    assert model.graph.outputs[0].shape[1] == 72


@pytest.mark.parametrize(("count", "padded"), [(30, 32), (20, 24), (50, 56), (18, 18), (7, 7)])
def test_pads_pooled_channels_if_overhead_is_small(count, padded):
    net = NetworkBuilder(count, 16, 5, 4)
    pooled = net.op.MaxPool(net.op.Relu(net.add_conv(net.x, count, 3)), kernel_shape=[2, 2])
    _, model = optimize_network(net, net.add_conv(pooled, 16, 1))
    assert model.graph[0].outputs[0].shape[1] == padded
