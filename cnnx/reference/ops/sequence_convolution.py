"""Compute a small 1-D Conv channels-first, where each tap copies one long range per channel."""

from functools import lru_cache

import numpy as np

from cnnx.reference.ops.convolution_kernels import BLOCK_BYTES
from cnnx.reference.ops.registry import Array
from cnnx.reference.ops.sliding_window import WindowAxes, WindowAxis

_MIN_LENGTH, _MAX_TAP_COUNT = 64, 5


def is_small_sequence(x: Array, axes: WindowAxes, group: int) -> bool:
    """Return whether `x` has one row, and its im2col matrix fits in the CPU cache."""
    *outer, row = axes
    matrix_bytes = x.shape[1] * row.kernel_size * row.window_count * len(x) * x.itemsize
    return (
        group == row.stride == 1
        and row.window_count >= _MIN_LENGTH
        and row.kernel_size <= _MAX_TAP_COUNT
        and 0 < matrix_bytes <= BLOCK_BYTES
        and all(a.size == a.kernel_size == a.window_count == 1 > a.pad_begin for a in outer)
    )


def convolve_sequence(x: Array, w: Array, b: Array | None, row: WindowAxis) -> Array:
    """Return [N, M, ..., positions] for `x` [N, C, ..., length] and `w` [M, C, ..., taps]."""
    batch_size, channel_count = x.shape[:2]
    signal = x.reshape(batch_size, channel_count, -1)
    columns = np.empty((batch_size, row.kernel_size, channel_count, row.window_count), x.dtype)
    for tap, source, target, borders in _plan_taps(row):
        columns[:, tap, :, target] = signal[..., source]
        for border in borders:
            columns[:, tap, :, border] = 0
    filters = w.reshape(len(w), channel_count, -1).mT.reshape(len(w), -1)
    columns = columns.reshape(batch_size, -1, row.window_count)
    # NumPy's matmul does not use BLAS for an inner size of 1.
    y = filters * columns if filters.shape[1] == 1 else filters @ columns
    if b is not None:
        y += b[:, None]
    return y.reshape(batch_size, len(w), *x.shape[2:-1], -1)


@lru_cache(maxsize=256)
def _plan_taps(row: WindowAxis) -> list[tuple[int, slice, slice, list[slice]]]:
    """Return each tap's input range, its output range, and the output ranges that read padding."""
    plan, count = [], row.window_count
    for tap in range(row.kernel_size):
        offset = tap * row.dilation - row.pad_begin
        start = min(max(-offset, 0), count)
        stop = max(min(row.size - offset, count), start)
        borders = [slice(*ends) for ends in ((0, start), (stop, count)) if ends[0] < ends[1]]
        plan.append((tap, slice(start + offset, stop + offset), slice(start, stop), borders))
    return plan
