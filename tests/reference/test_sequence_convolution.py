"""The channels-first 1-D kernel agrees with onnx.reference."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from cnnx import reference
from cnnx.onnx_io.serialization import serialize_model
from tests.passes.networks import NetworkBuilder


@pytest.mark.parametrize("seed", range(24))
def test_small_sequence_matches_onnx_reference(seed):
    rows = [1] * (seed % 2)
    net = NetworkBuilder(seed, 1 + seed % 3, *rows, 70)
    tap_count, dilation = net.choose_option(1, 2, 5), net.choose_option(1, 3, 80)
    padding = (tap_count - 1) * dilation + seed % 4
    before = int(net.rng.integers(padding + 1))
    pads = [*[0] * len(rows), before, *[0] * len(rows), padding - before]
    y = net.add_conv(net.x, 4, [*rows, tap_count], pads=pads, dilations=[*rows, dilation])
    model, feeds = net.build_model(y), net.draw_feeds()
    (expected,) = ReferenceEvaluator(serialize_model(model)).run(None, feeds)
    np.testing.assert_allclose(
        reference.run(model, feeds, None)["y0"], expected, 0, 1e-5, strict=True
    )
