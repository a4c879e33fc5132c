"""A depthwise Conv whose only nonzero tap is 1 is a Slice, which is faster outside NCHWc."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import Rule


def _convert_crop_to_slice(op: Builder, node: ir.Node) -> ir.Value | None:
    conv = Conv.from_node(node)
    if conv is None or conv.weights.shape[:2] != (conv.group, 1) or conv.bias is not None:
        return None
    taps = np.argwhere(conv.weights[0, 0])
    if any(conv.pads) or {*conv.strides, *conv.dilations} != {1} or len(taps) != 1:
        return None
    if (conv.weights != (conv.weights[0, 0] != 0)).any():
        return None
    ends = [tap + 1 - size or INT64_MAX for tap, size in zip(taps[0], conv.kernel, strict=True)]
    return op.Slice(conv.x, taps[0].tolist(), ends, list(range(2, conv.weights.ndim)))


RULE = Rule(("Conv",), _convert_crop_to_slice)
