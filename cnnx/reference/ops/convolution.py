"""Convolutions, as matrix products over strided views.

Most results are channels-first views of channels-last storage. Elementwise ops preserve the layout,
so the next convolution copies long contiguous ranges, and a 1x1 convolution copies nothing.
"""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from cnnx.reference.ops.arguments import cache_geometry, get_axis_values, to_ints, upcast_half
from cnnx.reference.ops.convolution_kernels import convolve
from cnnx.reference.ops.registry import Array, Ints, op
from cnnx.reference.ops.sequence_convolution import convolve_sequence, is_small_sequence
from cnnx.reference.ops.sliding_window import (
    Subscript,
    WindowAxes,
    WindowAxis,
    build_window_axes,
    extract_region,
    split_padding,
    to_channels_first,
    to_channels_last,
)

type TapFunction = Callable[[tuple[int, ...]], Array]  # the values for one kernel index


@op()
def Conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """Convolve `x` of shape [N, C, *spatial] with `w` of shape [M, C / group, *kernel]."""
    _check_kernel(x, w, kernel_shape, group, channels=w.shape[1] * group)
    axes = build_window_axes(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    data, w = upcast_half(x), upcast_half(w)
    if is_small_sequence(data, axes, group):
        return convolve_sequence(data, w, b, axes[-1]).astype(x.dtype, copy=False)
    y = convolve(to_channels_last(data), w, b, axes, group)
    return to_channels_first(y).astype(x.dtype, copy=False)


@op()
def ConvTranspose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """Compute by overlap-add, for `x` [N, C, *spatial] and `w` [C, M / group, *kernel]."""
    _check_kernel(x, w, kernel_shape, group, channels=len(w))
    rank = x.ndim - 2
    strides, dilations = get_axis_values(strides, rank, 1), get_axis_values(dilations, rank, 1)
    pads = get_axis_values(None if auto_pad == "VALID" else pads, 2 * rank, 0)
    axes = []
    for index, extra in enumerate(get_axis_values(output_padding, rank, 0)):
        count, kernel, stride = x.shape[2 + index], w.shape[2 + index], strides[index]
        full_size = (count - 1) * stride + (kernel - 1) * dilations[index] + 1 + extra
        before, after = pads[index], pads[rank + index]
        if output_shape is not None or auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            size = count * stride if output_shape is None else to_ints(output_shape)[index - rank]
            excess = full_size - size
            before, after = split_padding(excess, auto_pad) if excess > 0 else (0, excess)
        size = full_size - before - after
        axes.append(WindowAxis(size, kernel, stride, dilations[index], before, after, count))

    data, w = to_channels_last(upcast_half(x)), upcast_half(w)
    rows = data.reshape(-1, group, len(w) // group).transpose(1, 0, 2)
    filters = w.reshape(group, -1, *w.shape[1:]).transpose(*range(3, w.ndim + 1), 0, 1, 2)
    shape = (*data.shape[:-1], group * w.shape[1])

    def multiply_tap(tap: tuple[int, ...]) -> Array:
        return (rows @ np.ascontiguousarray(filters[tap])).transpose(1, 0, 2).reshape(shape)

    y = _overlap_add(multiply_tap, axes, len(x), shape[-1], data.dtype)
    if b is not None:
        y += b
    return to_channels_first(y).astype(x.dtype, copy=False)


@op()
def Col2Im(
    x: Array,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    axes = build_window_axes(to_ints(image_shape), to_ints(block_shape), strides, dilations, pads)
    channels = x.shape[1] // math.prod(to_ints(block_shape))
    window_counts = [axis.window_count for axis in axes]
    columns = x.reshape(len(x), channels, *to_ints(block_shape), *window_counts)
    by_tap = np.moveaxis(columns, (0, 1), (len(axes), -1))
    return to_channels_first(_overlap_add(lambda tap: by_tap[tap], axes, len(x), channels, x.dtype))


def _overlap_add(
    get_tap: TapFunction,
    axes: Sequence[WindowAxis],
    batch_size: int,
    channels: int,
    dtype: np.dtype,
) -> Array:
    """Compute the adjoint of `extract_windows`: add `get_tap(tap)` at each tap's indices."""
    # Along each axis, index i is at [i % stride, i // stride], so a tap adds to contiguous rows.
    rank, strides = len(axes), [axis.stride for axis in axes]
    lengths = [-(-axis.compute_extent(axis.window_count) // axis.stride) for axis in axes]
    phases = np.zeros((*strides, batch_size, *lengths, channels), dtype)
    for tap, subscript in _list_tap_subscripts(axes):
        phases[subscript] += get_tap(tap)
    order = [axis for index in range(rank) for axis in (rank + 1 + index, index)]
    extents = map(operator.mul, lengths, strides, strict=True)
    padded = phases.transpose(rank, *order, -1).reshape(batch_size, *extents, channels)
    starts, sizes = [axis.pad_begin for axis in axes], [axis.size for axis in axes]
    return extract_region(padded, starts, sizes, 0)


@cache_geometry
def _list_tap_subscripts(axes: WindowAxes) -> list[tuple[tuple[int, ...], Subscript]]:
    """Return each tap, and its range in an array [*phases, N, *positions, C]."""
    subscripts = []
    for tap in np.ndindex(*(axis.kernel_size for axis in axes)):
        phases, ranges = [], []
        for index, axis in zip(tap, axes, strict=True):
            start, phase = divmod(index * axis.dilation, axis.stride)
            phases.append(phase)
            ranges.append(slice(start, start + axis.window_count))
        subscripts.append((tap, (*phases, slice(None), *ranges)))
    return subscripts


def _check_kernel(x: Array, w: Array, kernel_shape: Ints | None, group: int, channels: int) -> None:
    if x.ndim != w.ndim or x.ndim < 3:
        raise ValueError(f"input rank {x.ndim} and weight rank {w.ndim} must be equal and >= 3")
    if x.shape[1] != channels or len(w) % group:
        raise ValueError(f"the weights do not match {x.shape[1]} input channels with group={group}")
    if kernel_shape is not None and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {to_ints(kernel_shape)}, expected {list(w.shape[2:])}")
