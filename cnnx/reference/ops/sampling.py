"""Ops that sample a feature map at computed, fractional positions."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from cnnx.reference.ops.arguments import align_to_axis, preserve_dtype
from cnnx.reference.ops.convolution import Conv
from cnnx.reference.ops.registry import Array, Ints, op
from cnnx.reference.ops.resize import compute_cubic_weights, compute_linear_weights
from cnnx.reference.ops.sliding_window import build_window_axes, to_channels_first, to_channels_last

type Taps = list[tuple[Array, Array]]  # along one axis: indices, and their weights


@op()
@preserve_dtype
def GridSample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    """Sample `x` at `grid`, whose last axis lists coordinates in [-1, 1], innermost axis first."""
    mode = mode.removeprefix("bi")  # Opset 16 names the modes "bilinear" and "bicubic".
    grid = grid.astype(np.result_type(grid, np.float32), copy=False)
    taps = []
    for size, normalized in zip(x.shape[2:], np.moveaxis(grid, -1, 0)[::-1], strict=True):
        low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
        position = low + (normalized + 1) / 2 * (high - low)
        if padding_mode == "reflection" and mode == "nearest":
            position = _reflect_index(position, low, high)
        axis_taps = _compute_taps(position, mode)
        if padding_mode == "reflection":
            axis_taps = [(_reflect_index(index, low, high), weight) for index, weight in axis_taps]
        taps.append(_mask_taps(axis_taps, size) if padding_mode == "zeros" else axis_taps)
    return to_channels_first(_sample_taps(to_channels_last(x), taps))


@op()
@preserve_dtype
def DeformConv(
    x: Array,
    w: Array,
    offset: Array,
    b: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """Sum, over the kernel taps, a 1x1 convolution of `x` sampled at positions plus `offset`."""
    axes = build_window_axes(x.shape[2:], w.shape[2:], strides, dilations, pads)
    rank, counts, batch = len(axes), offset.shape[2:], len(x) * offset_group
    images = to_channels_last(x.reshape(batch, -1, *x.shape[2:]))
    offset = offset.reshape(batch, *w.shape[2:], rank, *counts)
    y = np.zeros((len(x), len(w), *counts), x.dtype)
    for tap in np.ndindex(*w.shape[2:]):
        taps = []
        for index, axis in enumerate(axes):
            tap_indices = axis.get_tap_indices()[:, tap[index]].astype(x.dtype)
            position = align_to_axis(tap_indices, index, rank) + offset[:, *tap, index]
            taps.append(_mask_taps(_compute_taps(position, "linear"), axis.size))
        values = to_channels_first(_sample_taps(images, taps))
        if mask is not None:
            values = values * mask.reshape(batch, 1, *w.shape[2:], *counts)[:, :, *tap]
        pointwise = np.moveaxis(w, (0, 1), (-2, -1))[tap].reshape(*w.shape[:2], *[1] * rank)
        y += Conv(values.reshape(*x.shape[:2], *counts), pointwise, group=group)
    return y if b is None else y + align_to_axis(b, 1, y.ndim)


@op(since=16)
@preserve_dtype
def RoiAlign(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    is_aligned = coordinate_transformation_mode == "half_pixel"
    corners = rois.astype(x.dtype) * spatial_scale - (0.5 if is_aligned else 0)
    y = np.zeros((len(rois), output_height, output_width, x.shape[1]), x.dtype)
    for roi, (left, top, right, bottom) in enumerate(corners):
        taps = []
        for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
            bin_count, size = y.shape[1 + axis], x.shape[2 + axis]
            width = (end - start if is_aligned else max(end - start, 1)) / bin_count
            sample_count = max(sampling_ratio or math.ceil(width), 0)
            offsets = np.arange(bin_count)[:, None] + (np.arange(sample_count) + 0.5) / sample_count
            position = start + offsets.astype(x.dtype) * width
            position = position[:, :, None, None] if axis == 0 else position
            is_in_range = (position >= -1) & (position <= size)
            axis_taps = _compute_taps(position.clip(0, size - 1), "linear")
            taps.append([(index, weight * is_in_range) for index, weight in axis_taps])
        # ONNX takes the maximum of the weighted corners, not of the interpolated values.
        combine = np.add if mode == "avg" else np.maximum
        values = _sample_taps(to_channels_last(x)[batch_indices[roi], None], taps, combine)
        if values.size:
            y[roi] = values.mean((1, 3)) if mode == "avg" else values.max((1, 3))
    return to_channels_first(y)


@op("RoiAlign", since=10)
def RoiAlign10(*inputs: Array, **attributes: object) -> Array:
    legacy = {"coordinate_transformation_mode": "output_half_pixel"}
    return RoiAlign(*inputs, **(legacy | attributes))


def _compute_taps(position: Array, mode: str) -> Taps:
    if mode == "nearest":
        return [(np.rint(position), np.ones_like(position))]
    floor = np.floor(position)
    if mode == "linear":
        return [(floor + i, compute_linear_weights(floor + i - position)) for i in (0, 1)]
    if mode == "cubic":
        indices = [floor + step for step in (-1, 0, 1, 2)]
        return [(index, compute_cubic_weights(index - position, -0.75)) for index in indices]
    raise ValueError(f"unknown mode {mode!r}")


def _reflect_index(position: Array, low: float, high: float) -> Array:
    span = high - low
    return high - np.abs((position - low) % (2 * span) - span) if span else np.zeros_like(position)


def _mask_taps(taps: Taps, size: int) -> Taps:
    return [(index, np.where((index < 0) | (index >= size), 0, weight)) for index, weight in taps]


def _sample_taps(images: Array, taps: Sequence[Taps], combine: np.ufunc = np.add) -> Array:
    """Combine the weighted `taps` of `images` [N, *spatial, C]. Indices are clamped."""
    clamped = [
        [(np.nan_to_num(index).clip(0, size - 1).astype(np.intp), weight) for index, weight in axis]
        for axis, size in zip(taps, images.shape[1:-1], strict=True)
    ]

    def gather_corner(corner: Sequence[tuple[Array, Array]]) -> Array:
        indices, weights = zip(*corner, strict=True)
        batch = align_to_axis(np.arange(len(images)), 0, indices[0].ndim)
        return images[batch, *indices] * np.expand_dims(math.prod(weights), -1)

    return reduce(combine, map(gather_corner, itertools.product(*clamped)))
