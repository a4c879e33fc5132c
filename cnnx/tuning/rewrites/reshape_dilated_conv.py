"""Reshape a 1-D sequence into rows of width W, so that its dilated Convs run in parallel.

If W divides the dilation d, the taps are d / W rows apart in one column. Unlike `tile_sequences`,
this polyphase reshape needs no overlap, so it suits layers with large receptive fields.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import clone_node, remove_dead_code, replace_value
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.values import get_nonconstant_inputs, is_float32
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.matchers.sequence import get_sequence_length, is_position_invariant
from cnnx.tuning.rewrites.restore_nchwc_layout import ensure_nchwc_layout


def reshape_dilated_convs(model: ir.Model, width: int) -> ir.Model | None:
    """Return a copy with each subgraph of dilated Convs reshaped, or None if there is none."""
    model = model.clone()
    node_indices = {y: index for index, node in enumerate(model.graph) for y in node.outputs}
    reshaped: dict[ir.Value, ir.Value] = {}
    rewritten: set[ir.Value] = set()
    for node in list(model.graph):
        inputs = get_nonconstant_inputs(node)
        if node.domain or not inputs or len(node.outputs) > 1:
            continue
        if not all(_can_reshape(value, width) for value in (*inputs, *node.outputs)):
            continue
        # A residual Add uses the layout of its last input, so each subgraph is reshaped only once.
        is_in_subgraph = max(inputs, key=lambda x: node_indices.get(x, -1)) in rewritten
        conv, op = Conv.from_node(node), Builder(model.graph, get_layers(node), before=node)
        is_dilated = conv is not None and _has_column_aligned_taps(conv, width)
        is_pointwise = conv.is_pointwise if conv else is_position_invariant(node)
        if not (is_dilated or (is_in_subgraph and is_pointwise)):
            continue
        reshaped |= {x: _reshape_rows(op, x, width, x) for x in inputs if x not in reshaped}
        if conv and is_dilated:
            y = _build_column_conv(op, conv, reshaped[conv.x], width)
        else:
            y = clone_node(op, node, reshaped)
        (old,) = node.outputs
        new = _reshape_rows(op, y, get_sequence_length(old) or 0, old)  # Usually dead code.
        node_indices[new], reshaped[new] = node_indices[old], y
        rewritten.add(new)
        replace_value(old, new, op)
    remove_dead_code(model)
    return model if rewritten else None


def _can_reshape(value: ir.Value, width: int) -> bool:
    length = get_sequence_length(value) or 0
    return is_float32(value) and length > width and length % width == 0


def _has_column_aligned_taps(conv: Conv, width: int) -> bool:
    is_1d = conv.kernel[0] == conv.strides[1] == 1 < conv.kernel[1] and not any(conv.pads[::2])
    return is_1d and not any(n % width for n in (conv.dilations[1], *conv.pads))


def _build_column_conv(op: Builder, conv: Conv, x: ir.Value, width: int) -> ir.Value:
    _, before, _, after = (pad // width for pad in conv.pads)
    attributes = {"dilations": [conv.dilations[1] // width, 1], "pads": [before, 0, after, 0]}
    return conv.apply(op, x, conv.weights.swapaxes(2, 3), strides=[1, 1], **attributes)


def _reshape_rows(op: Builder, x: ir.Value, width: int, sequence: ir.Value) -> ir.Value:
    row_count = (get_sequence_length(sequence) or 0) // width
    return ensure_nchwc_layout(op, op.Reshape(x, [0, 0, row_count, width]), sequence)
