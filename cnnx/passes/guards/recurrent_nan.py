"""Propagate NaN through the recurrent kernels, which clamp it to a finite gate value."""

from typing import Any

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import (
    get_attribute,
    get_constant,
    get_dims,
    get_input,
    get_integers,
    get_optional_input,
    get_producer,
    sole_producer,
)
from cnnx.passes.guards.editing import find_nodes, rebuild_node, replace_nodes
from cnnx.passes.guards.nan_propagation import build_nan_flags, select_nan_consumers

_RECURRENT_OPS = ("LSTM", "GRU", "RNN")


def guard_nan_sequences(model: ir.Model) -> None:
    nodes = [node for node in find_nodes(model, *_RECURRENT_OPS) if _can_drop_nan(node)]
    nodes = select_nan_consumers(model, nodes)
    # A stack of layers needs one guard, on the last layer, with flags from the first layer's input.
    earlier_layers = {node: _get_earlier_layer(node) for node in nodes}
    earlier_layers = {node: earlier for node, earlier in earlier_layers.items() if earlier in nodes}

    def rewrite_node(op: Builder, node: ir.Node) -> list[ir.Value]:
        first = node
        while earlier := earlier_layers.get(first):
            first = earlier
        if first is node or _get_direction(first) == "forward":
            return _guard_recurrent_node(op, node, get_input(first, 0))
        # After a bidirectional layer, every step of the sample has a NaN.
        flags = build_nan_flags(op, op.ReduceSum(first.inputs[0], [0, 2]))
        return [op.Add(y, flags) for y in rebuild_node(op, node)]

    replace_nodes((node for node in nodes if node not in earlier_layers.values()), rewrite_node)


def _can_drop_nan(node: ir.Node) -> bool:
    return node.op_type != "RNN" or bool({*get_attribute(node, "activations", ())} - {"Tanh"})


def _get_earlier_layer(node: ir.Node) -> ir.Node | None:
    """Return the recurrent node whose output sequence has `node` as its only consumer."""
    if (squeeze := sole_producer(node.inputs[0], "Reshape", "Squeeze")) is None:
        return None
    merged = _get_concatenated_layer(get_input(squeeze, 0))
    earlier = merged or sole_producer(squeeze.inputs[0], *_RECURRENT_OPS)
    if earlier is None or any(y.uses() or y.is_graph_output() for y in earlier.outputs[1:]):
        return None
    if any(x is not None for x in (*earlier.inputs[4:], *node.inputs[4:])):  # Lengths and states.
        return None
    shapes = [get_dims(get_input(n, 0)) or () for n in (node, earlier)]
    has_same_steps = shapes[0][:2] == shapes[1][:2] and "" not in shapes[0]
    if _get_direction(earlier) == "bidirectional":
        return earlier if has_same_steps and merged else None
    is_forward = _get_direction(earlier) == _get_direction(node) == "forward"
    return earlier if has_same_steps and is_forward else None


def _get_concatenated_layer(value: ir.Value) -> ir.Node | None:
    """Return the recurrent node whose two directions `value` concatenates along the units."""
    concat = sole_producer(value, "Concat")
    if concat is None or get_attribute(concat, "axis") != 3:
        return None
    gathers = [node for x in concat.inputs if (node := sole_producer(x, "Gather"))]
    selections = [(get_attribute(node, "axis"), get_integers(node.inputs[1])) for node in gathers]
    if len(concat.inputs) != 2 or selections != [(1, [0]), (1, [1])]:
        return None
    sequence = get_input(gathers[0], 0)
    is_exclusive = set(sequence.consumers()) == set(gathers) and not sequence.is_graph_output()
    return get_producer(sequence, *_RECURRENT_OPS) if is_exclusive else None


def _get_direction(node: ir.Node) -> str:
    return get_attribute(node, "direction", "forward")


def _guard_recurrent_node(op: Builder, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    """Set every unit to NaN from the first step of `x` that has a NaN, in the node's direction."""

    def flag_rows(rows: ir.Value) -> ir.Value:
        # A row with both infinities is also flagged: its product with the weights contains NaN.
        return build_nan_flags(op, op.ReduceSum(rows, [2]))

    flags = flag_rows(x)  # [steps, batch, 1]
    if (lengths := get_optional_input(node, 4)) is not None:
        steps = op.Range(0, op.Squeeze(op.Shape(x, end=1)), 1)
        is_valid = op.Less(op.Reshape(steps, [-1, 1]), op.cast(lengths, ir.DataType.INT64))
        flags = op.Where(op.Unsqueeze(is_valid, [2]), flags, 0)
    direction = _get_direction(node)
    step_flags = op.Unsqueeze(flags, [1])
    by_step = [
        op.CumSum(step_flags, 0, reverse=is_reversed)
        for is_reversed in {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
    ]
    sequence_flags: Any = op.Concat(*by_step, axis=1) if len(by_step) > 1 else by_step[0]
    final_flags = op.ReduceSum(flags, [0])
    for state in (get_optional_input(node, 5), get_optional_input(node, 6)):
        if state is not None and get_constant(state) is None:
            state_flags = flag_rows(state)
            sequence_flags = op.Add(sequence_flags, state_flags)
            final_flags = op.Add(final_flags, state_flags)
    sequence, *final_states = rebuild_node(op, node)
    return [op.Add(sequence, sequence_flags), *(op.Add(h, final_flags) for h in final_states)]
