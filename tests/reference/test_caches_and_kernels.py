"""Each Conv kernel equals `onnx.reference`, and no cache changes a result."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from cnnx.reference import Executor, ops, weight_cache
from cnnx.reference.ops import convolution_kernels
from tests.reference.model_builders import parse_model

WEIGHTED_GRAPH = "g (float[2] x) => (y) { negated = Neg(w) y = Mul(x, negated) }"


def run_onnx_reference(op_type, inputs, attributes):
    feeds = dict(zip("xwb", inputs, strict=True))
    node = helper.make_node(op_type, list(feeds), ["y"], **attributes)
    return ReferenceEvaluator(node).run(None, feeds)[0]


@pytest.mark.parametrize("block_size", [7, 40, 10**6])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("channel_count", "filter_count", "group"), [(1, 5, 1), (9, 2, 1), (4, 6, 2), (3, 6, 3)]
)
def test_conv_matches_onnx_reference(
    channel_count, filter_count, group, rank, block_size, monkeypatch
):
    monkeypatch.setattr(convolution_kernels, "BLOCK_BYTES", 0)
    monkeypatch.setattr(convolution_kernels, "MIN_BLOCK_POSITIONS", block_size)
    rng = np.random.default_rng([rank, block_size, channel_count])
    for max_stride in (1, 1, 3):
        x = rng.normal(size=(2, channel_count, *[7, 8, 21][-rank:]))
        w = rng.normal(size=(filter_count, channel_count // group, *rng.integers(1, 4, rank)))
        inputs = x, w, rng.normal(size=filter_count)
        attributes = {
            "dilations": rng.integers(1, 4, rank).tolist(),
            "pads": rng.integers(0, 4, 2 * rank).tolist(),
            "strides": rng.integers(1, max_stride + 1, rank).tolist(),
            "group": group,
        }
        expected = run_onnx_reference("Conv", inputs, attributes)
        for filters in (w, convolution_kernels.arrange_filters(w)):
            actual = ops.Conv(x, filters, inputs[2], **attributes)
            np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_conv_transpose_is_the_adjoint_of_conv(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    attributes = {name: rng.integers(1, 4, rank).tolist() for name in ("dilations", "strides")}
    attributes |= {"pads": rng.integers(0, 2, 2 * rank).tolist(), "group": 2}
    x, w = rng.normal(size=(2, 4, *[5] * rank)), rng.normal(size=(4, 3, *rng.integers(1, 4, rank)))
    y = ops.ConvTranspose(x, w, **attributes)
    probe = rng.normal(size=y.shape)
    assert np.vdot(y, probe) == pytest.approx(np.vdot(x, ops.Conv(probe, w, **attributes)))


def test_intercept_and_feeds_override_cached_constants():
    executor = Executor(parse_model(WEIGHTED_GRAPH, w=np.float32([1, 2])))
    feeds, op_types = {"x": np.ones(2)}, []

    def double_outputs(node, inputs, compute):
        op_types.append(node.op_type)
        return [2 * y for y in compute(inputs)]

    assert executor.run(feeds)["y"].tolist() == [-1, -2]
    assert executor.run(feeds, intercept=double_outputs)["y"].tolist() == [-4, -8]
    assert op_types == ["Neg", "Mul"]
    assert executor.run(feeds | {"w": [3, 4]})["y"].tolist() == [-3, -4]
    assert executor.run(feeds)["y"].tolist() == [-1, -2]


def test_modifying_an_output_does_not_change_a_cached_constant():
    executor = Executor(parse_model("g () => (y) { y = Neg(w) }", w=np.float64([1, 2])))
    executor.run({})["y"][:] = 0
    assert executor.run({})["y"].tolist() == [-1, -2]


@pytest.mark.parametrize(("extra_size", "is_cached"), [(0, True), (1, False)])
def test_only_small_weights_stay_in_float64(extra_size, is_cached):
    w = np.ones(weight_cache.MAX_CACHED_BYTES // 8 + extra_size, np.float32)
    executor = Executor(parse_model("g (float[1] x) => (y) { y = Mul(x, w) }", w=w))
    weights = []

    def record_weight(node, inputs, compute):
        weights.append(inputs[1])
        return compute(inputs)

    for _ in range(2):
        executor.run({"x": np.ones(1)}, intercept=record_weight)
    assert (weights[0] is weights[1]) == is_cached
