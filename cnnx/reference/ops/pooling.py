"""Pooling ops, as reductions over the taps of a strided view."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from cnnx.reference.ops.arguments import align_to_axis, get_axis_values, to_ints, upcast_half
from cnnx.reference.ops.reduction import ReduceMax, ReduceMean, ReduceSum, get_dtype_min
from cnnx.reference.ops.registry import Array, Ints, op
from cnnx.reference.ops.sliding_window import (
    WindowAxes,
    build_window_axes,
    extract_windows,
    to_channels_first,
    to_channels_last,
)


@op()
def MaxPool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    num_outputs: int = 1,
) -> Array | tuple[Array, Array]:
    sizes = x.shape[2:]
    axes = build_window_axes(sizes, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = _reduce_windows(np.maximum, x, axes, get_dtype_min(x.dtype))
    return y if num_outputs == 1 else (y, _find_maxima(x, y, axes, storage_order))


@op()
def AveragePool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    sizes = x.shape[2:]
    axes = build_window_axes(sizes, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = _reduce_windows(np.add, upcast_half(x), axes, 0)
    tap_counts = np.ones((), total.dtype)
    for index, axis in enumerate(axes):
        # As in PyTorch and onnxruntime, taps that ceil_mode adds beyond the padding do not count.
        low = -axis.pad_begin if count_include_pad else 0
        high = axis.size + axis.pad_end if count_include_pad else axis.size
        is_counted = (low <= axis.get_tap_indices()) & (axis.get_tap_indices() < high)
        if count_include_pad and axis.dilation > 1 and not is_counted.all():
            # ONNX's node tests and onnxruntime disagree on this case.
            raise NotImplementedError("the divisor of a dilated window beyond `pads` is ambiguous")
        axis_counts = is_counted.sum(1, dtype=total.dtype)
        tap_counts = tap_counts * align_to_axis(axis_counts, 2 + index, x.ndim)
    total /= tap_counts
    return total.astype(x.dtype, copy=False)


@op()
def LpPool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    sizes = x.shape[2:]
    axes = build_window_axes(sizes, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return (_reduce_windows(np.add, np.abs(x) ** p, axes, 0) ** (1 / p)).astype(x.dtype, copy=False)


@op()
def GlobalAveragePool(x: Array) -> Array:
    return ReduceMean(x, range(2, x.ndim))


@op()
def GlobalMaxPool(x: Array) -> Array:
    return ReduceMax(x, range(2, x.ndim))


@op()
def GlobalLpPool(x: Array, *, p: int = 2) -> Array:
    return (ReduceSum(np.abs(x) ** p, range(2, x.ndim)) ** (1 / p)).astype(x.dtype, copy=False)


@op()
def MaxUnpool(
    x: Array,
    indices: Array,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    rank = x.ndim - 2
    pads, strides = get_axis_values(pads, 2 * rank, 0), get_axis_values(strides, rank, 1)
    sizes = [
        (size - 1) * strides[index] + kernel_shape[index] - pads[index] - pads[rank + index]
        for index, size in enumerate(x.shape[2:])
    ]
    y = np.zeros((*x.shape[:2], *sizes) if output_shape is None else to_ints(output_shape), x.dtype)
    y.reshape(-1)[indices] = x
    return y


def _reduce_windows(combine: np.ufunc, x: Array, axes: WindowAxes, fill: float) -> Array:
    patches = extract_windows(to_channels_last(x), axes, fill)
    taps: Iterator[Any] = itertools.product(*[range(axis.kernel_size) for axis in axes])
    first, *others = [patches[..., *tap, :] for tap in taps]
    y = combine(first, others.pop(0), order="C") if others else first.copy()
    for values in others:
        combine(y, values, out=y)
    return to_channels_first(y)


def _find_maxima(x: Array, maxima: Array, axes: WindowAxes, storage_order: int) -> Array:
    """Return the flat index in `x` of the first maximum in each window."""
    plane_size = math.prod(x.shape[2:])
    offsets = np.arange(plane_size).reshape(x.shape[2:], order="F" if storage_order else "C")
    window_offsets = extract_windows(offsets[None, ..., None], axes, -1)
    patches, maxima = extract_windows(to_channels_last(x), axes, 0), to_channels_last(maxima)
    indices = np.full(maxima.shape, -1, np.int64)
    for tap in np.ndindex(*(axis.kernel_size for axis in axes)):
        values = patches[..., *tap, :]
        is_first = (indices < 0) & ((values == maxima) | np.isnan(values))
        indices = np.where(is_first, window_offsets[..., *tap, :], indices)
    planes = np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(axes))
    return to_channels_first(indices) + planes * plane_size
