"""Tests that each reordering pass matches only under its conditions, and preserves outputs."""

import numpy as np
import onnx_ir as ir
import pytest

from cnnx.passes.rewriting import MATCH_COUNTS
from cnnx.targets import X86
from tests.passes.networks import (
    SEEDS,
    NetworkBuilder,
    assert_equal_in_float64,
    count_conv_macs,
    count_ops,
    draw_sizes,
    optimize_network,
)


def add_bottleneck(net, x):
    y = net.op.Relu(net.add_conv(x, 4, 1))
    y = net.op.Relu(net.add_conv(y, 4, net.choose_option(2, 3), pads=[0, 1, 1, 0]))
    y = net.add_conv(net.op.Relu(net.add_conv(y, 4, 3)), x.shape[1], 1)
    return net.op.Relu(net.op.Add(y, x) if y.shape == x.shape else y)


@pytest.mark.parametrize("seed", SEEDS)
def test_hoists_stride_into_preceding_block(seed):
    net = NetworkBuilder(seed, 8, *draw_sizes(seed, low=5, high=12))
    block, strides = add_bottleneck(net, net.x), net.choose_option([2, 2], [3, 2], [1, 2])
    heads = [net.add_conv(block, filters, 1, strides=strides) for filters in (4, 8)]
    baseline, model = optimize_network(net, *heads)
    assert count_conv_macs(model) < 0.9 * count_conv_macs(baseline)


@pytest.mark.parametrize("other", ["output", "stride", "kernel", "padding"])
def test_skips_stride_if_another_consumer_reads_other_positions(other):
    net = NetworkBuilder(0, 8, 7, 7)
    block = add_bottleneck(net, net.x)
    second = {
        "output": lambda: block,
        "stride": lambda: net.add_conv(block, 4, 1, strides=[3, 3]),
        "kernel": lambda: net.add_conv(block, 4, 3, strides=[2, 2]),
        "padding": lambda: net.add_conv(block, 4, 1, strides=[2, 2], pads=[1, 1, 0, 0]),
    }[other]()
    baseline, model = optimize_network(net, net.add_conv(block, 4, 1, strides=[2, 2]), second)
    assert count_conv_macs(model) == count_conv_macs(baseline)


@pytest.mark.parametrize(
    ("shapes", "is_match"),
    [
        ([(2, 4, 7, 6)], True),
        ([(2, 4, 7, 6), (4, 1, 1)], True),
        ([(7, 6)], False),
        ([(7, 6), (1, 4, 7, 6), (4, 1, 1)], False),
    ],
)
def test_hoists_stride_through_full_size_or_per_channel_constants(shapes, is_match):
    net = NetworkBuilder(0, 4, 7, 6)
    net.x.shape = ir.Shape([2, 4, 7, 6])  # A constant can have the full shape only if it is static.
    y = net.op.Relu(net.add_conv(net.x, 4, 3))
    for shape in shapes:
        y = net.op.Add(y, net.rng.normal(size=shape))
    baseline, model = optimize_network(net, net.add_conv(y, 4, 1, strides=[2, 2]))
    assert model.meta[MATCH_COUNTS]["hoist_stride"] == is_match
    assert (count_conv_macs(model) < count_conv_macs(baseline)) == is_match


@pytest.mark.parametrize("seed", SEEDS)
def test_hoists_average_pool_unless_it_counts_padding(seed):
    net = NetworkBuilder(seed, 8, *draw_sizes(seed, low=5))
    pads, include_pad = net.choose_option([0] * 4, [1, 0, 1, 1]), net.choose_option(0, 1)
    attributes = {"kernel_shape": [2, 3], "strides": [2, 2], "count_include_pad": include_pad}
    baseline, model = optimize_network(
        net, net.op.AveragePool(net.add_conv(net.x, 16, 1), pads=pads, **attributes)
    )
    assert (count_conv_macs(model) < count_conv_macs(baseline)) != (include_pad and any(pads))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_sinks_resize_below_pointwise_conv(mode):
    net = NetworkBuilder(0, 8, 5, 3)
    upsampled = net.op.Resize(net.x, None, np.float32([1, 1, 2, 3]), mode=mode)
    baseline = net.build_model(net.add_conv(upsampled, 6, 1))
    model = X86.optimize(baseline)
    assert_equal_in_float64(baseline, model, net.draw_feeds(), 1e-6)  # Resize weights are float32.
    assert count_conv_macs(model) * 6 == count_conv_macs(baseline)


@pytest.mark.parametrize("seed", SEEDS)
def test_sinks_unstrided_pool_below_channel_reduction(seed):
    net = NetworkBuilder(seed, 8, *draw_sizes(seed, low=2))
    filters, include_pad, is_shared = (
        net.choose_option(3, 4, 4, 5),
        net.choose_option(0, 0, 1),
        net.choose_option(0, 0, 1),
    )
    pads = net.choose_option([1, 1, 1, 1], [0, 1, 2, 1])
    pooled = net.op.AveragePool(
        net.x, kernel_shape=[3, 3], pads=pads, count_include_pad=include_pad
    )
    _, model = optimize_network(net, net.add_conv(pooled, filters, 1), *[pooled] * is_shared)
    (pool,) = (node for node in model.graph if node.op_type == "AveragePool")
    is_match = filters <= 4 and not include_pad and not is_shared
    assert pool.inputs[0].shape[1] == (filters if is_match else 8)


def add_relu_norm(net, scales, shift=0.3):
    scale, offset = (np.reshape(a, (-1, 1, 1)) for a in (scales, shift * net.rng.normal(size=4)))
    return net.op.Add(net.op.Mul(net.op.Relu(net.x), scale), offset)


@pytest.mark.parametrize("seed", SEEDS)
def test_sinks_batch_norm_below_max_pool(seed):
    net = NetworkBuilder(seed, 4, *draw_sizes(seed, low=3))
    last, is_shared = net.choose_option(1.5, 1.5, -1.5, 0), net.choose_option(0, 0, 1)
    x = add_relu_norm(net, [0.5, 1, 2, last])
    pooled = net.op.MaxPool(
        x, kernel_shape=[3, 3], strides=[2, 2], pads=net.choose_option(None, [1] * 4)
    )
    _, model = optimize_network(net, pooled, *[x] * is_shared)
    order = [n.op_type for n in model.graph if n.op_type in ("MaxPool", "BatchNormalization")]
    assert (order[0] == "MaxPool") == (last > 0 and not is_shared)


@pytest.mark.parametrize("seed", range(24))
def test_folds_batch_norm_into_next_unpadded_conv(seed):
    net = NetworkBuilder(seed, 4, *draw_sizes(seed, low=5))
    pad, shift, is_shared = (
        net.choose_option(0, 0, 1),
        net.choose_option(0.3, 0.3, 100),
        net.choose_option(0, 0, 0, 1),
    )
    x = add_relu_norm(net, [0.5, -1, 2, 1.5], shift)
    y = net.add_conv(
        x, 4, 3, pads=[0, 0, pad, 0], **{net.choose_option("strides", "dilations"): [2, 1]}
    )
    baseline = net.build_model(y, *[x] * is_shared)
    model = X86.optimize(baseline)
    assert_equal_in_float64(baseline, model, net.draw_feeds(), 1e-6)  # The new weights are rounded.
    assert bool(count_ops(model)["BatchNormalization"]) == bool(pad or shift > 1 or is_shared)
