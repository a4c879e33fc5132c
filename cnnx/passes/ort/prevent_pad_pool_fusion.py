"""Pad(x, 0.0) = Pad(x, -0.0), for a Pad before a pool that cannot be folded.

onnxruntime 1.20 folds any Pad of +0.0 into the following pool, even where that changes a MaxPool's
result, or makes the pads too large for the file to load.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.passes.fusion.fold_padding import is_zero_pad
from cnnx.passes.rewriting import Rule


def _prevent_pad_pool_fusion(op: Builder, pad: ir.Node) -> ir.Value | None:
    if not is_zero_pad(pad) or not _has_pool_consumer(pad):
        return None
    return op.Pad(*pad.inputs[:2], -0.0, *pad.inputs[3:])


def _has_pool_consumer(node: ir.Node) -> bool:
    casts = (n for n in node.successors() if n.op_type == "Cast")
    is_pooled = any(n.op_type.endswith("Pool") for n in node.successors())
    return is_pooled or any(map(_has_pool_consumer, casts))


RULE = Rule(("Pad",), _prevent_pad_pool_fusion)
