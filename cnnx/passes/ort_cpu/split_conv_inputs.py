"""conv([u, v], Concat(a, b)) = conv(u, a) + conv(v, b), which copies nothing.

onnxruntime concatenates on one thread, and fuses the Add into the second Conv.
"""

import functools

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import Rule

# Multiplications per copied element. With more, the copy is negligible and tuning favors one Conv.
_MAX_MACS = 600


def _split_conv_inputs(op: Builder, node: ir.Node, block_sizes: tuple[int, int]) -> ir.Value | None:
    conv = Conv.from_node(node)
    if conv is None or len(conv.kernel) != 2 or conv.weights[:, 0].size > _MAX_MACS:
        return None
    parts = conv.split_inputs()
    counts = [weights.shape[1] for _, weights in parts]
    if len(parts) < 2 or any(n < max(block_sizes) or n % min(block_sizes) for n in counts):
        return None
    if len(conv.weights) > sum(counts):  # Each additional Conv traverses the output again.
        return None
    first, *others = parts
    terms = [conv.apply(op, *first), *(conv.apply(op, *part, bias=None) for part in others)]
    return functools.reduce(lambda total, term: op.Add(term, total), terms)


def create_rule(block_sizes: tuple[int, int]) -> Rule:
    return Rule(("Conv",), functools.partial(_split_conv_inputs, block_sizes=block_sizes))
