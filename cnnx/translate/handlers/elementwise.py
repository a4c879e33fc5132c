"""Handlers for arithmetic, comparisons and activations."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_integers, get_rank, get_scalar, is_float
from cnnx.passes.legalize_dtypes import promote_integer
from cnnx.translate.dtype_mapping import FLOAT8
from cnnx.translate.handlers.narrow_dtypes import emit_float8_rounding
from cnnx.translate.handlers.shapes import pad_axis_end
from cnnx.translate.handlers.strings import emit_equal
from cnnx.translate.registry import TfNode, Untranslatable, register_handler, require_dims

_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Elu Erf Exp Floor
    Greater IsInf Less Log Mul Neg Reciprocal Round Selu Sign Sin Sinh Softplus Softsign Sqrt
    Sub Tan Tanh"""
_ONE_TO_ONE = {name: name for name in _SAME_NAME.split()} | {
    "AddV2": "Add",
    "GreaterEqual": "GreaterOrEqual",
    "Inv": "Reciprocal",
    "IsNan": "IsNaN",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
    "Maximum": "Max",
    "Minimum": "Min",
    "RealDiv": "Div",
    "Rint": "Round",
}
_BOOL = ir.DataType.BOOL
_MAX_EXPONENT = 63
# The Chebyshev fit of Numerical Recipes, section 6.2.
_ERFC_COEFFICIENTS = [
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
]


