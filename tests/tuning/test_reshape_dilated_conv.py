"""The polyphase reshape preserves the outputs, whichever ops consume the sequence."""

import numpy as np
import pytest

from cnnx.tuning.config import SequenceConfig, TilingConfig, TuningConfig
from cnnx.tuning.rewrites.reshape_dilated_conv import reshape_dilated_convs
from cnnx.tuning.rewrites.tile_sequence import tile_sequences
from tests.passes.networks import NetworkBuilder, assert_equal_in_float64, count_ops


def add_dilated_conv(net, x, rate, taps=3, before=None):
    before = (taps - 1) * rate if before is None else before
    pads = [0, before, 0, (taps - 1) * rate - before]
    return net.add_conv(x, 4, [1, taps], dilations=[1, rate], pads=pads)


@pytest.mark.parametrize("seed", range(40))
def test_preserves_outputs_of_random_networks(seed):
    width = seed % 3 + 2
    net = NetworkBuilder(seed, 4, 1, width * int(np.random.default_rng(seed).integers(60, 90)))
    x, outputs = add_dilated_conv(net, net.x, 2 * width), []
    for _ in range(5):
        rate, taps = net.choose_option(1, 3, width, 4 * width), net.choose_option(1, 2, 3)
        y = net.op.Relu(
            add_dilated_conv(net, x, rate, taps, net.choose_option(None, 0, (taps - 1) * rate // 2))
        )
        x = net.choose_option(
            lambda x, y: net.op.Add(x, y),
            lambda x, y: net.add_conv(net.op.Concat(y, x, axis=1), 4, 1),
            lambda x, y: net.op.Mul(y, net.op.GlobalAveragePool(x)),
            lambda _, y: net.op.Add(
                y, net.rng.normal(size=net.choose_option((4, 1, 1), y.shape[3]))
            ),
            lambda _, y: net.add_conv(y, 4, [1, 2], dilations=[1, width], pads=[0] * 4),
        )(x, y)
        outputs += [x] * net.choose_option(0, 0, 1)
    baseline = net.build_model(*outputs, x)
    model = reshape_dilated_convs(baseline, width)
    assert any(n.inputs[1].shape[2:] == (3, 1) for n in model.graph if n.op_type == "Conv")
    assert_equal_in_float64(baseline, model, net.draw_feeds())
    if tiled := tile_sequences(
        model, tile_count=2
    ):  # The next test requires both rewrites to match.
        assert_equal_in_float64(baseline, tiled, net.draw_feeds())


@pytest.mark.parametrize(("width", "tile_count"), [(2, 2), (4, 3), (8, 2)])
def test_composes_with_sequence_tiling(width, tile_count):
    net = NetworkBuilder(0, 4, 1, 480)
    x = net.op.Relu(add_dilated_conv(net, net.x, 1))
    x = net.op.Relu(add_dilated_conv(net, x, 2 * width))
    baseline = net.build_model(add_dilated_conv(net, x, 1))
    model = TuningConfig(SequenceConfig(width, TilingConfig(tile_count))).apply(baseline)
    convs = [node for node in model.graph if node.op_type == "Conv"]
    assert convs[0].inputs[0].shape[2] == tile_count
    assert any(conv.inputs[1].shape[2:] == (3, 1) for conv in convs)
    assert_equal_in_float64(baseline, model, net.draw_feeds())


def test_reshapes_once_per_subgraph():
    net = NetworkBuilder(0, 4, 1, 256)
    x = net.x
    for rate in [1, 2, 8, 16] * 2:
        x = net.op.Add(x, net.add_conv(net.op.Tanh(add_dilated_conv(net, x, rate)), 4, 1))
    assert count_ops(reshape_dilated_convs(net.build_model(x), 8))["Reshape"] == 4


@pytest.mark.parametrize(("length", "rate", "before"), [(100, 8, 16), (96, 4, 8), (96, 8, 4)])
def test_skips_lengths_dilations_and_pads_not_divisible_by_width(length, rate, before):
    net = NetworkBuilder(0, 4, 1, length)
    model = net.build_model(add_dilated_conv(net, net.x, rate, before=before))
    assert reshape_dilated_convs(model, 8) is None
