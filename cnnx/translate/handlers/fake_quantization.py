"""Handlers for the fake quantization of quantization-aware training.

A weight becomes its integers, and an activation becomes QuantizeLinear and DequantizeLinear. With
more than 8 bits, or a range that depends on the input or the channel, an activation is rounded in
float arithmetic.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.trained_quantization import create_trained_scale
from cnnx.graphs.weight_encoding import Step, WeightEncoding, set_encoding
from cnnx.translate.constant_evaluation import WEIGHT_QUANTIZERS, evaluate_tensor
from cnnx.translate.registry import TfNode, Untranslatable, register_handler, require_dims

_FAKE_QUANT_OPS = [f"FakeQuantWithMinMax{kind}" for kind in ("Args", "Vars", "VarsPerChannel")]
_QUANTIZE_AND_DEQUANTIZE_OPS = [f"QuantizeAndDequantize{version}" for version in ("V2", "V3", "V4")]
WEIGHT_QUANTIZERS.update(_FAKE_QUANT_OPS, _QUANTIZE_AND_DEQUANTIZE_OPS)
_UINT8_MAX = 255


class _Levels(NamedTuple):
    """The multiples of `scale` from `low` to `high`. The arrays broadcast over the input."""

    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray


@register_handler(*_FAKE_QUANT_OPS)
def translate_fake_quant(op: Builder, node: TfNode, x: ir.Value, *limits: ir.Value) -> ir.Value:
    qmin, qmax = int(node.attr("narrow_range")), 2 ** node.attr("num_bits") - 1
    attributes = node.attr("min"), node.attr("max")
    bounds = _evaluate_limits(node) if limits else np.array(attributes, "float32")
    if bounds is not None:
        with np.errstate(all="ignore"):
            scale = (bounds[1] - bounds[0]) / np.float32(qmax - qmin)
            zero = np.floor((qmin - bounds[0] / scale).astype("float64") + 0.5).clip(qmin, qmax)
        is_zero = ~bounds.any(axis=0)  # TensorFlow returns zeros for the range [0, 0].
        low, high = (np.where(is_zero, 0, level - zero) for level in (qmin, qmax))
        levels = _Levels(np.where(is_zero, np.float32(1), scale), low, high)
        if (y := _emit_integer_form(op, node, x, levels)) is not None:
            return y
    minimum, maximum = limits or map(op.constant, attributes)
    return _emit_float_fake_quant(op, x, minimum, maximum, qmin, qmax)


def _emit_float_fake_quant(
    op: Builder, x: ir.Value, low: ir.Value, high: ir.Value, qmin: int, qmax: int
) -> ir.Value:
    width = op.Sub(high, low)
    scale = op.Div(width, qmax - qmin)
    # Nudge the range so that the zero point is an integer.
    zero = op.Clip(_emit_round_half_up(op, op.Sub(qmin, op.Div(low, scale))), qmin, qmax)
    low, high = (op.Mul(op.Sub(level, zero), scale) for level in (qmin, qmax))
    levels = op.Mul(op.Sub(op.Max(op.Min(x, high), low), low), op.Div(qmax - qmin, width))
    y = op.Add(op.Mul(_emit_round_half_up(op, levels), scale), low)
    return op.Where(op.Equal(width, 0), 0, y)


def _emit_round_half_up(op: Builder, x: ir.Value) -> ir.Value:
    return op.Floor(op.Add(x, 0.5))


@register_handler(*_QUANTIZE_AND_DEQUANTIZE_OPS)
def translate_quantize_and_dequantize(
    op: Builder, node: TfNode, x: ir.Value, low: ir.Value, high: ir.Value, *bits: ir.Value
) -> ir.Value:
    bit_count = _evaluate_input(node, 3) if bits else node.attr("num_bits")
    if bit_count is None:
        raise Untranslatable("its num_bits must be constant")
    is_signed, axis, is_given = map(node.attr, ("signed_input", "axis", "range_given"))
    qmax = 2 ** (int(bit_count) - is_signed) - 1
    qmin = -qmax - (not node.attr("narrow_range")) if is_signed else 0
    rank = 0 if axis < 0 and is_given else len(require_dims(x))
    shape = [] if axis < 0 else [-1] + [1] * (rank - axis - 1)
    reduced_axes = [index for index in range(rank) if index != axis]
    bounds = _evaluate_limits(node) if is_given else None
    if not is_given and (array := _evaluate_input(node, 0)) is not None and array.size:
        bounds = np.stack([array.min(tuple(reduced_axes)), array.max(tuple(reduced_axes))])
    if bounds is not None:
        minimum, maximum = (bound.reshape(shape) for bound in bounds)
        scale = np.maximum(minimum / qmin if qmin else 0, maximum / qmax)
        levels = _Levels(scale, np.full(scale.shape, qmin), np.full(scale.shape, qmax))
        if (y := _emit_integer_form(op, node, x, levels)) is not None:
            return y
    if is_given:
        low, high = op.Reshape(low, shape), op.Reshape(high, shape)
    else:
        low, high = (
            op.call(op_type, x, reduced_axes, keepdims=int(axis >= 0), noop_with_empty_axes=1)
            for op_type in ("ReduceMin", "ReduceMax")
        )
    step = op.Max(op.Div(high, qmax), op.Div(low, qmin) if qmin else 0, 0)
    quantized = op.Div(x, op.Where(op.Equal(step, 0), 1, step))
    quantized = op.Clip(quantized, qmin, qmax) if is_given else quantized
    is_half_up = node.attr("round_mode") == "HALF_UP"
    return op.Mul(_emit_round_half_up(op, quantized) if is_half_up else op.Round(quantized), step)


def _evaluate_input(node: TfNode, index: int) -> np.ndarray | None:
    return evaluate_tensor(node.operation.inputs[index], node.translator.values)


def _evaluate_limits(node: TfNode) -> np.ndarray | None:
    low, high = _evaluate_input(node, 1), _evaluate_input(node, 2)
    return None if low is None or high is None else np.stack([low, high])


def _emit_integer_form(op: Builder, node: TfNode, x: ir.Value, levels: _Levels) -> ir.Value | None:
    is_valid = np.isfinite(levels.scale) & (levels.scale >= np.finfo("float32").tiny)
    if not is_valid.all() or node.operation.outputs[0].dtype != "float32":
        return None
    # TensorFlow computes a weight, so that each tie is rounded as in the source.
    if (weight := evaluate_tensor(node.operation.outputs[0], node.translator.values)) is not None:
        return _emit_weight(op, weight, levels.scale)
    if levels.scale.size > 1 and node.operation.type in _FAKE_QUANT_OPS:
        return None  # No integer kernel takes such an activation, so keep TensorFlow's ties.
    return (
        _emit_activation(op, x, levels) if (levels.high - levels.low).max() <= _UINT8_MAX else None
    )


def _emit_weight(op: Builder, weight: np.ndarray, scale: np.ndarray) -> ir.Value:
    """Return `weight` as a constant whose encoding has the narrowest dtype that fits."""
    value, integers = op.constant(weight), np.rint(weight / scale)
    if weight.ndim < 2 or not weight.size or not np.isfinite(integers).all():
        return value
    axes = tuple(np.flatnonzero(np.array((1,) * (weight.ndim - scale.ndim) + scale.shape) == 1))
    minimum = integers.min(axes, keepdims=True).reshape(scale.shape)
    for dtype, offset in (("int8", 0), ("uint8", minimum), ("int16", 0), ("uint16", minimum)):
        stored, limits = integers - offset, np.iinfo(dtype)
        if limits.min <= stored.min() and stored.max() <= limits.max:
            offsets = [Step("Add", offset)] if np.any(offset) else []
            steps = Step("Cast", weight.dtype), *offsets, Step("Mul", scale)
            return set_encoding(value, WeightEncoding(stored.astype(dtype), steps))
    return value


def _emit_activation(op: Builder, x: ir.Value, levels: _Levels) -> ir.Value:
    """Quantize to uint8, which has integer kernels on every CPU."""
    scale, low, high = levels
    if scale.size == 1:
        scale, low, high = (array.reshape(()) for array in levels)
    if (high - low).min() < _UINT8_MAX:
        minimum, maximum = (np.asarray(level * scale, "float32") for level in (low, high))
        x = op.Max(op.Min(x, maximum), minimum) if scale.ndim else op.Clip(x, minimum, maximum)
    shape, axis = ((-1,), -scale.ndim) if scale.ndim else ((), None)
    zero_point = op.constant((-low).reshape(shape), ir.DataType.UINT8)
    parameters = create_trained_scale(op, scale.reshape(shape)), zero_point
    return op.DequantizeLinear(op.QuantizeLinear(x, *parameters, axis=axis), *parameters, axis=axis)
