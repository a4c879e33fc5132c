"""Handlers for image resizing.

Nearest and bilinear resizing map to Resize or Gather. The other methods are separable, so each
is two matrix products. The graph computes the matrices in float32, as TensorFlow computes its
weights; for static sizes, the passes fold the matrices into constants.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs import RESAMPLED_KEY
from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_nearest_resize, move_channels_first, move_channels_last
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.symbolic_shapes import get_symbolic_shape, get_symbolic_value
from cnnx.translate.handlers.elementwise import emit_polynomial
from cnnx.translate.handlers.shapes import INT64, emit_dim, emit_vector
from cnnx.translate.registry import TfNode, Untranslatable, register_handler, require_dims

_FLOAT = ir.DataType.FLOAT
_CUBIC_STEPS = 1024  # TensorFlow's cubic weight table has this many steps per pixel.


@dataclass(frozen=True)
class _ResizeAxis:
    """A spatial axis. Sizes are float32 scalars; `output_indices` is a column of 0, 1, 2, ..."""

    index: int
    input_size: ir.Value
    output_size: ir.Value
    output_indices: ir.Value

    @classmethod
    def from_image(cls, op: Builder, x: ir.Value, size: ir.Value) -> list[_ResizeAxis]:
        sizes = op.Cast(emit_vector(op, op.Shape(x, start=1, end=3), size), to=_FLOAT)
        size_pairs = [(op.Gather(sizes, i), op.Gather(sizes, i + 2)) for i in range(2)]
        return [
            cls(index, before, after, op.Unsqueeze(op.Range(0, after, 1), [1]))
            for index, (before, after) in enumerate(size_pairs)
        ]

    def emit_scale(self, op: Builder, node: TfNode) -> ir.Value:
        """Return the number of input pixels per output pixel."""
        ratio = op.Div(self.input_size, self.output_size)
        if not node.attr("align_corners"):
            return ratio
        aligned = op.Div(op.Sub(self.input_size, 1), op.Sub(self.output_size, 1))
        return op.Where(op.Greater(op.Min(self.input_size, self.output_size), 1), aligned, ratio)


def _get_integer_scales(node: TfNode, x: ir.Value, size: ir.Value) -> list[float] | None:
    """Return Resize's scales if they are integers, for which onnxruntime has faster kernels."""
    before, after = get_symbolic_shape(x), get_symbolic_value(size)
    if before is None or after is None or node.attr("align_corners"):
        return None
    factors = [new.divide(old) for old, new in zip(before[1:3], after, strict=True)]
    scales = [float(factor.factor) for factor in factors if factor and not factor.symbols]
    return [1, 1, *scales] if len(scales) == 2 else None


@register_handler("ResizeNearestNeighbor")
def translate_resize_nearest(op: Builder, node: TfNode, x: ir.Value, size: ir.Value) -> ir.Value:
    if x.dtype == _FLOAT and (scales := _get_integer_scales(node, x, size)):
        return move_channels_last(op, build_nearest_resize(op, move_channels_first(op, x), scales))
    # Use Gather, since Resize rounds coordinates differently and selects other pixels at ties.
    for axis in _ResizeAxis.from_image(op, x, size):
        positions = axis.output_indices
        if node.attr("half_pixel_centers"):
            positions = op.Add(positions, 0.5)
        source = op.Mul(positions, axis.emit_scale(op, node))
        source = op.Floor(op.Add(source, 0.5) if node.attr("align_corners") else source)
        source = op.Cast(op.Min(source, op.Sub(axis.input_size, 1)), to=INT64)
        x = op.Gather(x, op.Squeeze(source, [1]), axis=axis.index + 1)
    return x


@register_handler("ResizeBilinear")
def translate_resize_bilinear(op: Builder, node: TfNode, x: ir.Value, size: ir.Value) -> ir.Value:
    scales = _get_integer_scales(node, x, size)
    x = move_channels_first(op, op.cast(x, _FLOAT))
    sizes = None if scales else emit_vector(op, op.Shape(x, end=2), size)
    mode = "half_pixel" if node.attr("half_pixel_centers") else "asymmetric"
    mode = "align_corners" if node.attr("align_corners") else mode
    y = op.Resize(x, None, scales, sizes, mode="linear", coordinate_transformation_mode=mode)
    refine_shape(y, (*require_dims(x)[:2], None, None))
    return move_channels_last(op, y)


