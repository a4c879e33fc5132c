"""Tests of the x86 rules that run a Conv after a Resize at the low resolution."""

import numpy as np
import pytest

from cnnx.graphs.op_helpers import build_nearest_resize
from tests.passes.networks import (
    SEEDS,
    NetworkBuilder,
    count_conv_macs,
    count_ops,
    draw_sizes,
    optimize_network,
)


@pytest.mark.parametrize("seed", SEEDS)
def test_upsampled_conv_applies_each_tap_once(seed):
    net = NetworkBuilder(seed, 32, *draw_sizes(seed))
    upsampled = build_nearest_resize(net.op, net.x, [1, 1, 2, 2])
    baseline, model = optimize_network(net, net.add_conv(upsampled, 16, 3))
    assert_no_full_size_conv(baseline, model)


def assert_no_full_size_conv(baseline, model):
    full = baseline.graph.outputs[0].shape[2]
    dense = [n for n in model.graph if n.op_type == "Conv" and n.attributes.get_int("group") == 1]
    assert len(dense) == 4
    assert all(node.inputs[0].shape[2] == full // 2 for node in dense)


@pytest.mark.parametrize("seed", SEEDS)
def test_upsampled_conv_splits_concat(seed):
    net = NetworkBuilder(seed, 32, *draw_sizes(seed, low=4))
    upsampled = build_nearest_resize(net.op, net.x, [1, 1, 2, 2])
    skips = [
        net.op.Relu(build_nearest_resize(net.op, net.add_conv(net.x, 3, 1), [1, 1, 2, 2]))
        for _ in "ab"
    ]
    parts = net.choose_option(
        [upsampled, skips[0]], [skips[0], upsampled], [skips[0], upsampled, skips[1]]
    )
    baseline, model = optimize_network(net, net.add_conv(net.op.Concat(*parts, axis=1), 17, 3))
    assert count_conv_macs(model) < 0.6 * count_conv_macs(baseline)


@pytest.mark.parametrize(
    ("factors", "attributes", "shared"),
    [
        ([1, 1, 2, 2], {}, True),
        ([1, 1, 3, 3], {}, False),
        ([1, 1, 2, 2], {"pads": [0, 0, 0, 0]}, False),
        ([1, 1, 2, 2], {"strides": [2, 2]}, False),
        ([1, 1, 2, 2], {"dilations": [2, 2]}, False),
        ([1, 1, 2, 2], {"group": 2}, False),
    ],
)
def test_skips_unsupported_nearest_resize_conv(factors, attributes, shared):
    net = NetworkBuilder(0, 32, 5, 4)
    upsampled = build_nearest_resize(net.op, net.x, factors)
    _, model = optimize_network(
        net, net.add_conv(upsampled, 16, 3, **attributes), *[upsampled] * shared
    )
    assert count_ops(model)["Conv"] == 1


@pytest.mark.parametrize("seed", range(36))
def test_runs_any_kernel_after_nearest_resize_at_low_resolution(seed):
    net = NetworkBuilder(seed, 72, *draw_sizes(seed))
    factors, kernel = net.choose_option([2, 2], [1, 2]), net.rng.integers(2, 7, 2)
    if factors[0] == 1:
        kernel[0] = net.choose_option(1, 1, 3)
    before = net.rng.integers(0, kernel)
    upsampled = build_nearest_resize(net.op, net.x, [1, 1, *factors])
    _, model = optimize_network(
        net, net.add_conv(upsampled, 16, kernel, pads=[*before, *kernel - 1 - before])
    )
    dense = [n for n in model.graph if n.op_type == "Conv" and n.attributes.get_int("group") == 1]
    assert {node.inputs[0].name for node in dense} == {"x"}
    assert sum(np.prod(node.inputs[1].shape[2:]) for node in dense) == kernel.prod()


@pytest.mark.parametrize("seed", range(24))
def test_runs_conv_after_bilinear_resize_at_low_resolution(seed):
    net = NetworkBuilder(seed, 80, *draw_sizes(seed, high=6))
    mode = net.choose_option("half_pixel", "asymmetric", "align_corners")
    scales = np.float32([1, 1, *net.choose_option([2, 2], [4, 4], [2, 3])])
    x = net.op.Resize(net.x, None, scales, mode="linear", coordinate_transformation_mode=mode)
    if seed % 2:
        x = net.op.Concat(
            net.op.Tanh(net.op.ReduceMean(net.op.Resize(net.x, None, scales), [1])), x, axis=1
        )
    baseline, model = optimize_network(net, net.add_conv(x, 16, 3))
    assert count_conv_macs(model) < 0.3 * count_conv_macs(baseline)


@pytest.mark.parametrize(
    ("scales", "resize", "conv"),
    [
        ([1, 1, 2.5, 2], {}, {}),
        ([1, 2, 2, 2], {"mode": "nearest"}, {}),
        ([1, 1, 2, 2], {"mode": "cubic"}, {}),
        ([1, 1, 2, 2], {}, {"pads": [0, 0, 2, 2]}),
        ([1, 1, 2, 2], {}, {"pads": [0, 0, 0, 0]}),
    ],
)
def test_skips_unsupported_bilinear_resize_conv(scales, resize, conv):
    net = NetworkBuilder(0, 80, 4, 3)
    upsampled = net.op.Resize(net.x, None, np.float32(scales), **{"mode": "linear"} | resize)
    _, model = optimize_network(net, net.add_conv(upsampled, 16, 3, **conv))
    assert count_ops(model)["Conv"] == 1
