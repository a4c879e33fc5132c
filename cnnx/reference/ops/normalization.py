"""Normalization ops."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from cnnx.reference.ops.arguments import align_to_axis, preserve_dtype, upcast_half
from cnnx.reference.ops.reduction import ReduceL1, ReduceL2, ReduceMean
from cnnx.reference.ops.registry import Array, Ints, op


@op(since=7)
def BatchNormalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array | tuple[Array, ...]:
    data = upcast_half(x)
    running = []
    if training_mode:
        _, *current = _compute_moments(data, [0, *range(2, x.ndim)])
        running = [
            (old * momentum + new.ravel() * (1 - momentum)).astype(old.dtype)
            for old, new in zip((mean, var), current, strict=True)
        ]
        mean, var = current
    y = data - _align_channels(mean, data)
    y *= _align_channels(scale, data) / np.sqrt(_align_channels(var, data) + epsilon)
    y += _align_channels(bias, data)
    y = y.astype(x.dtype, copy=False)
    return (y, *running) if training_mode else y


@op()
@preserve_dtype
def InstanceNormalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    centered, _, var = _compute_moments(x, range(2, x.ndim))
    return centered * (_align_channels(scale, x) / np.sqrt(var + epsilon)) + _align_channels(
        bias, x
    )


@op()
@preserve_dtype
def GroupNormalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    """Normalize `x`. `scale` and `bias` are per group before opset 21, and per channel after."""
    grouped = x.reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    centered, _, var = _compute_moments(grouped, range(2, grouped.ndim))
    scale, bias = (_align_channels(v.repeat(x.shape[1] // v.size), x) for v in (scale, bias))
    return (centered / np.sqrt(var + epsilon)).reshape(x.shape) * scale + bias


@op()
def LayerNormalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    num_outputs: int = 1,
) -> Array | tuple[Array, ...]:
    axes = range(normalize_axis_index(axis, x.ndim), x.ndim)
    y, mean, var = _compute_moments(upcast_half(x), axes)
    inverse_deviation = 1 / np.sqrt(var + epsilon)
    y *= inverse_deviation
    y *= scale
    if bias is not None:
        y += bias
    y = y.astype(x.dtype, copy=False)
    return y if num_outputs == 1 else (y, mean, inverse_deviation)


@op()
@preserve_dtype
def RMSNormalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    axes = range(normalize_axis_index(axis, x.ndim), x.ndim)
    return x / np.sqrt(ReduceMean(x * x, axes) + epsilon) * scale


@op()
@preserve_dtype
def MeanVarianceNormalization(x: Array, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    centered, _, var = _compute_moments(x, axes)
    return centered / (np.sqrt(var) + epsilon)


@op()
@preserve_dtype
def LpNormalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    norm = {1: ReduceL1, 2: ReduceL2}[p](x, [axis])
    return np.where(norm == 0, 0, x / norm)


@op()
@preserve_dtype
def LRN(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    return x / (bias + alpha / size * sliding_window_view(squares, size, axis=1).sum(-1)) ** beta


def _compute_moments(x: Array, axes: Ints) -> tuple[Array, Array, Array]:
    """Return `x - mean`, the mean and the variance of `x` over `axes`."""
    mean = ReduceMean(x, axes)
    centered = x - mean
    return centered, mean, ReduceMean(centered * centered, axes)


def _align_channels(values: Array, x: Array) -> Array:
    return align_to_axis(values.astype(x.dtype, copy=False), min(1, x.ndim - 1), x.ndim)