@register_handler(*_ONE_TO_ONE)
def translate_elementwise(op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    if node.dtype == ir.DataType.STRING:
        raise Untranslatable("joining strings is unsupported")
    if node.type in ("Round", "Rint") and not is_float(inputs[0]):
        return inputs[0]
    if node.type == "Neg":  # ONNX defines Neg for few integer dtypes.
        return op.cast(op.Neg(promote_integer(op, inputs[0])), node.dtype)
    return op.call(_ONE_TO_ONE[node.type], *inputs)


@register_handler("Pow")
def translate_pow(op: Builder, node: TfNode, x: ir.Value, exponent: ir.Value) -> ir.Value:
    """Use repeated squaring for integers, since onnxruntime's Pow rounds them to float64."""
    if is_float(x):
        return op.Pow(x, exponent)
    x, exponent = promote_integer(op, x), promote_integer(op, exponent)
    max_exponent = max(get_integers(exponent) or [_MAX_EXPONENT])
    if max_exponent >= _MAX_EXPONENT:  # With such exponents, every base but 0, 1 and -1 overflows.
        exponent = op.Min(exponent, op.Add(op.Mod(exponent, 2), _MAX_EXPONENT - 1))
    result = op.constant(1, x.dtype)
    for bit in range(max(min(max_exponent, _MAX_EXPONENT).bit_length(), 1)):
        is_set = op.Equal(op.Mod(op.Div(exponent, 2**bit), 2), 1)
        result, x = op.Where(is_set, op.Mul(result, x), result), op.Mul(x, x)
    return op.cast(result, node.dtype)


@register_handler("Cast")
def translate_cast(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    if node.operation.inputs[0].dtype.is_complex:
        x = op.Gather(x, 0, axis=-1)
    x = op.cast(x, node.dtype)
    if node.operation.outputs[0].dtype.name in FLOAT8:
        return emit_float8_rounding(op, node, x)
    if node.operation.outputs[0].dtype.is_complex:
        return pad_axis_end(op, op.Unsqueeze(x, [-1]), len(require_dims(x)), 1)
    return x


@register_handler("AddN")
def translate_add_n(op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    return reduce(op.Add, inputs)


@register_handler("BiasAdd", "BiasAddV1")
def translate_bias_add(op: Builder, node: TfNode, x: ir.Value, bias: ir.Value) -> ir.Value:
    if node.attr("data_format") == "NCHW" and (spatial_rank := len(require_dims(x)) - 2):
        bias = op.Reshape(bias, [-1] + [1] * spatial_rank)
    return op.Add(x, bias)


@register_handler("Relu")
def translate_relu(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    return op.Relu(x) if is_float(x) else op.Max(x, 0)


@register_handler("Sigmoid")
def translate_sigmoid(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    # onnxruntime 1.20 fuses x * Sigmoid(x) into an op that has no float64 kernel.
    if x.dtype == ir.DataType.DOUBLE:
        return op.Reciprocal(op.Add(op.Exp(op.Neg(x)), 1))
    return op.Sigmoid(x)


@register_handler("Relu6")
def translate_relu6(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    return op.Clip(x, 0, 6)


@register_handler("LeakyRelu")
def translate_leaky_relu(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    return op.LeakyRelu(x, alpha=node.attr("alpha"))


@register_handler("ClipByValue")
def translate_clip(
    op: Builder, node: TfNode, x: ir.Value, low: ir.Value, high: ir.Value
) -> ir.Value:
    return op.Max(op.Min(x, high), low)


@register_handler("Softmax", "LogSoftmax")
def translate_softmax(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    return op.call(node.type, x, axis=-1)


@register_handler("Rsqrt")
def translate_rsqrt(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    return op.Reciprocal(op.Sqrt(x))


@register_handler("Square")
def translate_square(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    return op.Mul(x, x)


@register_handler("SquaredDifference")
def translate_squared_difference(op: Builder, node: TfNode, x: ir.Value, y: ir.Value) -> ir.Value:
    return translate_square(op, node, op.Sub(x, y))


@register_handler("Erfc")
def translate_erfc(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    difference = op.Sub(1, op.Erf(x))
    if _is_gelu_factor(node.operation):  # GELU fusion needs this form, and the tail is negligible.
        return difference
    # 1 - erf(x) cancels for x > 1, where this approximation has a relative error of 1.2e-7.
    t = op.Reciprocal(op.Add(op.Mul(x, 0.5), 1))
    tail = op.Mul(t, op.Exp(op.Sub(emit_polynomial(op, t, _ERFC_COEFFICIENTS), op.Mul(x, x))))
    return op.Where(op.Greater(x, 1), tail, difference)


def _is_gelu_factor(erfc: tf.Operation) -> bool:
    """Return whether `erfc` is part of a product `a * x * erfc(b * x)`, in any association."""

    def find_factors(tensor: tf.Tensor, depth: int = 3) -> set[str]:
        is_product = depth and tensor.op.type in ("Mul", "Neg", "RealDiv")
        inner = [find_factors(x, depth - 1) for x in tensor.op.inputs] if is_product else []
        return set() if tensor.op.type == "Const" else {tensor.name}.union(*inner)

    consumers = erfc.outputs[0].consumers()
    if len(consumers) != 1 or consumers[0].type != "Mul":
        return False
    return not find_factors(consumers[0].outputs[0]).isdisjoint(find_factors(erfc.inputs[0]))


@register_handler("Expm1")
def translate_expm1(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    # Exp(x) - 1 cancels near zero, where the series is exact to rounding.
    series = op.Mul(x, emit_polynomial(op, x, [1 / math.factorial(n) for n in range(1, 9)]))
    return op.Where(op.Less(op.Abs(x), _get_series_limit(x)), series, op.Sub(op.Exp(x), 1))


@register_handler("Log1p")
def translate_log1p(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    # log(1 + x) = 2 atanh(x / (2 + x)), which does not cancel near zero.
    ratio = op.Div(x, op.Add(x, 2))
    series = op.Mul(ratio, emit_polynomial(op, op.Mul(ratio, ratio), [2 / n for n in (1, 3, 5, 7)]))
    return op.Where(op.Less(op.Abs(x), _get_series_limit(x)), series, op.Log(op.Add(x, 1)))


def _get_series_limit(x: ir.Value) -> float:
    return 0.03 if x.dtype == ir.DataType.DOUBLE else 0.25


def emit_polynomial(op: Builder, x: ir.Value, coefficients: list[float]) -> Any:
    """Evaluate by Horner's rule. `coefficients[0]` is the constant term."""
    return reduce(lambda total, term: op.Add(op.Mul(x, total), term), reversed(coefficients))


@register_handler("Equal", "NotEqual")
def translate_equal(op: Builder, node: TfNode, x: ir.Value, y: ir.Value) -> ir.Value:
    is_equal = emit_equal(op, x, y)
    return is_equal if node.type == "Equal" else op.Not(is_equal)


@register_handler("IsFinite")
def translate_is_finite(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    return op.Less(op.Abs(x), np.inf)


def emit_where(op: Builder, condition: ir.Value, x: Any, y: Any) -> ir.Value:
    """Select `x` or `y` without arithmetic, which would propagate NaN from the unselected one."""
    if getattr(x, "dtype", None) == _BOOL:  # onnxruntime has no Where for booleans.
        return op.Or(op.And(condition, x), op.And(op.Not(condition), y))
    return op.Where(condition, x, y)


@register_handler("Select", "SelectV2")
def translate_select(op: Builder, node: TfNode, mask: ir.Value, x: ir.Value, y: ir.Value) -> Any:
    if node.type == "Select" and get_rank(mask) == 1 and (rank := len(require_dims(x))) != 1:
        mask = op.Unsqueeze(mask, list(range(1, rank)))  # A 1-D mask selects along axis 0.
    return emit_where(op, mask, x, y)


@register_handler("DivNoNan", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py")
def translate_zero_guarded_op(op: Builder, node: TfNode, x: ir.Value, y: ir.Value) -> ir.Value:
    guarded = x if node.type.startswith("X") else y
    combine = op.Div if "div" in node.type.lower() else op.Mul
    if "log" in node.type:
        y = op.Log(y) if node.type == "Xlogy" else translate_log1p(op, node, y)
    return op.Where(op.Equal(guarded, 0), 0, combine(x, y))


@register_handler("FloorDiv")
def translate_floor_div(op: Builder, node: TfNode, x: ir.Value, y: ir.Value) -> ir.Value:
    if is_float(x):
        return op.Floor(op.Div(x, y))
    # Div truncates and Mod floors. If their remainders differ, the quotient is 1 too high.
    quotient = op.Div(x, y)
    is_floor = op.Equal(op.Mod(x, y), op.Sub(x, op.Mul(quotient, y)))
    return op.Sub(quotient, op.cast(op.Not(is_floor), x.dtype))


@register_handler("LeftShift", "RightShift")
def translate_bit_shift(op: Builder, node: TfNode, x: ir.Value, shift: ir.Value) -> ir.Value:
    """Scale by powers of 2, since BitShift is unsigned only. TensorFlow clamps `shift`."""
    dtype = node.dtype.numpy()
    max_shift = np.iinfo(dtype).bits - 1
    shift = op.Clip(op.cast(shift, ir.DataType.INT64), 0, max_shift)

    def emit_power(exponent: ir.Value, max_exponent: int) -> ir.Value:
        table = np.left_shift(np.ones((), dtype), np.arange(max_shift + 1, dtype=dtype))
        return op.Gather(table, op.Clip(exponent, 0, max_exponent))

    if node.type == "LeftShift":
        return op.Mul(x, emit_power(shift, max_shift))
    # Divide in two steps, since a signed dtype cannot represent 2**max_shift.
    x = translate_floor_div(op, node, x, emit_power(shift, 1))
    return translate_floor_div(op, node, x, emit_power(op.Sub(shift, 1), max_shift - 1))


@register_handler("FloorMod")
def translate_floor_mod(op: Builder, node: TfNode, x: ir.Value, y: ir.Value) -> ir.Value:
    if not is_float(x):
        return op.Mod(x, y)
    remainder = op.Mod(x, y, fmod=1)
    return op.Where(op.Less(op.Mul(remainder, op.Sign(y)), 0), op.Add(remainder, y), remainder)


@register_handler("Mod", "TruncateMod")
def translate_truncate_mod(op: Builder, node: TfNode, x: ir.Value, y: ir.Value) -> ir.Value:
    return op.Mod(x, y, fmod=1) if is_float(x) else op.Sub(x, op.Mul(op.Div(x, y), y))


@register_handler("TruncateDiv")
def translate_truncate_div(op: Builder, node: TfNode, x: ir.Value, y: ir.Value) -> ir.Value:
    quotient = op.Div(x, y)
    return op.Mul(op.Sign(quotient), op.Floor(op.Abs(quotient))) if is_float(x) else quotient


@register_handler("Atan2")
def translate_atan2(op: Builder, node: TfNode, y: ir.Value, x: ir.Value) -> ir.Value:
    is_negative = partial(_has_sign_bit, op)
    signed_pi = op.Where(is_negative(y), op.constant(-math.pi, y.dtype), math.pi)
    # The quotient would be NaN for two zeros or two infinities.
    is_indeterminate = op.Equal(op.Abs(x), op.Abs(y))
    diagonal = op.Mul(op.Sign(y), op.Where(is_negative(x), op.constant(-1, y.dtype), 1))
    angle = op.Atan(op.Where(is_indeterminate, diagonal, op.Div(y, x)))
    return op.Where(is_negative(x), op.Add(angle, signed_pi), angle)


def _has_sign_bit(op: Builder, x: ir.Value) -> ir.Value:
    return op.Or(op.Less(x, 0), op.Less(op.Reciprocal(x), 0))


@register_handler("BitwiseAnd")
def translate_bitwise_and(op: Builder, node: TfNode, x: ir.Value, mask: ir.Value) -> ir.Value:
    """Also translate the sign bit test of a bitcast float32, which `keras.ops.argmax` uses."""
    producer = node.operation.inputs[0].op
    is_float_bits = producer.type == "Bitcast" and producer.inputs[0].dtype == tf.float32
    if is_float_bits and get_scalar(mask) == tf.int32.min:
        float_value = node.translator.values[producer.inputs[0].name]
        return op.Where(_has_sign_bit(op, float_value), mask, 0)
    return op.BitwiseAnd(x, mask)
