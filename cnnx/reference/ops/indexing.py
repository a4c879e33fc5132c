"""Ops that gather, scatter or sort elements by index."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from cnnx.reference.ops.arguments import align_to_axis, make_subscript
from cnnx.reference.ops.registry import Array, op

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@op()
def Gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    if x.flags.c_contiguous:
        return np.asarray(x.take(indices, axis), x.dtype)
    # `take` would first copy all of x.
    return np.asarray(x[make_subscript(normalize_axis_index(axis, x.ndim), indices)], x.dtype)


@op()
def GatherElements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[_build_element_index(indices, axis)]


@op()
def GatherND(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    if indices.shape[-1] == 0:
        expanded = np.expand_dims(x, tuple(range(batch_dims, indices.ndim - 1)))
        return np.broadcast_to(expanded, indices.shape[:-1] + x.shape[batch_dims:])
    return x[(*batches, *np.moveaxis(indices, -1, 0))]


@op("Scatter")
@op()
def ScatterElements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scatter_updates(x, _build_element_index(indices, axis), updates, reduction)


@op()
def ScatterND(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    # Add a leading axis of size 1, so that the index is an array even with zero coordinates.
    first = np.zeros(indices.shape[:-1], np.intp)
    return _scatter_updates(x[None], (first, *np.moveaxis(indices, -1, 0)), updates, reduction)[0]


@op()
def TensorScatter(
    cache: Array,
    update: Array,
    write_indices: Array | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Array:
    positions = align_to_axis(np.arange(update.shape[axis]), axis, update.ndim)
    if write_indices is not None:
        positions = positions + align_to_axis(write_indices, 0, update.ndim)
    if mode == "circular":
        positions = positions % cache.shape[axis]
    return ScatterElements(cache, np.broadcast_to(positions, update.shape), update, axis=axis)


@op()
def Compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition, x, axis)


@op()
def NonZero(x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64)


@op()
def OneHot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    count = int(depth.item())
    labels = np.expand_dims(indices.astype(np.int64), axis)
    labels = np.where(labels < 0, labels + count, labels)
    classes = align_to_axis(np.arange(count), axis, labels.ndim)
    return np.where(labels == classes, values[1], values[0])


@op()
def ReverseSequence(
    x: Array, sequence_lens: Array, *, batch_axis: int = 1, time_axis: int = 0
) -> Array:
    time = align_to_axis(np.arange(x.shape[time_axis]), time_axis, x.ndim)
    lengths = align_to_axis(sequence_lens, batch_axis, x.ndim)
    return np.take_along_axis(x, np.where(time < lengths, lengths - 1 - time, time), time_axis)


@op()
def TopK(
    x: Array, k: Array | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """Return the top `k` values and their indices. Ties are ordered by ascending index."""
    axis, count = normalize_axis_index(axis, x.ndim), np.asarray(k).item()
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, but the axis has {x.shape[axis]} elements")
    if largest:
        # Negating x would overflow on integers.
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, kind="stable"), axis)
    else:
        order = x.argsort(axis, kind="stable")
    indices = order[make_subscript(axis, slice(count))].astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


@op()
def Unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    y, first, inverse, counts = np.unique(x, True, True, True, axis)
    inverse = inverse.ravel()
    if not sorted:
        order = first.argsort()
        y, first, counts = y.take(order, axis or 0), first[order], counts[order]
        inverse = order.argsort()[inverse]
    return y, *(index.astype(np.int64) for index in (first, inverse, counts))


def _build_element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _scatter_updates(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    y = x.copy()
    if reduction == "none":
        y[index] = updates
    elif reduction == "mean":
        dtype = np.float64 if x.dtype.kind not in "iu" else object  # Neither sum can overflow.
        total = _scatter_updates(x.astype(dtype), index, updates.astype(dtype), "add")
        count = _scatter_updates(np.ones(x.shape, dtype), index, np.ones((), dtype), "add")
        y[...] = total // count if x.dtype.kind in "iu" else total / count
    else:
        _REDUCTIONS[reduction].at(y, index, updates)
    return y
