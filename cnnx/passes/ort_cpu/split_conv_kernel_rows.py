"""A Conv with few filters runs each row of its kernel as a separate filter.

    conv(w, x)[i] = sum over r of conv(w[r], x)[i + r]

onnxruntime computes filters in blocks of 8 or 16, so the 1 to 4 filters of a decoder's last layer
leave most of a block unused. The kernel of a 1-D sequence has one row, and is split by columns.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.graphs.values import get_constant
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import Rule

_MAX_FILTERS = 4
# Multiplications per kernel row and filter. Fewer would not offset the cost of summing the rows.
_MIN_MACS = 12


def _split_conv_kernel_rows(op: Builder, node: ir.Node) -> ir.Value | None:
    conv = Conv.from_node(node)
    if conv is None or len(conv.kernel) != 2 or conv.group != 1:
        return None
    axis, filters = int(conv.kernel[0] == 1), len(conv.weights)
    count, dilation = conv.kernel[axis], conv.dilations[axis]
    if count < 3 or conv.strides[axis] != 1 or filters > _MAX_FILTERS:
        return None
    if conv.weights[0].size < _MIN_MACS * filters * count:
        return None
    weights = np.concatenate(np.split(conv.weights, count, 2 + axis))
    bias = get_constant(conv.bias)
    bias = None if bias is None else np.pad(bias, (0, filters * (count - 1)))
    rows = conv.apply(op, conv.x, weights, bias=bias)

    def slice_row(row: int) -> ir.Value:
        ends = [(row + 1) * filters, (row + 1 - count) * dilation or INT64_MAX]
        return op.Slice(rows, [row * filters, row * dilation], ends, [1, 2 + axis])

    return op.Sum(*map(slice_row, range(count)))


RULE = Rule(("Conv",), _split_conv_kernel_rows)
