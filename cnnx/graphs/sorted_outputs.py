"""Recognize outputs that a TopK has sorted: their positions are ranks, not class indices."""

import onnx_ir as ir

from cnnx.graphs.op_traits import REARRANGING_OPS
from cnnx.graphs.values import get_dims, get_nonconstant_inputs, get_producer

_GATHERS = ("Gather", "GatherElements", "GatherND")
_DATA_MOVEMENT = REARRANGING_OPS | {"Slice"}
# Each result depends only on the element at its position, and on totals of its row.
_POSITION_PRESERVING = """Add Sub Mul Div Neg Exp Log Sqrt Pow Clip Max Min Relu Round Sigmoid Tanh
    Reciprocal Softmax LogSoftmax Pad QuantizeLinear DequantizeLinear""".split()  # noqa: SIM905


def find_sorted_outputs(graph: ir.Graph) -> dict[str, str | None]:
    """Map each output of sorted scores to the output with their class indices, if there is one."""
    indices = {y: _find_sort_of_indices(y) for y in graph.outputs}
    result = {}
    for scores in graph.outputs:
        if indices[scores] is None and (sort := find_sorting_topk(scores)) is not None:
            names = (y.name for y, node in indices.items() if node is sort)
            result[str(scores.name)] = next(names, None)
    return result


def list_index_outputs(graph: ir.Graph) -> list[str]:
    return [str(y.name) for y in graph.outputs if _find_sort_of_indices(y) is not None]


def count_classes(scores: ir.Value) -> int | None:
    """Return the size of the axis that the TopK upstream of `scores` sorts, if it is known."""
    sort = find_sorting_topk(scores)
    shape = get_dims(sort.inputs[0]) if sort and sort.inputs[0] else None
    size = shape[sort.attributes.get_int("axis", -1)] if sort and shape else None
    return size if isinstance(size, int) else None


def find_sorting_topk(value: ir.Value) -> ir.Node | None:
    """Return the TopK node that decides the order of the elements of `value`."""
    while (node := value.producer()) is not None:
        if node.op_type == "TopK":
            return node if value is node.outputs[0] else None
        if node.op_type in _GATHERS and (indices := node.inputs[1]) is not None:
            return _find_sort_of_indices(indices)
        operands = get_nonconstant_inputs(node)
        if node.op_type not in (*_DATA_MOVEMENT, *_POSITION_PRESERVING) or not operands:
            break
        value = operands[0]
    return None


def _find_sort_of_indices(value: ir.Value | None) -> ir.Node | None:
    while node := get_producer(value, *_DATA_MOVEMENT):
        value = node.inputs[0]
    sort = get_producer(value, "TopK")
    return sort if sort is not None and value is not sort.outputs[0] else None
