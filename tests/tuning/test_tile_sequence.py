"""Tiling a sequence preserves the outputs, including those at its ends and at tile borders."""

import numpy as np
import pytest

from cnnx.graphs.op_helpers import build_nearest_resize
from cnnx.targets import X86
from cnnx.tuning.rewrites.tile_sequence import tile_sequences
from tests.passes.networks import NetworkBuilder, assert_equal_in_float64


def add_window_op(net, x):
    width, stride = int(net.rng.integers(1, 8)), net.choose_option(1, 1, 2, 3)
    before, after = net.rng.integers(0, width, 2)
    attributes = {"pads": [0, before, 0, after], "strides": [net.choose_option(1, stride), stride]}
    op_type = net.choose_option("Conv", "Conv", "MaxPool", "AveragePool")
    if op_type == "Conv":
        return net.add_conv(x, 3, [1, width], dilations=[1, net.choose_option(1, 2)], **attributes)
    return net.op.call(op_type, x, kernel_shape=[1, width], **attributes)


@pytest.mark.parametrize("seed", range(40))
def test_preserves_outputs_of_random_networks(seed):
    net = NetworkBuilder(seed, 2, 1, int(np.random.default_rng(seed).integers(400, 700)))
    x, outputs = net.add_conv(net.x, 3, [1, 5]), []
    for _ in range(3):
        x = add_window_op(net, x)
        x = net.choose_option(net.op.Add, lambda *xs: net.op.Concat(*xs, axis=1))(
            net.op.Relu(net.add_conv(x, x.shape[1], [1, 3])), x
        )
        if net.choose_option(True, False, False):
            outputs.append(x)
        if net.choose_option(True, False, False):
            # Both factors depend on the entire sequence, so they end the tiled subgraph.
            factor = net.choose_option(net.op.GlobalAveragePool(x), net.rng.normal(size=x.shape[3]))
            x = net.op.Mul(x, factor)
    baseline, tile_count = net.build_model(*outputs, x), seed % 3 + 2
    model = tile_sequences(baseline, tile_count)
    assert next(n for n in model.graph if n.op_type == "Conv").inputs[0].shape[2] == tile_count
    assert_equal_in_float64(baseline, model, net.draw_feeds())


@pytest.mark.parametrize("shape", [(2, 1, 12), (2, 3, 500)])
def test_skips_short_sequences_and_2d_inputs(shape):
    net = NetworkBuilder(0, *shape)
    assert tile_sequences(net.build_model(net.add_conv(net.x, 3, [1, 9])), tile_count=2) is None


def test_skips_convs_above_max_filter_count():
    net = NetworkBuilder(0, 2, 1, 500)
    baseline = net.build_model(net.add_conv(net.op.Relu(net.add_conv(net.x, 4, [1, 5])), 8, [1, 5]))
    model = tile_sequences(baseline, tile_count=2, max_filter_count=4)
    assert [n.inputs[0].shape[2] for n in model.graph if n.op_type == "Conv"] == [2, 1]
    assert_equal_in_float64(baseline, model, net.draw_feeds())
    assert tile_sequences(baseline, tile_count=2, max_filter_count=3) is None


@pytest.mark.parametrize("seed", range(12))
def test_tiles_entire_u_net(seed):
    net = NetworkBuilder(seed, 2, 1, 12 * int(np.random.default_rng(seed).integers(30, 60)))
    factor, skip = net.choose_option(2, 3, 4), net.add_conv(net.x, 32, [1, 5])
    pooled = net.op.MaxPool(skip, kernel_shape=[1, factor], strides=[1, factor])
    upsampled = build_nearest_resize(net.op, net.add_conv(pooled, 32, [1, 3]), [1, 1, 1, factor])
    baseline = net.build_model(
        net.add_conv(net.op.Concat(upsampled, skip, axis=1), 16, [1, net.choose_option(3, 9)])
    )
    model = tile_sequences(X86.optimize(baseline), tile_count=2)
    assert {n.inputs[0].shape[2] for n in model.graph if n.op_type == "Conv"} == {2}
    assert_equal_in_float64(baseline, model, net.draw_feeds())
