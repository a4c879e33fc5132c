"""Conv(x s + t; W) = Conv(x + t / s; W s), for the preprocessing before a first convolution.

The shift is not folded: that would change the padding values, and could cause cancellation.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attributes, get_constant, get_dims, get_input, get_producer
from cnnx.passes.matchers.arithmetic import match_affine_chain, to_channel_vector
from cnnx.passes.rewriting import Rule

# Outside this range, the scaled weights or the unscaled sums could overflow or underflow float32.
_MIN_SCALE, _MAX_SCALE = 1e-6, 1e6


def _fold_input_scale(op: Builder, conv: ir.Node) -> ir.Value | None:
    chain = match_affine_chain(get_input(conv, 0), scalars_only=False)
    weights, attributes = get_constant(conv.inputs[1]), get_attributes(conv)
    if weights is None or attributes.get("group", 1) != 1 or not _is_input(chain.base):
        return None
    scale, shift = (to_channel_vector(a, weights.ndim, 1, weights.shape[1]) for a in chain[1:])
    if scale is None or shift is None or get_dims(chain.base) != get_dims(get_input(conv, 0)):
        return None
    if (scale == 1).all() or not ((abs(scale) > _MIN_SCALE) & (abs(scale) < _MAX_SCALE)).all():
        return None
    shape = (-1,) + (1,) * (weights.ndim - 2)
    x = op.Add(chain.base, (shift / scale).reshape(shape)) if np.any(shift) else chain.base
    return op.Conv(x, weights * scale.reshape(shape), *conv.inputs[2:], **attributes)


def _is_input(value: ir.Value) -> bool:
    while node := get_producer(value, "Cast", "Transpose", "Reshape", "Unsqueeze"):
        value = get_input(node, 0)
    return value.is_graph_input()


RULE = Rule(("Conv",), _fold_input_scale)
