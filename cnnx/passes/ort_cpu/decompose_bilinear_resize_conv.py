"""A 3x3 Conv of a bilinear upsampling applies each tap at the low resolution.

A Resize R is the same linear map on each channel, so it commutes with a single tap. Along one
axis, where S shifts by one position with zero fill:

    conv([a, b, c], R x) = S R (a x) + R (b x) + S' R (c x)
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_depthwise_conv, get_bilinear_scales
from cnnx.graphs.values import get_attributes, get_input
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.matchers.resize_conv import create_resize_conv_rule

# Multiplications saved per tap and output, to offset the cost of twelve Resizes instead of one.
_MIN_SAVED_MACS = 60


def _decompose_bilinear_resize_conv(
    op: Builder, conv: Conv, resize: ir.Node, weights: np.ndarray
) -> ir.Value | None:
    factors = get_bilinear_scales(resize)
    if factors is None or min(factors) < 2 or conv.kernel != (3, 3) or set(conv.pads) != {1}:
        return None
    if weights.shape[1] * (1 - 1 / np.prod(factors)) < _MIN_SAVED_MACS:
        return None

    def apply_tap(row: int, column: int) -> ir.Value:
        bias = conv.bias if row == column == 1 else None
        tap = weights[:, :, [row]][..., [column]]
        return conv.apply(op, get_input(resize, 0), tap, pads=[0] * 4, bias=bias)

    def sum_taps(parts: list[ir.Value], axis_mask: np.ndarray) -> ir.Value:
        scales = np.array([1, 1, *np.where(axis_mask, factors, 1)], "float32")
        first, y, last = (op.Resize(x, None, scales, **get_attributes(resize)) for x in parts)
        for x, taps in ((first, [1, 0]), (last, [0, 1])):
            pads = np.outer(taps, axis_mask).ravel()
            y = op.Add(build_depthwise_conv(op, x, np.reshape(taps, 1 + axis_mask), pads=pads), y)
        return y

    vertical, horizontal = np.eye(2, dtype="int64")
    rows = [sum_taps([apply_tap(i, j) for j in range(3)], horizontal) for i in range(3)]
    return sum_taps(rows, vertical)


RULE = create_resize_conv_rule(_decompose_bilinear_resize_conv)
