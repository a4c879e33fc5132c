"""A ConvTranspose with asymmetric pads equals one with symmetric pads, followed by a Slice.

cuDNN takes only symmetric pads, so the CUDA provider would run the node on the CPU.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.graphs.values import get_attribute, get_attributes
from cnnx.passes.rewriting import Rule


def has_asymmetric_pads(node: ir.Node) -> bool:
    starts, ends = np.reshape(get_attribute(node, "pads", [0, 0]), (2, -1))
    return bool((starts != ends).any())


def _crop_conv_transpose(op: Builder, node: ir.Node) -> ir.Value | None:
    attributes = get_attributes(node)
    if not has_asymmetric_pads(node) or "output_shape" in attributes:
        return None
    pads = np.reshape(attributes["pads"], (2, -1))
    shared = pads.min(axis=0)
    y = op.ConvTranspose(*node.inputs, **attributes | {"pads": np.tile(shared, 2)})
    starts, ends = pads - shared
    return op.Slice(y, starts, np.where(ends, -ends, INT64_MAX), np.arange(2, 2 + len(shared)))


RULE = Rule(("ConvTranspose",), _crop_conv_transpose)