def _resize_separable(op: Builder, x: ir.Value, size: ir.Value, emit_weights: Callable) -> ir.Value:
    """Multiply `x` by the matrix that `emit_weights` returns for each `_ResizeAxis`."""
    require_dims(x)
    rows, columns = map(emit_weights, _ResizeAxis.from_image(op, x, size))
    x = move_channels_first(op, op.cast(x, _FLOAT))
    y = op.MatMul(op.MatMul(rows, x), op.Transpose(columns))
    y.meta[RESAMPLED_KEY] = True
    return move_channels_last(op, y)


def _normalize_rows(op: Builder, weights: ir.Value) -> ir.Value:
    total = op.ReduceSum(weights, [1])
    return op.Div(weights, op.Where(op.Equal(total, 0), 1, total))


@register_handler("ResizeArea")
def translate_resize_area(op: Builder, node: TfNode, x: ir.Value, size: ir.Value) -> ir.Value:
    def emit_weights(axis: _ResizeAxis) -> ir.Value:
        step, left = axis.emit_scale(op, node), op.Range(0, axis.input_size, 1)
        # The last pixel extends past the edge of the image.
        right = op.Where(op.Less(op.Add(left, 1), axis.input_size), op.Add(left, 1), np.inf)
        start, end = op.Mul(axis.output_indices, step), op.Mul(op.Add(axis.output_indices, 1), step)
        return op.Div(op.Relu(op.Sub(op.Min(end, right), op.Max(start, left))), step)

    return _resize_separable(op, x, size, emit_weights)


@register_handler("ResizeBicubic")
def translate_resize_bicubic(op: Builder, node: TfNode, x: ir.Value, size: ir.Value) -> ir.Value:
    def emit_weights(axis: _ResizeAxis) -> ir.Value:
        half = 0.5 if node.attr("half_pixel_centers") else 0.0
        source = op.Sub(op.Mul(op.Add(axis.output_indices, half), axis.emit_scale(op, node)), half)
        floor = op.Floor(source)
        phase = op.Div(op.Round(op.Mul(op.Sub(source, floor), _CUBIC_STEPS)), _CUBIC_STEPS)
        pixels = op.Range(0, axis.input_size, 1)
        taps = pixels if half else op.Range(-2, op.Add(axis.input_size, 2), 1)
        distance = op.Abs(op.Sub(op.Sub(taps, floor), phase))
        kernel = _emit_cubic(op, distance, -0.5 if half else -0.75)
        if half:
            return _normalize_rows(op, kernel)
        # Without half-pixel centers, TensorFlow replicates the edge pixels.
        clamped = op.Unsqueeze(op.Min(op.Relu(taps), op.Sub(axis.input_size, 1)), [1])
        return op.MatMul(kernel, op.Cast(op.Equal(clamped, pixels), to=_FLOAT))

    return _resize_separable(op, x, size, emit_weights)


@register_handler("ScaleAndTranslate")
def translate_scale_and_translate(
    op: Builder, node: TfNode, x: ir.Value, size: ir.Value, scale: ir.Value, shift: ir.Value
) -> ir.Value:
    kernel = _KERNELS.get(node.attr("kernel_type").lower())
    if kernel is None:
        raise Untranslatable(f"kernel_type {node.attr('kernel_type')!r} is unsupported")

    def emit_weights(axis: _ResizeAxis) -> ir.Value:
        # The dependency on `input_size` makes every executor compute `step` in float32.
        step = op.Div(op.Div(axis.input_size, axis.input_size), op.Gather(scale, axis.index))
        source = op.Mul(op.Add(axis.output_indices, 0.5), step)
        source = op.Sub(source, op.Mul(step, op.Gather(shift, axis.index)))
        distance = op.Sub(op.Range(0.5, axis.input_size, 1), source)
        if node.attr("antialias"):
            distance = op.Mul(distance, op.Reciprocal(op.Max(step, 1)))
        outside = op.Or(op.Less(source, 0), op.Greater(source, axis.input_size))
        return op.Where(outside, 0, _normalize_rows(op, kernel(op, op.Abs(distance))))

    return _resize_separable(op, x, size, emit_weights)


def _emit_cubic(op: Builder, distance: ir.Value, a: float) -> ir.Value:
    """Evaluate Keys's cubic convolution kernel with the parameter `a`."""
    near = emit_polynomial(op, distance, [1, 0, -(a + 3), a + 2])
    far = emit_polynomial(op, distance, [-4 * a, 8 * a, -5 * a, a])
    return _emit_piecewise(op, distance, near, far)


