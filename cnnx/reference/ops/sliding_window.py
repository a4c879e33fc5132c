"""Sliding windows for convolution and pooling. Windows are channels-last: [N, *spatial, C]."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cnnx.reference.ops.arguments import Index, cache_geometry, get_axis_values, make_subscript
from cnnx.reference.ops.registry import Array, Ints


class WindowAxis(NamedTuple):
    """The geometry of a sliding window along one spatial axis."""

    size: int
    kernel_size: int
    stride: int
    dilation: int
    pad_begin: int
    pad_end: int
    window_count: int

    def compute_extent(self, count: int) -> int:
        """Return the number of padded elements that `count` consecutive windows cover."""
        return (count - 1) * self.stride + (self.kernel_size - 1) * self.dilation + 1

    def get_tap_indices(self) -> Array:
        """Return input indices [window_count, kernel_size]; padding indices are out of range."""
        starts = np.arange(self.window_count)[:, None] * self.stride - self.pad_begin
        return starts + np.arange(self.kernel_size) * self.dilation


type WindowAxes = tuple[WindowAxis, ...]
type Subscript = tuple[Index, ...]


class _Region(NamedTuple):
    """A box of spatial positions, which may extend beyond the input."""

    sizes: tuple[int, ...]
    source: Subscript  # The part of the input that is inside the region.
    target: Subscript  # The same part of the region.
    borders: list[Subscript]  # The rest of the region.


def to_channels_last(x: Array) -> Array:
    return x.transpose(0, *range(2, x.ndim), 1)


def to_channels_first(x: Array) -> Array:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Split `total` evenly. An odd element goes last for SAME_UPPER, and first otherwise."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


@cache_geometry
def build_window_axes(
    sizes: Sequence[int],
    kernel_shape: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> WindowAxes:
    rank = len(sizes)
    kernels, pads = get_axis_values(kernel_shape, rank, 1), get_axis_values(pads, 2 * rank, 0)
    strides, dilations = get_axis_values(strides, rank, 1), get_axis_values(dilations, rank, 1)
    if min(*kernels, *strides, *dilations) < 1:
        raise ValueError("kernel sizes, strides and dilations must be positive")
    axes = []
    for index, size in enumerate(sizes):
        kernel, stride, dilation = kernels[index], strides[index], dilations[index]
        span = (kernel - 1) * dilation + 1
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            total = (math.ceil(size / stride) - 1) * stride + span - size
            before, after = split_padding(max(total, 0), auto_pad)
        elif auto_pad == "VALID":
            before = after = 0
        elif auto_pad in ("NOTSET", ""):
            before, after = pads[index], pads[rank + index]
        else:
            raise ValueError(f"unknown auto_pad {auto_pad!r}")
        max_start = size + before + after - span
        count = max_start // stride + 1
        # ceil_mode adds a window only if that window starts before the trailing padding.
        if ceil_mode and max_start % stride and count * stride < size + before:
            count += 1
        if count < 0:
            raise ValueError(f"window size {span} exceeds padded size {size + before + after}")
        axes.append(WindowAxis(size, kernel, stride, dilation, before, after, count))
    return tuple(axes)


@lru_cache(maxsize=64)
def list_blocks(shape: tuple[int, ...], limit: int) -> list[tuple[slice, ...]]:
    """Return leading-axis slices that split `shape` into blocks of about `limit` elements."""
    if 0 in shape:
        return []
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    step = math.ceil(shape[axis] / math.ceil(math.prod(shape[axis:]) / limit))
    return [
        (*(slice(index, index + 1) for index in outer), slice(start, start + step))
        for outer in itertools.product(*map(range, shape[:axis]))
        for start in range(0, shape[axis], step)
    ]


def extract_windows(
    x: Array, axes: WindowAxes, fill: float, block: tuple[slice, ...] = ()
) -> Array:
    """Return a view [N, *positions, *kernel, C] of `x`, for all positions or those in `block`."""
    return view_windows(extract_covered_region(x, axes, fill, block), axes, block)


def extract_covered_region(
    x: Array, axes: WindowAxes, fill: float, block: tuple[slice, ...] = ()
) -> Array:
    """Return the padded part of `x` that the windows in `block` read."""
    return _copy_region(x, _plan_windows(axes, block)[0], fill)


def view_windows(padded: Array, axes: WindowAxes, block: tuple[slice, ...] = ()) -> Array:
    _, sizes, steps = _plan_windows(axes, block)
    first, *spatial, last = padded.strides
    strides = (first, *map(operator.mul, spatial * 2, steps, strict=True), last)
    return view_strided(padded, (len(padded), *sizes, padded.shape[-1]), strides)


def view_strided(x: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    if x.flags.c_contiguous and x.size:  # This constructor is much faster than `as_strided`.
        return np.ndarray(shape, x.dtype, x, 0, strides)
    return as_strided(x, shape, strides, writeable=False)


def extract_region(x: Array, starts: Sequence[int], sizes: Sequence[int], fill: float) -> Array:
    """Return a spatial region of `x` with contiguous channels, and `fill` where out of bounds."""
    return _copy_region(x, _plan_region(x.shape[1:-1], starts, sizes), fill)


@lru_cache(maxsize=1024)
def _plan_windows(axes: WindowAxes, block: tuple[slice, ...]) -> tuple[_Region, Ints, Ints]:
    """Return the covered region, and the sizes and steps of the axes [*positions, *kernel]."""
    spans = [range(axis.window_count) for axis in axes]
    spans[: len(block)] = [span[part] for span, part in zip(spans, block, strict=False)]
    counts = [len(span) for span in spans]
    starts = [span.start * a.stride - a.pad_begin for a, span in zip(axes, spans, strict=True)]
    extents = [max(axis.compute_extent(count), 0) for axis, count in zip(axes, counts, strict=True)]
    return (
        _plan_region([axis.size for axis in axes], starts, extents),
        counts + [axis.kernel_size for axis in axes],
        [axis.stride for axis in axes] + [axis.dilation for axis in axes],
    )


def _plan_region(limits: Sequence[int], starts: Sequence[int], sizes: Sequence[int]) -> _Region:
    source, target, borders = [slice(None)], [slice(None)], []
    for axis, (start, size, limit) in enumerate(zip(starts, sizes, limits, strict=True), 1):
        low = max(start, 0)
        high = max(min(start + size, limit), low)
        inner = slice(low - start, high - start) if high > low else slice(0, 0)
        source.append(slice(low, high))
        target.append(inner)
        outer = ((0, inner.start), (inner.stop, size))
        borders += [make_subscript(axis, slice(*ends)) for ends in outer if ends[0] < ends[1]]
    return _Region(tuple(sizes), tuple(source), tuple(target), borders)


def _copy_region(x: Array, region: _Region, fill: float) -> Array:
    overlap, channel_count = x[region.source], x.shape[-1]
    if not region.borders and x.strides[-2:] == (channel_count * x.itemsize, x.itemsize):
        return overlap
    y = np.empty((len(x), *region.sizes, channel_count), x.dtype)
    y[region.target] = overlap
    for border in region.borders:
        y[border] = fill
    return y
