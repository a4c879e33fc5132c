"""Find the values that depend on the elements of other values, not only on their shapes."""

from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from cnnx.graphs.values import get_optional_input, get_subgraphs

# By op type, the inputs that determine the size of an output or the number of iterations.
_SIZE_INPUTS = {"Loop": (0, 1), "Range": (0, 1, 2), "ConstantOfShape": (0,), "Resize": (2, 3)}
_SIZE_INPUTS |= dict.fromkeys(("Expand", "Tile", "Pad", "OneHot"), (1,))


def is_shape_op(node: ir.Node) -> bool:
    return node.op_type in ("Shape", "Size")


def find_dependent_values(
    nodes: Iterable[ir.Node],
    roots: Iterable[ir.Value],
    is_barrier: Callable[[ir.Node], bool] = is_shape_op,
) -> set[ir.Value]:
    """Return `roots`, and the values of the sorted `nodes` that they reach around barriers."""
    dependent = set(roots)

    def visit_nodes(sorted_nodes: Iterable[ir.Node]) -> None:
        for node in sorted_nodes:
            operands = list(node.inputs)
            for body in get_subgraphs(node):
                # A carried integer is usually a counter.
                dependent.update(
                    v for v in body.inputs[2:] if not (v.dtype and v.dtype.is_integer())
                )
                visit_nodes(body)
                operands.extend(body.outputs)
            if not dependent.isdisjoint(operands) and not is_barrier(node):
                dependent.update(node.outputs)

    visit_nodes(nodes)
    return dependent


def has_dependent_size(nodes: Iterable[ir.Node], dependent: Collection[ir.Value]) -> bool:
    """Return whether other elements in `dependent` could make `nodes` exhaust time or memory."""
    for node in nodes:
        operands = [get_optional_input(node, i) for i in _SIZE_INPUTS.get(node.op_type, ())]
        operands += [body.outputs[0] for body in get_subgraphs(node) if node.op_type == "Loop"]
        if any(value in dependent for value in operands):
            return True
    return False
