"""Data-movement ops, which reshape, concatenate, slice or pad a tensor without arithmetic."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cnnx.reference.ops.arguments import cache_geometry, to_ints
from cnnx.reference.ops.registry import Array, Ints, op


@op()
def Identity(x: Array) -> Array:
    return x


@op()
def Shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@op()
def Size(x: Array) -> Array:
    return np.array(x.size, np.int64)


@op()
def Reshape(x: Array, shape: Ints, *, allowzero: int = 0) -> Array:
    sizes = to_ints(shape)
    if not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@op()
def Flatten(x: Array, *, axis: int = 1) -> Array:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis {axis} is out of range")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op()
def Squeeze(x: Array, axes: Ints | None = None) -> Array:
    return x.squeeze(None if axes is None or not to_ints(axes) else tuple(to_ints(axes)))


@op()
def Unsqueeze(x: Array, axes: Ints) -> Array:
    return x[_make_unsqueeze_subscript(x.ndim, to_ints(axes))]


@cache_geometry
def _make_unsqueeze_subscript(rank: int, axes: Ints) -> tuple[Any, ...]:
    new_axes = normalize_axis_tuple(axes, rank + len(axes))
    return (*(None if axis in new_axes else slice(None) for axis in range(rank + len(axes))), ...)


@op()
def Transpose(x: Array, *, perm: Ints | None = None) -> Array:
    return x.transpose(None if perm is None else to_ints(perm))


@op()
def Expand(x: Array, shape: Ints) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(to_ints(shape))))


@op(since=6)
def Tile(x: Array, repeats: Ints) -> Array:
    if len(repeats) != x.ndim:
        raise ValueError(f"repeats has {len(repeats)} values, expected {x.ndim}")
    return np.tile(x, to_ints(repeats))


@op()
def Concat(*inputs: Array, axis: int) -> Array:
    return np.concatenate(inputs, axis)


@op()
def Split(
    x: Array, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 1
) -> tuple[Array, ...]:
    size = x.shape[axis]
    if split is None or len(split) == 0:
        return tuple(np.split(x, np.arange(1, num_outputs) * math.ceil(size / num_outputs), axis))
    if sum(to_ints(split)) != size:
        raise ValueError(f"split {to_ints(split)} does not sum to the axis size {size}")
    return tuple(np.split(x, np.cumsum(split)[:-1], axis))


@op()
def Slice(
    x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Array:
    axes = range(len(starts)) if axes is None else to_ints(axes)
    steps = [1] * len(starts) if steps is None else to_ints(steps)
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(to_ints(starts), to_ints(ends), axes, steps, strict=True):
        # With a negative step, ONNX clamps `start` to index 0, but Python returns an empty slice.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


@op()
def Pad(
    x: Array,
    pads: Ints,
    value: Array | float | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Array:
    """Pad `x`. A negative value in `pads` crops that side."""
    axes = None if axes is None else to_ints(axes)
    kept, padding, shape, inner = _plan_padding(x.shape, to_ints(pads), axes)
    cropped = x[kept]
    if not any(map(any, padding)):
        return cropped
    if mode in ("reflect", "edge", "wrap"):
        return np.pad(cropped, padding, mode)  # type: ignore[call-overload]
    if mode != "constant":
        raise ValueError(f"unknown mode {mode!r}")
    fill = 0 if value is None or np.size(value) == 0 else np.asarray(value).reshape(())
    # Unlike np.pad, np.full_like preserves the memory layout of `x`.
    y = np.full_like(x, fill, shape=shape)
    y[inner] = cropped
    return y


@cache_geometry
def _plan_padding(shape: Ints, pads: Ints, axes: Ints | None) -> tuple[Any, ...]:
    """Return the subscript that crops, the widths to add, the output shape and its inner part."""
    axes = range(len(shape)) if axes is None else axes
    widths = [(0, 0)] * len(shape)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = (before, after)
    kept, padding, padded_shape, inner = [], [], [], []
    for size, (before, after) in zip(shape, widths, strict=True):
        kept.append(slice(max(-before, 0), max(size + min(after, 0), 0)))
        padding.append((max(before, 0), max(after, 0)))
        padded_shape.append(size + before + after)
        inner.append(slice(max(before, 0), max(before, 0) + len(range(size)[kept[-1]])))
    return tuple(kept), padding, padded_shape, tuple(inner)


@op()
def DepthToSpace(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        y = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 4, 1, 5, 2, 3)
    else:
        y = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 4, 2, 5, 3, 1)
    return y.reshape(batch, height * blocksize, width * blocksize, depth).transpose(0, 3, 1, 2)


@op()
def SpaceToDepth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    y = x.reshape(batch, channels, height, blocksize, width, blocksize)
    y = y.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return y.reshape(batch, channels * blocksize**2, height, width)


@op()
def Trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())
