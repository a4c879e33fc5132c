"""Linear quantization, and the integer MatMul and Conv ops."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from cnnx.reference.ops.arguments import align_to_axis, make_subscript, to_numpy_dtype, upcast_half
from cnnx.reference.ops.cast import Cast
from cnnx.reference.ops.convolution import Conv
from cnnx.reference.ops.linear import MatMul
from cnnx.reference.ops.registry import Array, op


@op()
def QuantizeLinear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    target = ir.DataType(output_dtype or ir.DataType.UINT8)
    if zero_point is not None:
        target = ir.DataType.from_numpy(zero_point.dtype)
    dtype = to_numpy_dtype(precision) if precision else _get_float_dtype(scale)
    y = x.astype(dtype, copy=False) / _align_parameter(scale.astype(dtype), x, axis, block_size)
    y = upcast_half(y)
    if target.is_integer():
        y = np.rint(y)
    if zero_point is not None:
        y = y + _align_parameter(zero_point.astype(y.dtype), x, axis, block_size)
    if target.is_integer():
        limits = ml_dtypes.iinfo(target.numpy())
        y = y.clip(int(limits.min), int(limits.max))
    return Cast(y, to=target, saturate=saturate)


@op()
def DequantizeLinear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = to_numpy_dtype(output_dtype) if output_dtype else _get_float_dtype(scale)
    y: Array = x.astype(np.float64 if dtype == np.float64 else np.float32)
    if zero_point is not None:
        y -= _align_parameter(zero_point.astype(y.dtype), x, axis, block_size)
    y *= _align_parameter(scale.astype(y.dtype), x, axis, block_size)
    return y.astype(dtype, copy=False)


@op()
def DynamicQuantizeLinear(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 if high > low else 1, x.dtype)
    zero_point = QuantizeLinear(-low, scale)
    return QuantizeLinear(x, scale, zero_point), scale, zero_point


@op()
def MatMulInteger(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Array:
    a = _subtract_zero_point(a, _align_to_rows(a_zero_point))
    return _to_int32(MatMul(a, _subtract_zero_point(b, b_zero_point)))


@op()
def ConvInteger(
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    **attributes: Any,
) -> Array:
    """Convolve in integers. `attributes` are the attributes of Conv."""
    per_filter = None if w_zero_point is None else align_to_axis(w_zero_point, 0, w.ndim)
    x, w = _subtract_zero_point(x, x_zero_point), _subtract_zero_point(w, per_filter)
    return _to_int32(Conv(x, w, **attributes))


@op()
def QLinearMatMul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    accumulator = MatMulInteger(a, b, a_zero_point, b_zero_point)
    return _requantize(accumulator, _align_to_rows(a_scale) * b_scale / y_scale, y_zero_point)


@op()
def QLinearConv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    b: Array | None = None,
    **attributes: Any,
) -> Array:
    accumulator = ConvInteger(x, w, x_zero_point, w_zero_point, **attributes)
    if b is not None:
        accumulator += align_to_axis(b, 1, x.ndim)
    multiplier = x_scale * align_to_axis(w_scale, 1, x.ndim) / y_scale
    return _requantize(accumulator, multiplier, y_zero_point)


def _get_float_dtype(scale: Array) -> np.dtype:
    return scale.dtype if scale.itemsize > 1 and scale.dtype.kind != "i" else np.dtype(np.float32)


def _align_parameter(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """Reshape a per-tensor, per-axis or per-block `parameter` to broadcast over `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        repeated = parameter.repeat(block_size, axis)
        return repeated[make_subscript(axis % x.ndim, slice(x.shape[axis]))]
    return align_to_axis(parameter, axis, x.ndim)


def _align_to_rows(parameter: Any) -> Any:
    return parameter[:, None] if np.ndim(parameter) == 1 and parameter.size > 1 else parameter


def _subtract_zero_point(x: Array, zero_point: Array | None) -> Array:
    """Return `x - zero_point` in float64, where BLAS sums 8-bit integer products exactly."""
    return x.astype(np.float64) - (0 if zero_point is None else zero_point.astype(np.float64))


def _to_int32(x: Array) -> Array:
    return x.astype(np.int64).astype(np.int32)


def _requantize(accumulator: Array, multiplier: Array, zero_point: Array) -> Array:
    multiplier = upcast_half(multiplier)
    scaled = accumulator.astype(multiplier.dtype) * multiplier
    return QuantizeLinear(scaled, np.ones((), scaled.dtype), zero_point, axis=-2)
