"""Compute Conv block by block, with the kernel that copies the least for its shapes."""

import math
from collections.abc import Callable

import numpy as np

from cnnx.reference.ops.registry import Array
from cnnx.reference.ops.sliding_window import (
    WindowAxes,
    extract_covered_region,
    extract_windows,
    list_blocks,
    to_channels_last,
    view_strided,
    view_windows,
)

# A block's im2col matrix should fit in the CPU cache, yet amortize BLAS's weight packing.
BLOCK_BYTES = 2**20
MIN_BLOCK_POSITIONS = 512
# NumPy copies and adds short contiguous ranges slowly, so a kernel avoids those below this length.
MIN_RANGE_LENGTH = 12

type Block = tuple[slice, ...]  # A range of output positions along each leading spatial axis.
type BlockKernel = Callable[[Array, Block, Array], None]  # (input, block, output of the block)


def convolve(x: Array, w: Array, b: Array | None, axes: WindowAxes, group: int) -> Array:
    """Return [N, *positions, M] for `x` [N, *spatial, C] and `w` [M, C / group, *kernel]."""
    positions = (len(x), *[axis.window_count for axis in axes])
    filter_count, channel_count, tap_count = len(w), x.shape[-1], math.prod(w.shape[2:])
    buffer_width = max(channel_count * tap_count, filter_count)  # In elements for each position.
    is_planar = False  # Whether the output is stored channels-first.
    if group > 1 and w.shape[1] == 1:
        if filter_count > group:
            x = x.repeat(filter_count // group, axis=-1)
        kernel, buffer_width = _create_depthwise_kernel(w, axes), filter_count
    elif group == 1 and _has_few_filters(w.shape, axes):
        kernel, is_planar = _create_shift_add_kernel(w, axes), True
        buffer_width = channel_count + filter_count * tap_count
    else:
        kernel = _create_im2col_kernel(w, axes, group, math.prod(positions))
    if is_planar:
        y = to_channels_last(np.empty((len(x), filter_count, *positions[1:]), x.dtype))
    else:
        y = np.empty((*positions, filter_count), x.dtype)
    block_size = max(BLOCK_BYTES // (buffer_width * y.itemsize), MIN_BLOCK_POSITIONS)
    for block in list_blocks(positions, block_size):
        out = y[block]
        kernel(x[block[0]], block[1:], out)
        if b is not None:
            out += b
    return y


def arrange_filters(w: Array) -> Array:
    """Return `w` with its memory in the order [*kernel, C, M], so that `Conv` need not copy it."""
    stored = np.ascontiguousarray(w.transpose(*range(2, w.ndim), 1, 0))
    return stored.transpose(-1, -2, *range(w.ndim - 2))


def _create_im2col_kernel(
    w: Array, axes: WindowAxes, group: int, position_count: int
) -> BlockKernel:
    """Return a kernel that unfolds windows into rows and multiplies by each group's filters."""
    rank, channel_count = len(axes), w.shape[1]
    # Windows and filters must have the same tap order, so transpose the smaller operand.
    reorder_filters = position_count * group > len(w) or not w.flags.c_contiguous
    ordered = to_channels_last(w) if reorder_filters else w
    filters = ordered.reshape(group, len(w) // group, -1).mT
    outer, taps = range(rank + 1), range(rank + 1, 2 * rank + 1)
    inner = (*taps, 2 * rank + 2) if reorder_filters else (2 * rank + 2, *taps)
    # With few channels, copying along the positions gives longer ranges than along a window.
    is_column_major = channel_count * w.shape[-1] < min(MIN_RANGE_LENGTH, axes[-1].window_count)

    def compute_block(x: Array, block: Block, out: Array) -> None:
        windows = extract_windows(x, axes, 0, block)
        grouped = windows.reshape(*windows.shape[:-1], group, channel_count)
        if is_column_major:
            columns = grouped.transpose(2 * rank + 1, *inner, *outer)
            rows = np.ascontiguousarray(columns).reshape(group, filters.shape[1], -1).mT
        else:
            rows = grouped.transpose(2 * rank + 1, *outer, *inner)
            rows = rows.reshape(group, -1, filters.shape[1])
        np.matmul(rows, filters, out=out.reshape(-1, group, filters.shape[2]).transpose(1, 0, 2))

    return compute_block


def _has_few_filters(filter_shape: tuple[int, ...], axes: WindowAxes) -> bool:
    """Return whether adding each tap's products is cheaper than unfolding the windows."""
    filter_count, channel_count, *kernel_sizes = filter_shape
    return (
        3 * filter_count <= channel_count
        and filter_count < MIN_RANGE_LENGTH <= axes[-1].window_count
        and math.prod(kernel_sizes) > 1
        # Every position that the windows cover is multiplied, whether or not a tap reads it.
        and all(axis.stride == 1 and axis.compute_extent(1) <= 7 for axis in axes)
    )


def _create_shift_add_kernel(w: Array, axes: WindowAxes) -> BlockKernel:
    """Return a kernel that multiplies each position by every tap, and adds the shifted products."""
    rank, kernel_sizes = len(axes), w.shape[2:]
    filters = w.transpose(*range(2, w.ndim), 0, 1).reshape(-1, w.shape[1])

    def compute_block(x: Array, block: Block, out: Array) -> None:
        padded = extract_covered_region(x, axes, 0, block)
        products = filters @ padded.reshape(-1, w.shape[1]).T
        products = products.reshape(*kernel_sizes, len(w), *padded.shape[:-1])
        # Tap t of output position p is products[t, :, :, p + t * dilation].
        strides = [*products.strides]
        for index, axis in enumerate(axes):
            strides[index] += axis.dilation * strides[index - rank]
        shifted = view_strided(products, (*kernel_sizes, len(w), *out.shape[:-1]), strides)
        shifted.sum(tuple(range(rank)), out=out.transpose(-1, *range(rank + 1)))

    return compute_block


def _create_depthwise_kernel(w: Array, axes: WindowAxes) -> BlockKernel:
    """Return an einsum kernel for one filter per channel, where BLAS would be inefficient."""
    rank = len(axes)
    output_axes, tap_axes = [*range(rank + 1), 2 * rank + 1], [*range(rank + 1, 2 * rank + 2)]
    filters = np.ascontiguousarray(w[:, 0].transpose(*range(1, rank + 1), 0))
    # At stride 1 a row is contiguous, so its positions and channels can merge into one axis.
    # Tiling the filters for that is profitable only with several rows and no block that splits one.
    *outer, row = axes
    row_count = math.prod([axis.window_count for axis in outer])
    if row_count > 2 and row.window_count <= MIN_BLOCK_POSITIONS and row.stride == 1:
        filters = filters[..., None, :].repeat(row.window_count, -2).reshape(*w.shape[2:], -1)

    def compute_block(x: Array, block: Block, out: Array) -> None:
        padded = extract_covered_region(x, axes, 0, block)
        out = out.reshape(*out.shape[:rank], -1, filters.shape[-1])
        strides = (*view_windows(padded, axes, block).strides[:-1], x.itemsize)
        windows = view_strided(padded, (*out.shape[:-1], *filters.shape), strides)
        np.einsum(windows, [*range(2 * rank + 2)], filters, tap_axes, output_axes, out=out)

    return compute_block
