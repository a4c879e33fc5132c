"""Tests of the x86 rule that folds the Transpose of a channels-last input into a Conv."""

import pytest

from tests.passes.networks import (
    SEEDS,
    NetworkBuilder,
    count_ops,
    draw_sizes,
    optimize_network,
)


@pytest.mark.parametrize("seed", SEEDS)
def test_folds_input_transpose_into_2d_conv(seed):
    channels = seed % 3 + 2
    net = NetworkBuilder(seed, *draw_sizes(seed, low=64, high=70), channels)
    x = net.op.Transpose(net.x, perm=[0, 3, 1, 2])
    if seed % 2:
        x = net.op.Add(x, net.rng.normal(size=net.choose_option((), (channels, 1, 1))))
    pads, strides = net.rng.integers(0, 3, 4), net.rng.integers(1, 4, 2)
    _, model = optimize_network(
        net, net.add_conv(x, 5, draw_sizes(seed, high=6), pads=pads, strides=strides)
    )
    assert "Transpose" not in count_ops(model)


@pytest.mark.parametrize("seed", SEEDS)
def test_folds_input_transpose_of_sequence_with_unaligned_channels(seed):
    channels, filters = [(6, 8), (9, 16), (12, 5), (50, 40)][seed % 4]
    net = NetworkBuilder(seed, draw_sizes(seed, low=9, high=40)[0], channels)
    x = net.op.Add(net.x, net.rng.normal(size=channels)) if seed % 3 else net.x
    x = net.op.Transpose(net.op.Unsqueeze(x, [1]), perm=[0, 3, 1, 2])
    before, after = net.rng.integers(0, 4, 2)
    wide_conv = net.add_conv(
        x, filters, (1, 7), pads=[0, before, 0, after], strides=[1, seed % 2 + 1]
    )
    _, model = optimize_network(net, wide_conv, net.add_conv(x, filters, 1))
    assert "Transpose" not in count_ops(model)


@pytest.mark.parametrize(("channels", "filters"), [(3, 64), (16, 64), (50, 16), (100, 64)])
def test_keeps_input_transpose_of_short_or_aligned_sequence(channels, filters):
    net = NetworkBuilder(0, 20, channels)
    x = net.op.Transpose(net.op.Unsqueeze(net.x, [1]), perm=[0, 3, 1, 2])
    _, model = optimize_network(net, net.add_conv(x, filters, (1, 3)))
    assert count_ops(model)["Transpose"] == 1
