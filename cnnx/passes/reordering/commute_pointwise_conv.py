"""A 1x1 Conv commutes with any spatial average, so it runs at the lower resolution.

AveragePool(Conv(x)) = Conv(AveragePool(x)), and Conv(Resize(x)) = Resize(Conv(x)). A pool that
preserves the spatial size runs on the smaller channel count. The weights of each average must sum
to one, or the bias would change: the average must exclude padding.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import is_strided
from cnnx.graphs.values import get_attributes, get_constant, get_dims, get_input, sole_producer
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import Rule

# With fewer filters, the Conv costs less than pooling all its input channels.
_MIN_FILTERS = 16


def _hoist_pool(op: Builder, pool: ir.Node) -> ir.Value | None:
    conv = Conv.from_node(sole_producer(pool.inputs[0], "Conv"))
    if conv is None or not conv.is_pointwise or len(conv.weights) // conv.group < _MIN_FILTERS:
        return None
    if pool.op_type == "AveragePool" and (_is_pad_counted(pool) or not is_strided(pool)):
        return None
    return conv.apply(op, op.call(pool.op_type, conv.x, **get_attributes(pool)))


def _sink_pool(op: Builder, node: ir.Node) -> ir.Value | None:
    conv, pool = Conv.from_node(node), sole_producer(node.inputs[0], "AveragePool")
    if conv is None or pool is None or not conv.is_pointwise or _is_pad_counted(pool):
        return None
    is_same_size = not is_strided(pool) and get_dims(get_input(pool, 0)) == get_dims(conv.x)
    if not is_same_size or 2 * len(conv.weights) > conv.weights.shape[1] * conv.group:
        return None
    return op.AveragePool(conv.apply(op, get_input(pool, 0)), **get_attributes(pool))


def _is_pad_counted(pool: ir.Node) -> bool:
    is_padded = any(pool.attributes.get_ints("pads", ())) or "auto_pad" in pool.attributes
    return bool(pool.attributes.get_int("count_include_pad")) and is_padded


def _sink_resize(op: Builder, node: ir.Node) -> ir.Value | None:
    conv, resize = Conv.from_node(node), sole_producer(node.inputs[0], "Resize")
    if conv is None or resize is None or not conv.is_pointwise or "axes" in resize.attributes:
        return None
    scales = get_constant(resize.inputs[2]) if len(resize.inputs) > 2 else None
    if scales is None or scales.size < 3 or (scales[:2] != 1).any() or scales[2:].min() < 1:
        return None
    crops = resize.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or len(conv.weights) > 2 * conv.weights.shape[1] * conv.group:
        return None
    y = conv.apply(op, get_input(resize, 0))
    return op.Resize(y, None, resize.inputs[2], **get_attributes(resize))


RULES = [
    Rule(("AveragePool", "GlobalAveragePool"), _hoist_pool),
    Rule(("Conv",), _sink_pool),
    Rule(("Conv",), _sink_resize),
]
