"""Einsum("bik,bkj->bij", x, y) = MatMul(x, y), with the axes of all three in any order.

There may be any number of batch axes b, as in attention. onnxruntime's Einsum copies its operands
on one thread, whereas its MatMul fuses most Transposes.
"""

import re

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attribute, get_dims, get_input, is_float32
from cnnx.passes.rewriting import Rule


def _convert_einsum_to_matmul(op: Builder, node: ir.Node) -> ir.Value | None:
    terms = re.fullmatch(r"(\w+),(\w+)->(\w+)", get_attribute(node, "equation").replace(" ", ""))
    if terms is None or not is_float32(node.outputs[0]):
        return None
    first, second, result = terms.groups()
    batch = [axis for axis in result if axis in first and axis in second]
    matrix = [[axis for axis in term if axis not in batch] for term in terms.groups()]
    if any(len(set(term)) != len(term) for term in terms.groups()) or set(map(len, matrix)) != {2}:
        return None
    (row, column), summed = matrix[2], set(matrix[0]) & set(matrix[1])
    if len(summed) != 1 or {*matrix[0], *matrix[1]} != {row, column, *summed}:
        return None
    operands = [(get_input(node, 0), first), (get_input(node, 1), second)]
    (x, x_axes), (y, y_axes) = operands if row in first else operands[::-1]
    (inner,) = summed
    if _has_unit_size(x, x_axes, inner) != _has_unit_size(y, y_axes, inner):
        return None  # Einsum broadcasts the summed axis, and MatMul does not.
    x = _permute_axes(op, x, x_axes, [*batch, row, inner])
    y = _permute_axes(op, y, y_axes, [*batch, inner, column])
    return _permute_axes(op, op.MatMul(x, y), "".join([*batch, row, column]), list(result))


def _has_unit_size(x: ir.Value, axes: str, axis: str) -> bool:
    return dict(zip(axes, get_dims(x) or (), strict=False)).get(axis) == 1


def _permute_axes(op: Builder, x: ir.Value, axes: str, order: list[str]) -> ir.Value:
    return x if list(axes) == order else op.Transpose(x, perm=list(map(axes.index, order)))


RULE = Rule(("Einsum",), _convert_einsum_to_matmul)
