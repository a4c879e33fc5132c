"""Separable resizing: along each axis, an output element is a weighted sum of input elements."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cnnx.reference.ops.arguments import (
    align_to_axis,
    cache_geometry,
    make_subscript,
    to_ints,
    upcast_half,
)
from cnnx.reference.ops.registry import Array, Ints, op

type Filter = tuple[Callable[[Array], Array], int]  # (weight by distance, support radius)
type Scales = Array | Sequence[float]

# Division by a float32 scale can move an exact tie a few ULPs from 0.5, so add a tolerance.
_TIE_THRESHOLD = np.float64(0.5 + 1e-6)

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - _TIE_THRESHOLD),
    "round_prefer_ceil": lambda x: np.floor(x + _TIE_THRESHOLD),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _AxisResize(NamedTuple):
    axis: int
    input_size: int
    output_size: int
    scale: float
    start: float
    end: float


@op(since=11)
def Resize(
    x: Array,
    roi: Array | None = None,
    scales: Scales | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    transform, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    is_crop = transform == "tf_crop_and_resize"
    arguments = [_to_list(values) for values in (roi if is_crop else None, scales, sizes, axes)]
    resizes = _plan_resizes(x.shape, *arguments, policy)
    y = x
    if mode != "nearest":
        y = x.astype(np.float32) if x.dtype.kind in "iu" else upcast_half(x)
    outside = []
    for resize in resizes:
        axis = resize.axis
        if is_crop:
            rounded = _compute_coordinates(resize, transform, np.float32)
            outside.append(make_subscript(axis, (rounded < 0) | (rounded > resize.input_size - 1)))
        if mode == "nearest":
            y = _gather_clamped(y, _find_nearest_indices(resize, transform, nearest_mode), axis)
        else:
            options = mode, cubic_coeff_a, antialias, exclude_outside
            y = _sum_taps(y, axis, *_compute_taps(resize, transform, y.dtype, *options))
    for index in outside:
        y[index] = extrapolation_value
    if x.dtype.kind in "iu" and mode != "nearest":
        y = np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype, copy=False)


@op("Resize", since=10)
@op(since=7)
def Upsample(x: Array, scales: Scales, *, mode: str = "nearest") -> Array:
    if mode == "nearest" and min(scales) < 1:
        raise NotImplementedError("rounding is undefined for nearest downsampling before opset 11")
    resize = partial(Resize, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return resize(x, None, scales, mode=mode)


def compute_linear_weights(distance: Array) -> Array:
    return np.maximum(1 - np.abs(distance), 0)


def compute_cubic_weights(distance: Array, a: float) -> Array:
    """Evaluate Keys' cubic convolution kernel with coefficient `a` at `distance`."""
    d = np.abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (d - 1) * (d - 2) ** 2
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _get_kernel(mode: str, cubic_coeff_a: float) -> Filter:
    if mode == "linear":
        return compute_linear_weights, 1
    if mode == "cubic":
        return partial(compute_cubic_weights, a=cubic_coeff_a), 2
    raise ValueError(f"unknown mode {mode!r}")


def _to_list(values: Scales | None) -> list[float] | None:
    return None if values is None else np.asarray(values).ravel().tolist()


@cache_geometry
def _plan_resizes(
    shape: tuple[int, ...],
    roi: Sequence[float] | None,
    scales: Scales | None,
    sizes: Ints | None,
    axes: Ints | None,
    policy: str,
) -> list[_AxisResize]:
    """Return the axes that change, with those that shrink first."""
    axes = range(len(shape)) if axes is None else normalize_axis_tuple(axes, len(shape))
    old = [shape[axis] for axis in axes]
    if sizes is not None and len(sizes):
        new = to_ints(sizes)
        ratios = [after / before if before else 1.0 for after, before in zip(new, old, strict=True)]
        if policy != "stretch":
            ratio = {"not_larger": min, "not_smaller": max}[policy](ratios)
            ratios, new = [ratio] * len(old), [math.floor(ratio * size + 0.5) for size in old]
    elif scales is not None and len(scales) == len(old):
        factors = np.asarray(scales, np.float32)
        ratios = factors.tolist()
        new = to_ints((factors * np.array(old, np.float32)).astype(np.int64))
    else:
        raise ValueError("either scales or sizes must have one value for each axis")
    starts, ends = np.reshape(roi or np.repeat([0.0, 1.0], len(old)), (2, len(old))).tolist()
    resizes = map(_AxisResize, axes, old, new, ratios, starts, ends, strict=True)
    changed = [
        resize for resize in resizes if (resize.scale, resize.start, resize.end) != (1, 0, 1)
    ]
    # Among equal scales, the inner axis goes first: its short ranges are the slowest to copy.
    return sorted(changed, key=lambda resize: (resize.scale, -resize.axis))


