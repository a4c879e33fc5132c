"""Handlers for matrix diagonals and bands."""

from typing import Any

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_integers, get_scalar
from cnnx.translate.handlers.elementwise import emit_where
from cnnx.translate.handlers.shapes import INT64, ValuePair, emit_dim, emit_vector, to_int64_vector
from cnnx.translate.registry import TfNode, Untranslatable, register_handler, require_dims


def _locate_diagonal(op: Builder, options: tuple[ir.Value, ...]) -> ValuePair:
    """Return the row and column where the diagonal starts; `options[0]` is its offset, if any."""
    offsets = to_int64_vector(op, options[0] if options else op.constant(0))
    if len(set(get_integers(offsets) or ())) != 1 and require_dims(offsets) != (1,):
        raise Untranslatable("a range of diagonals is unsupported; `k` must be one offset")
    offset = op.Gather(offsets, 0)
    return op.Max(op.Neg(offset), 0), op.Max(offset, 0)


def _emit_grid(op: Builder, height: ir.Value, width: ir.Value) -> ValuePair:
    rows, columns = (op.Range(0, op.Squeeze(size), 1) for size in (height, width))
    return op.Unsqueeze(rows, [1]), columns


def _emit_sizes(op: Builder, x: ir.Value) -> ValuePair:
    return emit_dim(op, x, -2), emit_dim(op, x, -1)


def _set_diagonal(
    op: Builder, grid: ValuePair, start: ValuePair, diagonal: ir.Value, background: Any
) -> ir.Value:
    rows, columns = grid
    is_diagonal = op.Equal(op.Sub(columns, rows), op.Sub(start[1], start[0]))
    if not isinstance(length := require_dims(diagonal)[-1], int) or not length:
        zero = op.constant(0, diagonal.dtype)
        zeros = op.Expand(zero, emit_vector(op, op.Shape(diagonal, end=-1), 1))
        diagonal = op.Concat(diagonal, zeros, axis=-1)  # Gather needs index 0 to exist.
    expanded = op.Gather(diagonal, op.Where(is_diagonal, op.Min(rows, columns), 0), axis=-1)
    return emit_where(op, is_diagonal, expanded, background)


@register_handler("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def translate_diag(op: Builder, node: TfNode, diagonal: ir.Value, *options: ir.Value) -> ir.Value:
    start, length = _locate_diagonal(op, options), emit_dim(op, diagonal, -1)
    explicit = [None if get_scalar(size) == -1 else op.cast(size, INT64) for size in options[1:3]]
    min_sizes = [op.Add(length, offset) for offset in start]
    if any(explicit):
        sizes = [size or default for size, default in zip(explicit, min_sizes, strict=True)]
    else:
        sizes = [op.Max(*min_sizes)] * 2
    background = options[3] if options else op.constant(0, diagonal.dtype)
    return _set_diagonal(op, _emit_grid(op, *sizes), start, diagonal, background)


@register_handler("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def translate_set_diag(
    op: Builder, node: TfNode, x: ir.Value, diagonal: ir.Value, *k: ir.Value
) -> Any:
    grid = _emit_grid(op, *_emit_sizes(op, x))
    return _set_diagonal(op, grid, _locate_diagonal(op, k), diagonal, x)


@register_handler("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def translate_diag_part(op: Builder, node: TfNode, x: ir.Value, *options: ir.Value) -> ir.Value:
    (row, column), (height, width) = _locate_diagonal(op, options), _emit_sizes(op, x)
    steps = op.Range(0, op.Squeeze(op.Min(op.Sub(height, row), op.Sub(width, column))), 1)
    flat = op.Reshape(x, emit_vector(op, op.Shape(x, end=-2), op.Mul(height, width)), allowzero=1)
    indices = op.Add(op.Mul(op.Add(steps, row), width), op.Add(steps, column))
    return op.Gather(flat, indices, axis=-1)


@register_handler("MatrixBandPart")
def translate_band_part(op: Builder, node: TfNode, x: ir.Value, *limits: ir.Value) -> ir.Value:
    rows, columns = _emit_grid(op, *_emit_sizes(op, x))
    distances = op.Sub(rows, columns), op.Sub(columns, rows)
    in_band = [
        op.Or(op.Less(limit, 0), op.LessOrEqual(distance, op.cast(limit, INT64)))
        for distance, limit in zip(distances, limits, strict=True)
    ]
    return emit_where(op, op.And(*in_band), x, op.constant(0, x.dtype))
