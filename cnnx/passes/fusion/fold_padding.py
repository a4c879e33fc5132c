"""Fold zero padding of the spatial axes into the `pads` of the consuming Conv or pool.

A MaxPool ignores its own pads, which equals padding with zeros only if no input is negative.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import get_pad_widths
from cnnx.graphs.values import get_attribute, get_attributes, get_input, get_producer, get_scalar
from cnnx.passes.matchers.activation import get_clip_bounds
from cnnx.passes.rewriting import Rule


def _fold_padding(op: Builder, node: ir.Node) -> ir.Value | None:
    pad = get_producer(node.inputs[0], "Pad")
    if pad is None or not is_zero_pad(pad):
        return None
    widths, attributes = get_pad_widths(pad), get_attributes(node)
    if widths is None or widths[:, :2].any() or widths.min() < 0:
        return None
    if "auto_pad" in attributes or attributes.get("ceil_mode"):
        return None
    node_pads = np.array(attributes.get("pads", 0))
    pads = widths[:, 2:].ravel() + node_pads
    if node.op_type != "Conv" and (pads >= np.tile(attributes["kernel_shape"], 2)).any():
        return None
    if node.op_type == "MaxPool" and not _is_nonnegative(get_input(pad, 0)):
        return None
    if node.op_type == "AveragePool":
        if node_pads.any() and not attributes.get("count_include_pad"):
            return None
        attributes["count_include_pad"] = 1
    attributes["pads"] = pads
    return op.call(node.op_type, pad.inputs[0], *node.inputs[1:], **attributes)


def is_zero_pad(pad: ir.Node) -> bool:
    is_zero = not any(pad.inputs[2:3]) or get_scalar(pad.inputs[2]) == 0
    return is_zero and get_attribute(pad, "mode", "constant") == "constant"


def _is_nonnegative(value: ir.Value) -> bool:
    if clip := get_producer(value, "Clip"):
        low, high = get_clip_bounds(clip)
        return low is not None and high is not None and 0 <= low <= high
    return get_producer(value, "Relu", "Sigmoid", "HardSigmoid") is not None


RULE = Rule(("Conv", "MaxPool", "AveragePool"), _fold_padding)
