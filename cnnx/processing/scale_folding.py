"""Conv(reorder(x) s + t; W) = Conv(x + reorder(t / s); reorder(W s)), for a first convolution.

The preprocessing then applies only the shift: folding that would change the zero padding. Such a
network takes other values than its source, so verification first undoes the factor and the channel
order, in nodes that the file does not have.
"""

from dataclasses import replace

import onnx_ir as ir

from cnnx.data.processing_record import ProcessingRecord
from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import remove_dead_code
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.values import (
    get_attribute,
    get_constant,
    get_input,
    get_integers,
    get_optional_input,
    get_rank,
    get_scalar,
    is_float32,
)
from cnnx.metadata_keys import ORIGINS_KEY
from cnnx.passes.rewriting import create_builder
from cnnx.processing.preprocessing import get_channel_scale, get_image_value, get_layout

_INVERSE_LAYER = "cnnx.inverse_pixel_scale"
# Outside this range, the scaled weights or the unscaled sums could overflow or underflow float32.
_MIN_FACTOR, _MAX_FACTOR = 1e-6, 1e6
_REVERSED_CHANNELS = [2, 1, 0]


def fold_pixel_scale(network: ir.Model, record: ProcessingRecord) -> ProcessingRecord:
    """Fold the scale if only convolutions read the image. Return the updated `record`."""
    if record.image is None:
        return record
    folded = replace(record, image=replace(record.image, is_scale_folded=True))
    if inverse_nodes := [n for n in network.graph if get_layers(n)[:1] == [_INVERSE_LAYER]]:
        for node in inverse_nodes:  # An earlier command folded the scale.
            node.outputs[0].replace_all_uses_with(get_input(node, 0))
        remove_dead_code(network)
        return folded
    factor, _, is_bgr = get_channel_scale(record.image)
    x = get_image_value(network, record)
    is_in_range = ((abs(factor) > _MIN_FACTOR) & (abs(factor) < _MAX_FACTOR)).all()
    if not is_float32(x) or not is_in_range or ((factor == 1).all() and not is_bgr):
        return record
    axis = get_layout(x).channel_axis if factor.size > 1 or is_bgr else None
    values: list[ir.Value] = []
    if not (convs := _find_first_convs(x, axis and axis % (get_rank(x) or 1), values)):
        return record
    for value in values:  # These no longer equal the source's values.
        value.meta[ORIGINS_KEY] = ()
    for conv in convs:
        op, weights = create_builder(conv), get_input(conv, 1)
        if (factor != 1).any():
            weights = op.Mul(weights, factor.reshape(-1, 1, 1))
        if is_bgr:
            weights = op.Gather(weights, _REVERSED_CHANNELS, axis=1)
        conv.replace_input_with(1, weights)
    return folded


def _find_first_convs(x: ir.Value, axis: int | None, values: list[ir.Value]) -> list[ir.Node]:
    """Return the Convs that read `x`, or [] if any other arithmetic does.

    `axis` is the channel axis, or None for a uniform scale. `values` receives those in between.
    """
    convs = []
    for node, index in x.uses():
        if index or node.domain or node.graph is not x.graph:
            return []
        if node.op_type == "Shape":
            continue
        if node.op_type == "Conv" and _is_foldable(node, axis):
            convs.append(node)
            continue
        next_axis = axis
        if node.op_type == "Transpose" and axis is not None:
            order = get_attribute(node, "perm") or range(get_rank(x) or 0)[::-1]
            next_axis = list(order).index(axis)
        elif not _preserves_channels(node, axis):
            return []
        values.append(node.outputs[0])
        if not (later_convs := _find_first_convs(node.outputs[0], next_axis, values)):
            return []
        convs += later_convs
    return [] if x.is_graph_output() else convs


def _is_foldable(conv: ir.Node, axis: int | None) -> bool:
    is_ungrouped = axis == 1 and get_attribute(conv, "group", 1) == 1
    weights = get_input(conv, 1)
    return (axis is None or is_ungrouped) and get_rank(weights) == 4 and _is_private(weights)


def _is_private(weights: ir.Value) -> bool:
    """Return whether `weights` is constant, and no other node reads it: a copy would be stored."""
    if len(weights.uses()) != 1:
        return False
    node = weights.producer()
    if node is None or not node.inputs:
        return get_constant(weights) is not None
    is_constant = all(get_constant(value) is not None for value in node.inputs[1:])
    is_exact = node.op_type in ("Transpose", "Reshape", "Identity")
    return is_exact and is_constant and _is_private(get_input(node, 0))


def _preserves_channels(node: ir.Node, axis: int | None) -> bool:
    if node.op_type == "Pad":
        fill, pads = get_optional_input(node, 2), get_integers(get_optional_input(node, 1))
        if pads is None or (fill is not None and get_scalar(fill) != 0):
            return False
        has_axes = get_optional_input(node, 3) is not None
        return axis is None or not (has_axes or any(pads[axis :: len(pads) // 2]))
    uniform_ops = ("Transpose", "Reshape", "Unsqueeze", "Squeeze") if axis is None else ()
    return node.op_type in ("Identity", *uniform_ops)


def insert_inverse_scale(network: ir.Model, record: ProcessingRecord) -> None:
    """Make a network with a folded scale take its source's input again."""
    if record.image is None or not record.image.is_scale_folded:
        return
    factor, _, is_bgr = get_channel_scale(record.image)
    x = get_image_value(network, record)
    axis, uses = get_layout(x).channel_axis or -1, list(x.uses())
    op = Builder(network.graph, [_INVERSE_LAYER], before=network.graph[0])
    y = op.Div(x, factor.reshape(-1, *[1] * (-1 - axis)))
    if is_bgr:
        y = op.Gather(y, _REVERSED_CHANNELS, axis=axis)
    for node in op.nodes:
        node.name = f"{_INVERSE_LAYER}/{node.op_type}"
    for node, index in uses:
        node.replace_input_with(index, y)
