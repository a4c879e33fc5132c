"""A Conv of a 2x nearest upsampling needs half its multiplications for each upsampled axis.

Along one axis, where U repeats each element and S shifts by one position:

    conv([a, b, c], U x) = U conv([b], x) + S U conv([a, c], x)

Each tap is therefore applied once, at the low resolution. All of these ops support onnxruntime's
blocked layout, which DepthToSpace does not.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_depthwise_conv, build_nearest_resize, get_nearest_scales
from cnnx.graphs.values import get_input
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.matchers.resize_conv import create_resize_conv_rule

# Multiplications per output, by the number of upsampled axes. They must offset the cost of
# combining the parts, which traverses the output several times.
_MIN_MACS = {1: 80, 2: 288}


def _decompose_nearest_resize_conv(
    op: Builder, conv: Conv, resize: ir.Node, weights: np.ndarray
) -> ir.Value | None:
    factors = get_nearest_scales(resize)
    if factors not in ([1, 1, 2, 2], [1, 1, 1, 2]):
        return None
    axes = [axis for axis in (0, 1) if factors[2 + axis] == 2]
    if weights[0].size < _MIN_MACS[len(axes)] or any(conv.kernel[axis] < 2 for axis in axes):
        return None

    def split_taps(taps: np.ndarray, pads: np.ndarray, axes: list[int], has_bias: bool) -> ir.Value:
        if not axes:
            bias = conv.bias if has_bias else None
            return conv.apply(op, get_input(resize, 0), taps, pads=pads.ravel(), bias=bias)
        axis, mask = axes[0], np.arange(2) == axes[0]
        parts = []
        for shift in (0, 1):
            before, first = divmod(pads[0, axis] + shift, 2)
            phase = taps.take(range(first, taps.shape[2 + axis], 2), 2 + axis)
            widths = np.where(mask, [[before], [phase.shape[2 + axis] - 1 + shift - before]], pads)
            part = split_taps(phase, widths, axes[1:], has_bias and not shift)
            parts.append(build_nearest_resize(op, part, [1, 1, *(1 + mask)]))
        # A depthwise Conv that selects its middle tap crops one element from each end.
        middle = np.pad([[1]], [(int(step),) * 2 for step in mask])
        return op.Add(build_depthwise_conv(op, parts[1], middle), parts[0])

    return split_taps(weights, np.reshape(conv.pads, (2, 2)), axes, True)


RULE = create_resize_conv_rule(_decompose_nearest_resize_conv)