def _emit_mitchell(op: Builder, distance: ir.Value) -> ir.Value:
    near = emit_polynomial(op, distance, [8 / 9, 0, -2, 7 / 6])
    far = emit_polynomial(op, distance, [16 / 9, -10 / 3, 2, -7 / 18])
    return _emit_piecewise(op, distance, near, far)


def _emit_piecewise(op: Builder, distance: ir.Value, near: ir.Value, far: ir.Value) -> ir.Value:
    return op.Where(op.Less(distance, 1), near, op.Where(op.Less(distance, 2), far, 0))


def _emit_lanczos(op: Builder, distance: ir.Value, radius: int) -> ir.Value:
    angle = op.Mul(distance, math.pi)
    numerator = op.Mul(op.Mul(op.Sin(angle), radius), op.Sin(op.Div(angle, radius)))
    inside = op.Where(op.Greater(distance, 1e-3), op.Div(numerator, op.Mul(angle, angle)), 1)
    return op.Where(op.Greater(distance, radius), 0, inside)


def _emit_gaussian(op: Builder, distance: ir.Value) -> ir.Value:
    return op.Where(op.Less(distance, 1.5), op.Exp(op.Mul(op.Mul(distance, distance), -2)), 0)


def _emit_box(op: Builder, distance: ir.Value) -> ir.Value:
    return op.Mul(op.Add(op.Sign(op.Sub(0.5, distance)), 1), 0.5)


_KERNELS: dict[str, Callable[[Builder, ir.Value], Any]] = {
    "box": _emit_box,
    "gaussian": _emit_gaussian,
    "keyscubic": partial(_emit_cubic, a=-0.5),
    "mitchellcubic": _emit_mitchell,
    "triangle": lambda op, distance: op.Relu(op.Sub(1, distance)),
    **{f"lanczos{radius}": partial(_emit_lanczos, radius=radius) for radius in (1, 3, 5)},
}


@register_handler("CropAndResize")
def translate_crop_and_resize(
    op: Builder, node: TfNode, x: ir.Value, boxes: ir.Value, batch_ids: ir.Value, size: ir.Value
) -> ir.Value:
    """Resize all `boxes` in one batch, by gathering the pixels around each sampling point."""
    points, limits = [], []
    for axis in _ResizeAxis.from_image(op, x, size):
        first, final = (op.Gather(boxes, [axis.index + offset], axis=1) for offset in (0, 2))
        limit, steps = op.Sub(axis.input_size, 1), op.Transpose(axis.output_indices)
        step = op.Div(op.Mul(op.Sub(final, first), limit), op.Sub(axis.output_size, 1))
        linspace = op.Add(op.Mul(first, limit), op.Mul(steps, step))
        middle = op.Mul(op.Mul(op.Add(first, final), 0.5), limit)
        point = op.Where(op.Greater(axis.output_size, 1), linspace, middle)
        points.append(op.Unsqueeze(point, [2 - axis.index]))  # The axes are (box, row, column).
        limits.append(limit)
    clamped = [op.Min(op.Relu(point), limit) for point, limit in zip(points, limits, strict=True)]
    height, width = emit_dim(op, x, 1), emit_dim(op, x, 2)
    pixels = op.Reshape(op.cast(x, _FLOAT), emit_vector(op, -1, emit_dim(op, x, 3)))
    row_offset = op.Mul(op.Reshape(op.cast(batch_ids, INT64), [-1, 1, 1]), height)

    def gather_pixel(row: ir.Value, column: ir.Value) -> ir.Value:
        index = op.Mul(op.Add(row_offset, op.Cast(row, to=INT64)), width)
        return op.Gather(pixels, op.Add(index, op.Cast(column, to=INT64)))

    def emit_lerp(point: ir.Value, sample: Callable[[ir.Value], ir.Value]) -> ir.Value:
        if node.attr("method") == "nearest":
            return sample(op.Floor(op.Add(point, 0.5)))
        low, high = sample(op.Floor(point)), sample(op.Ceil(point))
        fraction = op.Unsqueeze(op.Sub(point, op.Floor(point)), [3])
        return op.Add(low, op.Mul(op.Sub(high, low), fraction))

    y = emit_lerp(clamped[0], lambda row: emit_lerp(clamped[1], partial(gather_pixel, row)))
    is_inside = op.Unsqueeze(op.And(*map(op.Equal, clamped, points, strict=True)), [3])
    return op.Where(is_inside, y, node.attr("extrapolation_value"))
