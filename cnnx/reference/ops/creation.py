"""Ops that create a tensor from attributes or scalar inputs."""

import math
from collections.abc import Sequence

import numpy as np

from cnnx.reference.ops.arguments import to_ints, to_numpy_dtype, upcast_half
from cnnx.reference.ops.registry import Array, Ints, op


@op()
def Constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Array:
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64)


@op()
def ConstantOfShape(shape: Ints, *, value: Array | None = None) -> Array:
    return np.full(to_ints(shape), np.float32(0) if value is None else value.reshape(()))


@op()
def EyeLike(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return np.eye(rows, columns, k, x.dtype if dtype is None else to_numpy_dtype(dtype))


@op()
def Range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    first, step = (upcast_half(value).reshape(()) for value in (start, delta))
    return (first + np.arange(count, dtype=first.dtype) * step).astype(start.dtype, copy=False)
