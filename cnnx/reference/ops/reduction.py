"""Reductions and cumulative ops."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cnnx.reference.ops.arguments import make_subscript, to_ints, upcast_half
from cnnx.reference.ops.registry import Array, Ints, op

type Axes = tuple[int, ...]
type Kernel = Callable[..., Array]

# NumPy uses pairwise summation only along contiguous axes. On other axes the error grows with the
# length and would inflate the model's float32 rounding error, so long axes are summed in blocks.
_BLOCK_SIZE = 128


def get_dtype_min(dtype: np.dtype) -> Any:
    return np.iinfo(dtype).min if dtype.kind in "iu" else False if dtype.kind == "b" else -np.inf


def get_dtype_max(dtype: np.dtype) -> Any:
    return np.iinfo(dtype).max if dtype.kind in "iu" else True if dtype.kind == "b" else np.inf


def _reduce_sum(x: Array, axes: Axes) -> Array:
    for axis in sorted(axes, key=lambda axis: -abs(x.strides[axis])):
        while x.shape[axis] > 2 * _BLOCK_SIZE and x.strides[axis] != x.itemsize:
            block_count, remainder = divmod(x.shape[axis], _BLOCK_SIZE)
            blocks = x[make_subscript(axis, slice(remainder, None))]
            blocks = blocks.reshape(*x.shape[:axis], block_count, _BLOCK_SIZE, *x.shape[axis + 1 :])
            remainder_sum = x[make_subscript(axis, slice(remainder))].sum(axis, keepdims=True)
            x = np.concatenate([remainder_sum, blocks.sum(axis + 1)], axis)
        x = x.sum(axis, keepdims=True)
    return x


def _reduce_mean(x: Array, axes: Axes) -> Array:
    return _reduce_sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


def _reduce_max(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=get_dtype_min(x.dtype))


def _reduce_min(x: Array, axes: Axes) -> Array:
    return x.min(axes, keepdims=True, initial=get_dtype_max(x.dtype))


def _reduce_log_sum_exp(x: Array, axes: Axes) -> Array:
    maximum = _reduce_max(x, axes)
    maximum = np.where(np.isfinite(maximum), maximum, 0)
    return np.log(_reduce_sum(np.exp(x - maximum), axes)) + maximum


def _reduce_log_sum(x: Array, axes: Axes) -> Array:
    """Return log(sum(x)), using log1p near 1, where rounding the sum would lose small terms."""
    total, maximum = _reduce_sum(x, axes), _reduce_max(x, axes)
    if x.dtype.kind != "f":
        return np.log(total)
    is_small = x < maximum
    excess = maximum * _reduce_sum((~is_small).astype(x.dtype), axes) - 1
    excess = excess + _reduce_sum(x * is_small, axes)
    return np.where(abs(total - 1) < 0.5, np.log1p(excess), np.log(total))


def _register_op(name: str, reduce: Callable[[Array, Axes], Array]) -> Kernel:
    @op(name)
    def reduce_axes(
        x: Array, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        axis_list = [] if axes is None else to_ints(axes)
        if not axis_list and not noop_with_empty_axes:
            axis_list = list(range(x.ndim))
        unique_axes = tuple({*normalize_axis_tuple(axis_list, x.ndim, allow_duplicate=True)})
        y = np.asarray(reduce(upcast_half(x), unique_axes)).astype(x.dtype, copy=False)
        return y if keepdims else y.squeeze(unique_axes)

    return reduce_axes


ReduceSum = _register_op("ReduceSum", _reduce_sum)
ReduceMean = _register_op("ReduceMean", _reduce_mean)
ReduceMax = _register_op("ReduceMax", _reduce_max)
ReduceMin = _register_op("ReduceMin", _reduce_min)
ReduceProd = _register_op("ReduceProd", lambda x, axes: x.prod(axes, keepdims=True))
ReduceL1 = _register_op("ReduceL1", lambda x, axes: _reduce_sum(np.abs(x), axes))
ReduceL2 = _register_op("ReduceL2", lambda x, axes: np.sqrt(_reduce_sum(x * x, axes)))
ReduceSumSquare = _register_op("ReduceSumSquare", lambda x, axes: _reduce_sum(x * x, axes))
ReduceLogSum = _register_op("ReduceLogSum", _reduce_log_sum)
ReduceLogSumExp = _register_op("ReduceLogSumExp", _reduce_log_sum_exp)


def _register_arg_op(name: str, find: Kernel) -> Kernel:
    @op(name)
    def find_index(
        x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Array:
        index = find(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return np.asarray(x.shape[axis] - 1 - index if select_last_index else index, np.int64)

    return find_index


ArgMax = _register_arg_op("ArgMax", np.argmax)
ArgMin = _register_arg_op("ArgMin", np.argmin)


def _register_cumulative_op(name: str, combine: np.ufunc) -> Kernel:
    @op(name)
    def accumulate_axis(
        x: Array, axis: Array | int, *, exclusive: int = 0, reverse: int = 0
    ) -> Array:
        axis = normalize_axis_index(np.asarray(axis).item(), x.ndim)
        y = combine.accumulate(np.flip(x, axis) if reverse else x, axis, dtype=x.dtype)
        if exclusive:
            y = np.roll(y, 1, axis)
            y[make_subscript(axis, slice(1))] = combine.identity
        return np.flip(y, axis) if reverse else y

    return accumulate_axis


CumSum = _register_cumulative_op("CumSum", np.add)
CumProd = _register_cumulative_op("CumProd", np.multiply)
