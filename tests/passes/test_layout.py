"""Tests of layout propagation."""

import pytest

from tests.passes.graph_builder import (
    NHWC_SHAPE,
    TO_NCHW,
    TO_NHWC,
    add_conv,
    draw_weights,
    get_optimized_ops,
)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda op, y: op.Max(op.Tanh(y), draw_weights(3, 1) - 1), "Tanh Max"),
        (
            lambda op, y: op.Slice(op.Concat(y, op.Neg(y), axis=-1), [2], [6], [3]),
            "Neg Concat Slice",
        ),
        (lambda op, y: op.Pad(y, [0, 1, 2, 0, 0, 0, 1, 0], mode="reflect"), "Pad"),
        (
            lambda op, y: op.Sub(y, op.Unsqueeze(op.ReduceSum(y, [1], keepdims=0), [1])),
            "ReduceSum Sub",
        ),
        (lambda op, y: op.Gather(y, [2, 0, 1], axis=1), "Gather"),
        (
            lambda op, y: op.DequantizeLinear(op.QuantizeLinear(y, 1e-9), 0.1),
            "QuantizeLinear DequantizeLinear",
        ),
        (lambda op, y: op.Softmax(y), "Transpose Softmax Transpose"),
    ],
)
def test_runs_ops_between_convs_channels_first(transform, expected):
    def build(op, x):
        y = transform(op, op.Transpose(add_conv(op, x), perm=TO_NHWC))
        return op.MaxPool(op.Transpose(y, perm=TO_NCHW), kernel_shape=[2, 2])

    assert get_optimized_ops(build) == f"Conv {expected} MaxPool"


def test_shares_one_transpose_among_consumers():
    def build(op, x):
        return [add_conv(op, op.Transpose(x, perm=TO_NCHW), strides=[n, n]) for n in (1, 2)]

    assert get_optimized_ops(build, NHWC_SHAPE) == "Transpose Conv Conv"


def test_gather_on_unit_axis_needs_no_transpose():
    def build(op, x):
        return op.Transpose(
            op.Gather(op.Transpose(x, perm=[2, 0, 1, 3]), 0, axis=2), perm=[1, 0, 2]
        )

    assert get_optimized_ops(build, ("t", 1, 3, 4)) == "Reshape"
