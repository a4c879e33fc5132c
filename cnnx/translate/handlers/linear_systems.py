"""Handlers for inverses, solves and factorizations, unrolled over the rows of a small matrix."""

from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.graphs.shape_inference import refine_shape
from cnnx.translate.handlers.shapes import ValuePair
from cnnx.translate.registry import TfNode, Untranslatable, register_handler, require_dims

MAX_MATRIX_SIZE = 64  # Each row adds up to 20 nodes.
_ROWS, _COLUMNS = -2, -1


def _require_matrix_size(matrix: ir.Value) -> int:
    sizes = [size for size in require_dims(matrix)[-2:] if isinstance(size, int)]
    if not sizes or not 0 < sizes[0] <= MAX_MATRIX_SIZE:
        raise Untranslatable(f"its matrix must have a static size from 1 to {MAX_MATRIX_SIZE}")
    return sizes[0]


def _transpose_matrix(op: Builder, matrix: ir.Value) -> ir.Value:
    *batch_axes, rows, columns = range(len(require_dims(matrix)))
    return op.Transpose(matrix, perm=[*batch_axes, columns, rows])


def _read_matrix(op: Builder, node: TfNode, matrix: ir.Value) -> ir.Value:
    return _transpose_matrix(op, matrix) if node.attr("adjoint") else matrix


def _slice_axis(op: Builder, x: ir.Value, axis: int, start: int, end: int = INT64_MAX) -> ir.Value:
    return op.Slice(x, [start], [end], [axis % len(require_dims(x))])


def _split_first(op: Builder, x: ir.Value, axis: int) -> ValuePair:
    return _slice_axis(op, x, axis, 0, 1), _slice_axis(op, x, axis, 1)


def _eliminate_columns(op: Builder, x: ir.Value, size: int) -> tuple[ir.Value, list[ir.Value]]:
    """Apply Gauss-Jordan elimination with partial pivoting to the first `size` columns of `x`.

    Return the remaining columns, and `size` factors whose product is the determinant.
    """
    rows, factors = op.constant(np.arange(size)[:, None]), []
    for index in range(size):
        candidates = op.Abs(_slice_axis(op, _slice_axis(op, x, _COLUMNS, 0, 1), _ROWS, index))
        pivot_row = op.Add(op.ArgMax(candidates, axis=len(require_dims(x)) + _ROWS), index)
        is_current = op.constant(np.arange(size)[:, None] == index)
        order = op.Where(is_current, pivot_row, op.Where(op.Equal(rows, pivot_row), index, rows))
        swapped = op.GatherElements(x, op.Expand(order, op.Shape(x)), axis=_ROWS)
        refine_shape(swapped, require_dims(x))
        column, x = _split_first(op, swapped, _COLUMNS)
        pivot = _slice_axis(op, column, _ROWS, index, index + 1)
        row = op.Div(_slice_axis(op, x, _ROWS, index, index + 1), pivot)
        x = op.Where(is_current, row, op.Sub(x, op.Mul(column, row)))
        factors.append(op.Where(op.Equal(pivot_row, index), pivot, op.Neg(pivot)))
    return x, factors


@register_handler("MatrixSolve")
def translate_solve(op: Builder, node: TfNode, matrix: ir.Value, rhs: ir.Value) -> ir.Value:
    augmented = op.Concat(_read_matrix(op, node, matrix), rhs, axis=_COLUMNS)
    return _eliminate_columns(op, augmented, _require_matrix_size(matrix))[0]


@register_handler("MatrixInverse")
def translate_inverse(op: Builder, node: TfNode, matrix: ir.Value) -> ir.Value:
    identity = op.constant(np.eye(_require_matrix_size(matrix)), matrix.dtype)
    return translate_solve(op, node, matrix, op.Expand(identity, op.Shape(matrix)))


@register_handler("LogMatrixDeterminant")
def translate_log_determinant(op: Builder, node: TfNode, matrix: ir.Value) -> list[Any]:
    factors = _eliminate_columns(op, matrix, _require_matrix_size(matrix))[1]
    vector = op.Squeeze(op.Concat(*factors, axis=_COLUMNS), [_ROWS])
    # The factors after a zero are NaN, but the determinant is 0.
    zero_count = op.ReduceSum(op.cast(op.Equal(vector, 0), matrix.dtype), [-1], keepdims=0)
    is_singular = op.Greater(zero_count, 0)
    sign = op.ReduceProd(op.Sign(vector), [-1], keepdims=0)
    logarithm = op.ReduceSum(op.Log(op.Abs(vector)), [-1], keepdims=0)
    return [op.Where(is_singular, 0, sign), op.Where(is_singular, -np.inf, logarithm)]


@register_handler("MatrixTriangularSolve")
def translate_triangular_solve(
    op: Builder, node: TfNode, matrix: ir.Value, rhs: ir.Value
) -> ir.Value:
    """Substitute forward or backward, without reading the other triangle of `matrix`."""
    size, matrix = _require_matrix_size(matrix), _read_matrix(op, node, matrix)
    is_lower, solution = node.attr("lower") != node.attr("adjoint"), {}
    for index in range(size) if is_lower else reversed(range(size)):
        column = _slice_axis(op, matrix, _COLUMNS, index, index + 1)
        if is_lower:
            row, rhs = _split_first(op, rhs, _ROWS)
            coefficients = _slice_axis(op, column, _ROWS, index + 1)
        else:
            row, rhs = _slice_axis(op, rhs, _ROWS, index), _slice_axis(op, rhs, _ROWS, 0, index)
            coefficients = _slice_axis(op, column, _ROWS, 0, index)
        solution[index] = op.Div(row, _slice_axis(op, column, _ROWS, index, index + 1))
        rhs = op.Sub(rhs, op.Mul(coefficients, solution[index]))
    return op.Concat(*(solution[index] for index in range(size)), axis=_ROWS)


@register_handler("Cholesky")
def translate_cholesky(op: Builder, node: TfNode, matrix: ir.Value) -> ir.Value:
    """As in TensorFlow, the lower triangle is NaN if `matrix` is not positive definite."""
    size, columns = _require_matrix_size(matrix), []
    is_invalid = op.constant(False)
    for index in range(size):
        column = _slice_axis(op, matrix, _COLUMNS, index, index + 1)
        pivot = _slice_axis(op, column, _ROWS, index, index + 1)
        is_invalid = op.Or(is_invalid, op.LessOrEqual(pivot, 0))
        columns.append(op.Div(column, op.Sqrt(pivot)))
        matrix = op.Sub(matrix, op.Mul(columns[-1], _transpose_matrix(op, columns[-1])))
    factor = op.Where(is_invalid, np.nan, op.Concat(*columns, axis=_COLUMNS))
    return op.Where(np.tri(size, dtype=bool), factor, 0)