def _compute_coordinates(resize: _AxisResize, mode: str, dtype: type[np.floating]) -> Array:
    """Return the input coordinate of each output element along `resize.axis`."""
    x = np.arange(resize.output_size, dtype=dtype)
    old, new, scale = resize.input_size, resize.output_size, dtype(resize.scale)
    match mode:
        case "asymmetric":
            return x / scale
        case "half_pixel":
            return (x + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (x + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (x + 0.5) / scale - 0.5 if new > 1 else x
        case "tf_half_pixel_for_nn":
            return (x + 0.5) / scale
        case "align_corners":
            return x * (old - 1) / (new - 1) if new > 1 else x
        case "tf_crop_and_resize":
            start, end = dtype(resize.start), dtype(resize.end)
            if new == 1:
                return x + 0.5 * (start + end) * (old - 1)
            return start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)
    raise ValueError(f"unknown coordinate_transformation_mode {mode!r}")


@lru_cache(maxsize=64)
def _find_nearest_indices(resize: _AxisResize, transform: str, nearest_mode: str) -> Array:
    # The indices must not depend on the working dtype, so use float32, the dtype of `scales`.
    centers = _compute_coordinates(resize, transform, np.float32)
    return _ROUNDINGS[nearest_mode](centers).astype(np.intp)


@lru_cache(maxsize=64)
def _compute_taps(
    resize: _AxisResize,
    transform: str,
    dtype: np.dtype,
    mode: str,
    cubic_coeff_a: float,
    antialias: int,
    exclude_outside: int,
) -> tuple[Array, Array]:
    """Return the input indices and their weights, each [tap count, output size]."""
    centers = _compute_coordinates(resize, transform, dtype.type)
    compute_weights, radius = _get_kernel(mode, cubic_coeff_a)
    filter_scale = min(resize.scale, 1.0) if antialias else 1.0  # Antialiasing widens the kernel.
    support = math.ceil(radius / filter_scale)
    taps = np.floor(centers) + np.arange(1 - support, support + 1, dtype=centers.dtype)[:, None]
    weights = compute_weights((taps - centers) * filter_scale)
    if exclude_outside:
        weights *= (taps >= 0) & (taps < resize.input_size)
    return taps.astype(np.intp), weights / weights.sum(0)


def _sum_taps(x: Array, axis: int, taps: Array, weights: Array) -> Array:
    def multiply_tap(indices: Array, weight: Array) -> Array:
        values = _gather_clamped(x, indices, axis)
        values *= align_to_axis(weight, axis, x.ndim)
        return values

    return reduce(operator.iadd, map(multiply_tap, taps, weights, strict=True))


def _gather_clamped(x: Array, indices: Array, axis: int) -> Array:
    """Gather `indices` along `axis`, clamped to its bounds, preserving the layout of `x`."""
    order, inverse = _get_storage_order(x.strides)
    return x.transpose(order).take(indices, inverse[axis], mode="clip").transpose(inverse)


@lru_cache(maxsize=256)
def _get_storage_order(strides: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Return the permutation of the axes into descending stride order, and its inverse."""
    order = np.argsort([-abs(stride) for stride in strides], kind="stable")
    return order.tolist(), order.argsort().tolist()
