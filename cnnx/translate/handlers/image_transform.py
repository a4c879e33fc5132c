"""Handlers for affine and projective image transforms."""

from functools import partial, reduce

import onnx_ir as ir

from cnnx.graphs import RESAMPLED_KEY
from cnnx.graphs.builder import Builder
from cnnx.translate.handlers.elementwise import translate_floor_mod
from cnnx.translate.handlers.shapes import INT64, ValuePair, emit_dim, to_int64_vector
from cnnx.translate.registry import TfNode, register_handler

_FLOAT = ir.DataType.FLOAT


@register_handler("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def translate_projective_transform(
    op: Builder, node: TfNode, images: ir.Value, matrices: ir.Value, size: ir.Value, *fill: ir.Value
) -> ir.Value:
    """Sample `images` at the coordinates to which `matrices` map each output pixel."""
    size = op.cast(to_int64_vector(op, size), _FLOAT)
    rows, columns = (op.Range(0, op.Gather(size, axis), 1) for axis in (0, 1))
    rows = op.Unsqueeze(rows, [1])
    terms = op.Split(op.Unsqueeze(matrices, [2]), axis=1, num_outputs=8, outputs=8)
    x, y, depth = (
        op.Add(op.Add(op.Mul(a, columns), op.Mul(b, rows)), c)
        for a, b, c in (terms[:3], terms[3:6], (*terms[6:], 1))
    )
    is_finite = op.Not(op.Equal(depth, 0))
    lengths = [op.cast(emit_dim(op, images, axis), _FLOAT) for axis in (1, 2)]
    row_taps, column_taps = (
        _emit_taps(op, node, op.Where(is_finite, op.Div(position, depth), 0), length)
        for position, length in zip((y, x), lengths, strict=True)
    )
    fill_value = op.cast(op.cast(fill[0] if fill else op.constant(0), images.dtype), _FLOAT)
    gather_pixels = partial(_gather_pixels, op, op.cast(images, _FLOAT), lengths, fill_value)
    weighted = [
        op.Mul(gather_pixels(row, column), op.Unsqueeze(op.Mul(v, u), [3]))
        for row, v in row_taps
        for column, u in column_taps
    ]
    total = op.Where(op.Unsqueeze(is_finite, [3]), reduce(op.Add, weighted), fill_value)
    total.meta[RESAMPLED_KEY] = True
    return op.cast(total, node.dtype)


def _apply_fill_mode(op: Builder, node: TfNode, x: ir.Value, length: ir.Value) -> ir.Value:
    """Map the coordinates `x` into [0, length - 1], unless the fill mode is CONSTANT."""
    mode, last = node.attr("fill_mode"), op.Sub(length, 1)
    if mode == "CONSTANT":
        return x
    if mode == "REFLECT":
        x = translate_floor_mod(op, node, x, op.Mul(length, 2))
        x = op.Where(op.Less(x, length), x, op.Sub(op.Add(length, last), x))
    elif mode == "WRAP":  # TensorFlow counts periods of size `last`, but shifts by `length`.
        periods = op.Floor(op.Div(op.Abs(x), op.Max(last, 1)))
        wrapped = op.Where(op.Greater(x, last), op.Sub(x, op.Mul(periods, length)), x)
        x = op.Where(op.Less(x, 0), op.Add(x, op.Mul(op.Add(periods, 1), length)), wrapped)
    return op.Min(op.Max(x, 0), last)


def _emit_taps(op: Builder, node: TfNode, x: ir.Value, length: ir.Value) -> list[ValuePair]:
    """Return the integer coordinates that interpolate `x`, each with its weight."""
    x = _apply_fill_mode(op, node, x, length)
    if node.attr("interpolation") == "NEAREST":  # Ties round away from zero.
        nearest = op.Mul(op.Sign(x), op.Floor(op.Add(op.Abs(x), 0.5)))
        return [(nearest, op.constant([[[1.0]]]))]
    low = op.Floor(x)
    high = op.Add(low, 1)
    return [(low, op.Sub(high, x)), (high, op.Sub(x, low))]


def _gather_pixels(
    op: Builder, images: ir.Value, lengths: list[ir.Value], fill: ir.Value, *position: ir.Value
) -> ir.Value:
    indices = op.Concat(*(op.Unsqueeze(coordinate, [3]) for coordinate in position), axis=3)
    clamped = op.Min(op.Max(indices, 0), op.Sub(op.Concat(*lengths, axis=0), 1))
    batch_shape = op.Concat(emit_dim(op, images, 0), [1, 1, 1], axis=0)
    pixels = op.GatherND(images, op.Expand(op.cast(clamped, INT64), batch_shape), batch_dims=1)
    return op.Where(op.Equal(op.ReduceMax(op.Abs(op.Sub(indices, clamped)), [3]), 0), pixels, fill)
