"""Conv(x * s, w) = MatMul(w * s, x) for a 1x1 Conv and a scale s of shape (N, C, 1, 1).

The rewrite avoids expanding and applying s, but per-sample weights need a MatMul outside the NCHWc
layout. It is faster only if the removed ops miss the cache or move data between cores.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_depthwise_conv, get_nearest_scales
from cnnx.graphs.values import get_dims, get_input, get_producer, sole_producer
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import RewritePass, Rule


def move_scales_to_weights(model: ir.Model, min_positions_per_filter: int) -> ir.Model | None:
    """Return a copy with the scales moved, or None if no Conv has enough spatial positions."""
    rule = Rule(("Conv",), partial(_move_scale_to_weights, min_ratio=min_positions_per_filter))
    result = RewritePass([rule])(model.clone())
    return result.model if result.modified else None


def _move_scale_to_weights(op: Builder, node: ir.Node, min_ratio: int) -> ir.Value | None:
    conv = Conv.from_node(node)
    if conv is None or len(conv.kernel) != 2 or conv.group != 1 or not conv.is_pointwise:
        return None
    sizes = [size for size in (get_dims(conv.x) or ())[2:] if isinstance(size, int)]
    filters, channels = conv.weights.shape[:2]
    if len(sizes) != 2 or (position_count := sizes[0] * sizes[1]) < min_ratio * filters:
        return None
    if not (match := _match_channel_scale(conv.x)):
        return None
    x, scale = match
    weights = op.Mul(op.Reshape(scale, [0, 1, channels]), conv.weights[..., 0, 0])
    y = op.MatMul(weights, op.Reshape(x, [0, channels, position_count]))
    # The depthwise Conv adds the bias, fuses any residual Add, and restores the NCHWc layout.
    return build_depthwise_conv(op, op.Reshape(y, [0, filters, *sizes]), np.ones((1, 1)), conv.bias)


def _match_channel_scale(value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Match `value = x * scale`, and return x and the scale before any Resize that expands it."""
    product, shape = sole_producer(value, "Mul"), get_dims(value) or ()
    for x, scale in (product.inputs, product.inputs[::-1]) if product and "" not in shape else ():
        if (resize := get_producer(scale, "Resize")) and get_nearest_scales(resize):
            scale = get_input(resize, 0)
        if x and scale and get_dims(x) == shape and get_dims(scale) == (*shape[:2], 1, 1):
            return x, scale
    return None
