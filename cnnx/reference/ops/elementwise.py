"""Arithmetic, comparisons and logic, with NumPy's broadcasting."""

from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from cnnx.reference.ops.reduction import get_dtype_max, get_dtype_min
from cnnx.reference.ops.registry import Array, op


def _register_unary(name: str, ufunc: np.ufunc) -> Callable[[Array], Array]:
    return op(name)(lambda x: ufunc(x))


def _register_binary(name: str, ufunc: np.ufunc) -> Callable[[Array, Array], Array]:
    return op(name)(lambda a, b: ufunc(a, b))


def _register_variadic(name: str, ufunc: np.ufunc) -> Callable[..., Array]:
    return op(name)(lambda *inputs: reduce(ufunc, inputs))


Abs = _register_unary("Abs", np.abs)
Acos = _register_unary("Acos", np.arccos)
Acosh = _register_unary("Acosh", np.arccosh)
Asin = _register_unary("Asin", np.arcsin)
Asinh = _register_unary("Asinh", np.arcsinh)
Atan = _register_unary("Atan", np.arctan)
Atanh = _register_unary("Atanh", np.arctanh)
BitwiseNot = _register_unary("BitwiseNot", np.invert)
Ceil = _register_unary("Ceil", np.ceil)
Cos = _register_unary("Cos", np.cos)
Cosh = _register_unary("Cosh", np.cosh)
Exp = _register_unary("Exp", np.exp)
Expm1 = _register_unary("Expm1", np.expm1)
Floor = _register_unary("Floor", np.floor)
IsNaN = _register_unary("IsNaN", np.isnan)
Log = _register_unary("Log", np.log)
Log1p = _register_unary("Log1p", np.log1p)
Neg = _register_unary("Neg", np.negative)
Not = _register_unary("Not", np.logical_not)
Reciprocal = _register_unary("Reciprocal", np.reciprocal)
Round = _register_unary("Round", np.rint)
Sign = _register_unary("Sign", np.sign)
Sin = _register_unary("Sin", np.sin)
Sinh = _register_unary("Sinh", np.sinh)
Sqrt = _register_unary("Sqrt", np.sqrt)
Tan = _register_unary("Tan", np.tan)
Tanh = _register_unary("Tanh", np.tanh)

Add = _register_binary("Add", np.add)
And = _register_binary("And", np.logical_and)
BitwiseAnd = _register_binary("BitwiseAnd", np.bitwise_and)
BitwiseOr = _register_binary("BitwiseOr", np.bitwise_or)
BitwiseXor = _register_binary("BitwiseXor", np.bitwise_xor)
Equal = _register_binary("Equal", np.equal)
Greater = _register_binary("Greater", np.greater)
GreaterOrEqual = _register_binary("GreaterOrEqual", np.greater_equal)
Less = _register_binary("Less", np.less)
LessOrEqual = _register_binary("LessOrEqual", np.less_equal)
Mul = _register_binary("Mul", np.multiply)
Or = _register_binary("Or", np.logical_or)
Sub = _register_binary("Sub", np.subtract)
Xor = _register_binary("Xor", np.logical_xor)

Max = _register_variadic("Max", np.maximum)
Min = _register_variadic("Min", np.minimum)
Sum = _register_variadic("Sum", np.add)


@op()
def Mean(*inputs: Array) -> Array:
    total = Sum(*inputs)
    return total / total.dtype.type(len(inputs))


@op()
def Div(a: Array, b: Array) -> Array:
    """Divide `a` by `b`. Integer division truncates toward zero, as in C."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


@op()
def Mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return np.fmod(a, b) if fmod else np.mod(a, b)


@op()
def Pow(x: Array, y: Array) -> Array:
    if x.dtype.kind not in "iu":
        return np.power(x, y.astype(x.dtype, copy=False))
    if y.dtype.kind in "iu" and (y >= 0).all():
        return np.power(x, y.astype(x.dtype))
    return np.power(x, y.astype(np.float64)).astype(x.dtype)


@op()
def BitShift(x: Array, y: Array, *, direction: str) -> Array:
    return {"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction](x, y)


@op()
def IsInf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


@op()
def Where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@op()
def Clip(x: Array, min: Array | float | None = None, max: Array | float | None = None) -> Array:
    # np.clip with two bounds is several times faster than np.maximum with one.
    low, high = _get_dtype_bounds(x.dtype)
    low = low if min is None else np.asarray(min, x.dtype).reshape(())
    high = high if max is None else np.asarray(max, x.dtype).reshape(())
    return x.clip(low, high).astype(x.dtype, copy=False)


@cache
def _get_dtype_bounds(dtype: np.dtype) -> tuple[Array, Array]:
    return np.asarray(get_dtype_min(dtype), dtype), np.asarray(get_dtype_max(dtype), dtype)
