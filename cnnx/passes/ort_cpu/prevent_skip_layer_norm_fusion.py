"""Add(a, b) = Sum(a, b), before a LayerNormalization of a sequence.

onnxruntime fuses such an Add into a SkipLayerNormalization, which is slower on a CPU.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_constant, get_input, get_rank, is_float32
from cnnx.passes.rewriting import Rule


def _prevent_skip_layer_norm_fusion(op: Builder, add: ir.Node) -> ir.Value | None:
    terms = get_input(add, 0), get_input(add, 1)
    if not all(get_rank(x) == 3 and is_float32(x) and get_constant(x) is None for x in terms):
        return None
    is_normalized = any(node.op_type == "LayerNormalization" for node in add.successors())
    return op.Sum(*terms) if is_normalized else None


RULE = Rule(("Add",), _prevent_skip_layer_norm_fusion)
