"""Reproduce TensorFlow's results for empty tensors.

onnxruntime's mean of no elements is 0 and not NaN, its global pools raise, and its LSTM, GRU and
Einsum crash the process.
"""

import re

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_dims, get_input, get_integers, get_producer, get_rank, is_float
from cnnx.passes.guards.editing import find_nodes, find_tainted_values, rebuild_node, replace_nodes

_GLOBAL_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_SELECTIONS = ("NonZero", "Compress", "NonMaxSuppression", "Unique")
_BATCH_AXES = {0: 1, 4: 0, 5: 1, 6: 1}  # By the index of a recurrent node's input.


def guard_empty_means(model: ir.Model) -> None:
    def rewrite_pool(op: Builder, node: ir.Node) -> ir.Value:
        return op.call(_GLOBAL_POOLS[node.op_type], node.inputs[0], _get_reduced_axes(node))

    def rewrite_mean(op: Builder, node: ir.Node) -> ir.Value:
        x = get_input(node, 0)
        return op.Add(*rebuild_node(op, node), op.Div(0, op.cast(op.Size(x), x.dtype)))

    # These ops raise on an empty spatial axis, as the source model does.
    windows = find_nodes(model, "Conv", "MaxPool", "AveragePool")
    tensors = (value for node in windows for value in (get_input(node, 0), node.outputs[0]))
    positive_symbols = {size for value in tensors for size in (get_dims(value) or ())[2:]} - {""}

    def can_be_empty(node: ir.Node) -> bool:
        if not is_float(get_input(node, 0)):
            return False
        shape = get_dims(get_input(node, 0))
        sizes = [""] if shape is None else [shape[axis] for axis in _get_reduced_axes(node)]
        return any(s == 0 or (isinstance(s, str) and s not in positive_symbols) for s in sizes)

    replace_nodes(filter(can_be_empty, find_nodes(model, *_GLOBAL_POOLS)), rewrite_pool)
    replace_nodes(filter(can_be_empty, find_nodes(model, "ReduceMean")), rewrite_mean)


def guard_empty_sequences(model: ir.Model) -> None:
    """Pad an empty batch to size 1 after a selection op, such as a detector's box selection."""

    def rewrite_node(op: Builder, node: ir.Node) -> list[ir.Value]:
        batch_size = op.Shape(node.inputs[0], start=1, end=2)
        padding = op.Sub(1, op.Min(batch_size, 1))
        inputs = list(node.inputs)
        for index, x in enumerate(node.inputs):
            if x is not None and index in _BATCH_AXES:
                rank = get_rank(x) or 0
                is_end_of_batch = [int(i == rank + _BATCH_AXES[index]) for i in range(2 * rank)]
                inputs[index] = op.Pad(x, op.Mul(padding, is_end_of_batch))
        return [op.Slice(y, [0], batch_size, [-2]) for y in rebuild_node(op, node, inputs)]

    replace_nodes(_select_nodes_after_selection(model, "LSTM", "GRU"), rewrite_node)


def guard_empty_einsums(model: ir.Model) -> None:
    """Pad each empty axis after a selection op with a zero, which does not change the sums."""

    def rewrite_node(op: Builder, node: ir.Node) -> ir.Value:
        operands = [x for x in node.inputs if x is not None]
        paddings = [op.Sub(1, op.Min(op.Shape(x), 1)) for x in operands]
        pairs = zip(operands, paddings, strict=True)
        padded = [op.Pad(x, op.Concat(op.Mul(after, 0), after, axis=0)) for x, after in pairs]
        *terms, output_term = _expand_ellipses(node.attributes["equation"].value, operands)
        sizes: dict[str | int, ir.Value] = {}
        for x, term in zip(operands, terms, strict=True):
            for axis, label in enumerate(term):
                size = op.Shape(x, start=axis, end=axis + 1)
                sizes[label] = op.Where(op.Equal(size, 1), sizes.get(label, size), size)
        (result,) = rebuild_node(op, node, padded)
        if not output_term:
            return result
        ends = op.Concat(*(sizes[label] for label in output_term), axis=0)
        return op.Slice(result, [0] * len(output_term), ends)

    nodes = _select_nodes_after_selection(model, "Einsum")
    nodes = [node for node in nodes if all(x is not None and get_rank(x) for x in node.inputs)]
    replace_nodes(nodes, rewrite_node)


def _expand_ellipses(equation: str, operands: list[ir.Value]) -> list[list[str | int]]:
    """Return the labels of each operand and of the output. Broadcast axes are -n to -1."""
    terms = [term.partition("...") for term in re.split(",|->", equation.replace(" ", ""))]
    pairs = zip(operands, terms, strict=False)
    counts = [(get_rank(x) or 0) - len(before + after) for x, (before, _, after) in pairs]
    return [
        [*before, *range(-count, 0), *after]
        for (before, _, after), count in zip(terms, [*counts, max(counts)], strict=True)
    ]


def _select_nodes_after_selection(model: ir.Model, *op_types: str) -> list[ir.Node]:
    """Return the nodes of `op_types` with an input whose size may depend on values."""
    nodes = find_nodes(model, *op_types)
    if not nodes or not find_nodes(model, *_SELECTIONS):
        return []
    selected = find_tainted_values(
        model, lambda y: bool(get_producer(y, *_SELECTIONS)), lambda _: True
    )
    dynamic = {x for x in selected if x.shape is None or not x.shape.is_static()}
    return [node for node in nodes if not dynamic.isdisjoint(node.inputs)]


def _get_reduced_axes(node: ir.Node) -> list[int]:
    """Return the axes that `node` reduces, or all axes if they are not constant."""
    all_axes = list(range(get_rank(get_input(node, 0)) or 0))
    axes = get_integers(node.inputs[1]) if len(node.inputs) > 1 else None
    return all_axes[2:] if node.op_type in _GLOBAL_POOLS else axes or all_axes
