"""A depthwise Conv of a narrow map equals one whose kernel spans entire rows.

Each output column becomes a filter with a banded kernel. onnxruntime then multiplies the map in
place, instead of copying one short row per tap. It builds the bands when it loads the file.
"""

import math

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_dims
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import Rule

# Costs in multiply-adds of a large matrix product, fitted in Chromium.
_TAP_COST, _STRIDED_TAP_COST, _TAP_ROW_COST = 2.5, 4.5, 80
_COPY_COST = 7
_COLUMN_BLOCK_SIZE = 16
_MIN_SPEEDUP = 1.1


def _expand_depthwise_conv(op: Builder, node: ir.Node) -> ir.Value | None:
    conv = Conv.from_node(node)
    if conv is None or conv.weights.shape[:2] != (conv.group, 1) or len(conv.kernel) != 2:
        return None
    sizes = [n for x in (conv.x, node.outputs[0]) for n in (get_dims(x) or ())[2:]]
    if len(sizes) != 4 or not all(isinstance(size, int) and size for size in sizes):
        return None
    height, width, output_height, output_width = map(int, sizes)
    # With a vertical stride, that many rows are merged into one.
    stride, channels, tap_count = conv.strides[0], conv.group, math.prod(conv.kernel)
    kernel_height = (conv.kernel[0] - 1) * conv.dilations[0] // stride + 1
    bottom = (output_height + kernel_height - 1) * stride - conv.pads[0] - height
    tap_cost = _TAP_COST if conv.strides[1] == 1 else _STRIDED_TAP_COST
    direct_cost = tap_count * (tap_cost + _TAP_ROW_COST / output_width)
    padding_factor = -(-output_height // _COLUMN_BLOCK_SIZE) * _COLUMN_BLOCK_SIZE / output_height
    cost = kernel_height * stride * width * padding_factor
    cost += _COPY_COST * (1 + math.prod(conv.strides))
    if cost * _MIN_SPEEDUP > direct_cost or bottom < 0 or conv.is_unpadded_1x1:
        return None

    bands = np.full((output_width, kernel_height * stride, width), tap_count, "int32")
    for tap, (row, column) in enumerate(np.ndindex(conv.kernel)):
        inputs = (
            np.arange(output_width) * conv.strides[1] + column * conv.dilations[1] - conv.pads[1]
        )
        (outputs,) = np.nonzero((inputs >= 0) & (inputs < width))
        bands[outputs, row * conv.dilations[0], inputs[outputs]] = tap
    taps = op.Pad(op.Reshape(node.inputs[1], [channels, tap_count]), [0, 0, 0, 1])
    kernel = [kernel_height, stride * width]
    indices = op.Cast(
        op.constant(bands.astype(np.min_scalar_type(tap_count))), to=ir.DataType.INT32
    )
    weights = op.Reshape(op.Gather(taps, indices, axis=1), [-1, 1, *kernel])
    bias = conv.bias and op.Reshape(
        op.Expand(op.Unsqueeze(conv.bias, [1]), [1, output_width]), [-1]
    )
    # One axis is faster to pad, and the Reshape stops onnxruntime from folding the Pad.
    pads = [0, 0, conv.pads[0] * width, 0, 0, bottom * width]
    x = op.Pad(op.Reshape(conv.x, [0, channels, height * width]), pads)
    x = op.Reshape(x, [0, channels, output_height + kernel_height - 1, stride * width])
    y = op.Conv(x, weights, bias, group=channels, kernel_shape=kernel)
    return op.Transpose(
        op.Reshape(y, [0, channels, output_width, output_height]), perm=[0, 1, 3, 2]
    )


RULE = Rule(("Conv",), _expand_depthwise_conv)
