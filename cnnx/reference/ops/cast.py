"""Conversions between dtypes."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from cnnx.reference.ops.arguments import to_numpy_dtype
from cnnx.reference.ops.registry import Array, op


@op(since=6)
def Cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    if to == ir.DataType.STRING and x.dtype.kind in "iu":
        return x.astype(str).astype(object)
    if to == ir.DataType.STRING or x.dtype.kind in "OSU":
        raise NotImplementedError("the dtype STRING is unsupported")
    dtype = to_numpy_dtype(to)
    if x.dtype == dtype:
        return x
    target = ir.DataType(to)
    if x.dtype.type.__module__ == ml_dtypes.__name__:
        # ml_dtypes cannot convert between its types, and float32 represents all of them exactly.
        x = x.astype(np.float32)
    if target == ir.DataType.FLOAT8E8M0:
        return _round_to_power_of_two(x, saturate, round_mode).astype(dtype)
    if target.is_floating_point() and target.bitwidth <= 8 and saturate:
        max_value = float(ml_dtypes.finfo(dtype).max)
        x = np.clip(x, -max_value, max_value)
    return x.astype(dtype)


@op()
def CastLike(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return Cast(x, to=ir.DataType.from_numpy(like.dtype), saturate=saturate, round_mode=round_mode)


@op()
def BitCast(x: Array, *, to: int) -> Array:
    if x.itemsize != to_numpy_dtype(to).itemsize:
        raise NotImplementedError(f"{x.dtype} and {to_numpy_dtype(to)} differ in width")
    return x.view(to_numpy_dtype(to))


def _round_to_power_of_two(x: Array, saturate: int, round_mode: str) -> Array:
    magnitude = np.abs(x.astype(np.float64))
    low, high = 2.0**-127, 2.0**127
    fraction, exponent = np.frexp(np.clip(magnitude, low, high))
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    is_valid = ~np.isnan(magnitude) if saturate else (low <= magnitude) & (magnitude <= high)
    return np.where(is_valid, np.ldexp(0.5, exponent + rounds_up), np.nan)
