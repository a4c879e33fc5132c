"""Moving a per-sample channel scale into the weights of a 1x1 Conv preserves the outputs."""

import pytest

from cnnx.targets import X86
from cnnx.tuning.rewrites.move_scale_to_weights import move_scales_to_weights
from tests.passes.networks import (
    SEEDS,
    NetworkBuilder,
    assert_equal_in_float64,
    count_ops,
    draw_sizes,
)


def add_scaled_conv(net, is_swapped=False):
    x = net.op.Relu(net.add_conv(net.x, 16, 1))
    scale = net.op.Sigmoid(net.add_conv(net.op.GlobalAveragePool(x), 16, 1))
    return net.op.Mul(scale, x) if is_swapped else net.op.Mul(x, scale)


@pytest.mark.parametrize("seed", SEEDS)
def test_scales_weights_per_sample(seed):
    net = NetworkBuilder(seed, 3, *draw_sizes(seed, low=2))
    baseline = net.build_model(
        net.op.Add(net.add_conv(add_scaled_conv(net, seed % 2), 3, 1), net.x)
    )
    model = move_scales_to_weights(
        X86.optimize(baseline) if seed % 3 else baseline, min_positions_per_filter=1
    )
    assert (count_ops(model)["MatMul"], count_ops(model)["Resize"]) == (1, 0)
    assert_equal_in_float64(baseline, model, net.draw_feeds(batch_size=3))


@pytest.mark.parametrize("case", ["kernel", "stride", "filters", "consumer", "spatial scale"])
def test_skips_unsupported_convs_and_scales(case):
    net = NetworkBuilder(0, 16, 5, 4)
    x = (
        net.op.Mul(net.x, net.op.Sigmoid(net.x))
        if case == "spatial scale"
        else add_scaled_conv(net)
    )
    filters, kernel = 21 if case == "filters" else 4, 3 if case == "kernel" else 1
    y = net.add_conv(x, filters, kernel, strides=[2 if case == "stride" else 1] * 2)
    model = net.build_model(y, *[x] * (case == "consumer"))
    assert move_scales_to_weights(model, min_positions_per_filter=1) is None
