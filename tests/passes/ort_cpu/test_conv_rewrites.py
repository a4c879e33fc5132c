"""Tests of the x86 rules that split, merge and convert Convs."""

from collections import Counter

import numpy as np
import pytest

from tests.passes.networks import (
    SEEDS,
    NetworkBuilder,
    count_conv_macs,
    count_ops,
    draw_sizes,
    optimize_network,
)


def add_conv_transpose(net, filters, kernel, **attributes):
    weights = net.rng.normal(size=(net.x.shape[1], filters // attributes.get("group", 1), *kernel))
    bias = net.choose_option(None, net.rng.normal(size=filters))
    return net.op.ConvTranspose(net.x, weights, bias, **attributes)


@pytest.mark.parametrize("seed", SEEDS)
def test_converts_unstrided_conv_transpose_to_conv(seed):
    rank = seed % 3 + 1
    net = NetworkBuilder(seed, 8, *np.random.default_rng(seed).integers(5, 8, rank).tolist())
    kernel, dilations = net.rng.integers(2, 5, rank), net.rng.integers(1, 3, rank)
    pads = net.rng.integers(0, np.tile(np.minimum(kernel, 3), 2))
    _, model = optimize_network(
        net, add_conv_transpose(net, 5, kernel, pads=pads, dilations=dilations)
    )
    assert count_ops(model)["Conv"] == 1


@pytest.mark.parametrize("seed", range(40))
def test_decomposes_stride_2_conv_transpose_into_four_convs(seed):
    net = NetworkBuilder(seed, 8, *draw_sizes(seed, low=2))
    kernel = net.rng.integers(3, 6, 2)
    before, after = net.rng.integers(0, 2, (2, 2))
    extra = (kernel - before - after) % 2  # Makes each output size even.
    y = add_conv_transpose(
        net, 16, kernel, strides=[2, 2], pads=[*before, *after], output_padding=extra
    )
    activation = net.choose_option(
        net.op.Relu, lambda x: net.op.Clip(x, -1.0, 2.0), net.op.Identity
    )
    shared = [y] * net.choose_option(0, 0, 1)
    _, model = optimize_network(net, activation(y), *shared)
    assert (count_ops(model)["Conv"], count_ops(model)["ConvTranspose"]) == (4, 0)
    if not shared:
        assert model.graph.outputs[0].producer().op_type == "Transpose"


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ([3, 3], {"pads": [3, 0, 0, 0]}),
        ([3, 3], {"group": 2}),
        ([3, 3], {"auto_pad": "SAME_UPPER"}),
        ([3, 3], {"strides": [2, 2]}),
        ([2, 2], {"strides": [2, 2]}),
        ([4, 4], {"strides": [2, 4]}),
        ([4, 4], {"strides": [2, 2], "pads": [4, 0, 0, 0]}),
        ([4, 4], {"strides": [2, 2], "dilations": [3, 3]}),
    ],
)
def test_skips_unsupported_conv_transpose(kernel, attributes):
    net = NetworkBuilder(0, 8, 5, 4)
    _, model = optimize_network(net, net.op.Relu(add_conv_transpose(net, 16, kernel, **attributes)))
    assert count_ops(model) - Counter(Slice=1) == {"ConvTranspose": 1, "Relu": 1}


@pytest.mark.parametrize("seed", range(24))
def test_splits_kernel_rows_of_conv_with_few_filters(seed):
    net = NetworkBuilder(seed, 48, *draw_sizes(seed, low=9, high=13))
    kernel, filters = net.choose_option([3, 3], [4, 2], [5, 1], [1, 5]), net.choose_option(1, 3, 4)
    strides = [1, net.choose_option(1, 2)][:: 1 if kernel[0] > 1 else -1]
    attributes = {"pads": net.rng.integers(0, 4, 4), "dilations": net.rng.integers(1, 3, 2)}
    _, model = optimize_network(
        net, net.add_conv(net.x, filters, kernel, strides=strides, **attributes)
    )
    (conv,) = (node for node in model.graph if node.op_type == "Conv")
    assert conv.outputs[0].shape[1] == filters * max(kernel)


@pytest.mark.parametrize(
    ("channels", "filters", "attributes"),
    [(48, 5, {}), (4, 3, {}), (48, 2, {"group": 2}), (48, 1, {"strides": [2, 1]})],
)
def test_skips_unprofitable_kernel_row_split(channels, filters, attributes):
    net = NetworkBuilder(0, channels, 6, 5)
    _, model = optimize_network(net, net.add_conv(net.x, filters, 3, **attributes))
    assert count_ops(model) == {"Conv": 1}


@pytest.mark.parametrize("seed", range(24))
def test_splits_conv_of_channel_concat(seed):
    net = NetworkBuilder(seed, 16, *draw_sizes(seed, low=3))
    width, is_shared, group = (
        net.choose_option(16, 24, 24, 20),
        net.choose_option(0, 0, 0, 1),
        net.choose_option(1, 1, 1, 2),
    )
    parts = [net.x, net.op.Tanh(net.add_conv(net.x, width, 1)), *[net.x] * net.choose_option(0, 1)]
    concat = net.op.Concat(*parts, axis=net.choose_option(1, -3))
    y = net.add_conv(concat, 16, net.choose_option(1, 3), group, strides=draw_sizes(seed, high=3))
    baseline, model = optimize_network(net, y, *[concat] * is_shared)
    assert bool(count_ops(model)["Concat"]) == bool(is_shared or width == 20 or group > 1)
    assert count_conv_macs(model) == count_conv_macs(baseline)


def test_skips_conv_of_spatial_concat():
    net = NetworkBuilder(0, 16, 3, 4)
    _, model = optimize_network(net, net.add_conv(net.op.Concat(net.x, net.x, axis=2), 16, 3))
    assert count_ops(model) == {"Concat": 1, "Conv": 1}


@pytest.mark.parametrize("seed", range(36))
def test_replaces_channel_split_with_convs(seed):
    net = NetworkBuilder(seed, 8, *draw_sizes(seed, low=3))
    op, x = net.op, net.add_conv(net.x, 48, 3, strides=draw_sizes(seed, high=3))
    sigmoid = op.Sigmoid(x)
    y, is_activation = net.choose_option(
        lambda: (x, True),
        lambda: (op.Mul(x, sigmoid), True),
        lambda: (op.Clip(x, 0.0, 1.0), True),
        lambda: (op.Add(sigmoid, net.rng.normal(size=(48, 1, 1))), False),
    )()
    counts, shared = (
        net.choose_option([16, 32], [16, 16, 16], [24, 24]),
        net.choose_option([], [], [x], [y]),
    )
    baseline, model = optimize_network(
        net, *op.Split(y, counts, axis=1, outputs=len(counts)), *shared
    )
    assert count_ops(model)["Split"] == (not is_activation or bool(shared) or counts == [24, 24])
    assert count_conv_macs(model) == count_conv_macs(baseline)


@pytest.mark.parametrize(
    ("groups", "filters", "expected"), [(4, 16, 1), (12, 48, 3), (6, 24, 6), (4, 32, 4)]
)
def test_merges_groups_of_four_channels(groups, filters, expected):
    net = NetworkBuilder(groups, 4 * groups, *draw_sizes(groups, low=3))
    _, model = optimize_network(net, net.add_conv(net.x, filters, 3, groups, strides=[1, 2]))
    assert model.graph[0].attributes.get_int("group") == expected
