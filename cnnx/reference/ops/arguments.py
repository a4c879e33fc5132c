"""Argument and dtype conversions that many ops share."""

from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.reference.ops.registry import Array, Ints

type Index = slice | int | Array


def to_ints(values: Ints) -> list[int]:
    """Return `values` as Python integers, which cannot overflow."""
    return values.ravel().tolist() if isinstance(values, np.ndarray) else list(values)


@cache
def to_numpy_dtype(onnx_dtype: int) -> np.dtype:
    return ir.DataType(onnx_dtype).numpy()


def align_to_axis(vector: Array, axis: int, rank: int) -> Array:
    """Reshape `vector` to broadcast along `axis` of a tensor with `rank` axes."""
    shape = [1] * rank
    shape[axis] = vector.size
    return vector.reshape(shape)


def make_subscript(axis: int, index: Index) -> tuple[Index, ...]:
    """Return the subscript that applies `index` to the non-negative `axis`."""
    return (*[slice(None)] * axis, index)


def get_axis_values(values: Ints | None, rank: int, default: int) -> list[int]:
    if values is None or len(values) == 0:
        return [default] * rank
    if len(values) != rank:
        raise ValueError(f"expected {rank} values, not {to_ints(values)}")
    return to_ints(values)


def cache_geometry[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache a function of shapes and attributes, which on small tensors costs more than the op.

    `function` receives each list argument as a tuple. Callers must not modify its result.
    """
    cached = lru_cache(maxsize=256)(function)

    @wraps(function)
    def call_cached(*arguments: Any) -> Result:
        return cached(*[tuple(x) if type(x) is list else x for x in arguments])

    return call_cached


def upcast_half(x: Array) -> Array:
    """Cast a 16-bit float `x` to float32, the dtype that runtimes accumulate in."""
    return x.astype(np.float32) if x.itemsize == 2 and x.dtype.kind not in "iu" else x


def preserve_dtype(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make `function` compute 16-bit floats in float32 and round once to the input dtype."""

    @wraps(function)
    def call_upcast(x: Array, *inputs: Any, **attributes: Any) -> Array:
        return function(upcast_half(x), *inputs, **attributes).astype(x.dtype, copy=False)

    return call_upcast
