"""Sink a BatchNorm that follows an activation, and so cannot fold into the preceding Conv.

MaxPool(x s + t) = MaxPool(x) s + t where s > 0, and the pooled feature map is smaller.
Conv(x s + t; W, b) = Conv(x; W s, b + W t) without padding, whose zeros would not include t.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import is_strided
from cnnx.graphs.values import get_attributes, get_constant, get_input, sole_producer
from cnnx.passes.matchers.arithmetic import match_batch_norm
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import Rule

# The normalized values are near 1. A larger shift would cause cancellation in the Conv's sum.
_MAX_SHIFT = 1.5


def _sink_batch_norm(op: Builder, pool: ir.Node) -> ir.Value | None:
    norm = sole_producer(pool.inputs[0], "BatchNormalization")
    step = norm and match_batch_norm(norm)
    if not norm or not step or step.scale.min() <= 0 or not is_strided(pool):
        return None
    pooled = op.MaxPool(get_input(norm, 0), **get_attributes(pool))
    return op.BatchNormalization(pooled, *norm.inputs[1:], **get_attributes(norm))


def _fold_batch_norm_into_next_conv(op: Builder, node: ir.Node) -> ir.Value | None:
    conv, norm = Conv.from_node(node), sole_producer(node.inputs[0], "BatchNormalization")
    step = norm and match_batch_norm(norm)
    if conv is None or not step or any(conv.pads) or conv.group != 1:
        return None
    if not np.sqrt(np.square(step.shift).mean()) <= _MAX_SHIFT:
        return None
    shifts = (conv.weights * step.shift).reshape(len(conv.weights), -1).sum(1)
    bias = shifts if conv.bias is None else shifts + get_constant(conv.bias)
    return conv.apply(op, step.base, conv.weights * step.scale, bias=bias)


RULES = [Rule(("MaxPool",), _sink_batch_norm), Rule(("Conv",), _fold_batch_norm_into_next_conv)]
