"""Handlers for Dequantize, and for the rounding of a Cast to an 8-bit float."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.weight_encoding import (
    Step,
    WeightEncoding,
    is_weight_shape,
    list_dtype_values,
    set_encoding,
)
from cnnx.translate.constant_evaluation import evaluate_tensor
from cnnx.translate.registry import TfNode, register_handler, require_dims


@register_handler("Dequantize")
def translate_dequantize(
    op: Builder, node: TfNode, x: ir.Value, low: ir.Value, high: ir.Value
) -> ir.Value:
    assert x.dtype is not None
    limits, axis = np.iinfo(x.dtype.numpy()), node.attr("axis", -1)
    shape = [] if axis < 0 else [-1] + [1] * (len(require_dims(x)) - axis - 1)
    x, low, high = op.cast(x, ir.DataType.FLOAT), op.Reshape(low, shape), op.Reshape(high, shape)
    if node.attr("mode") == "SCALED":
        scale = op.Div(high, limits.max)
        if limits.min:
            scale = op.Max(scale, op.Div(low, limits.min + node.attr("narrow_range", False)))
        return op.Mul(x, scale)
    scale = op.Div(op.Sub(high, low), limits.max - limits.min)
    if node.attr("mode") == "MIN_FIRST":  # The minimum is rounded to a multiple of the scale.
        low = op.Where(op.Equal(scale, 0), low, _emit_rounded_minimum(op, node, low, scale, shape))
    return op.Add(op.Mul(op.Sub(x, limits.min) if limits.min else x, scale), low)


def _emit_rounded_minimum(
    op: Builder, node: TfNode, low: ir.Value, scale: ir.Value, shape: list[int]
) -> ir.Value:
    """Round half away from zero. A symmetric range is a tie, so constants round in float32."""
    minimum, maximum = (
        evaluate_tensor(t, node.translator.values) for t in node.operation.inputs[1:]
    )
    if minimum is None or maximum is None:
        ratio = op.Div(low, scale)
        return op.Mul(op.Mul(op.Sign(ratio), op.Floor(op.Add(op.Abs(ratio), 0.5))), scale)
    step_count = 256.0 ** node.operation.inputs[0].dtype.size - 1
    step = ((maximum - minimum).astype("float64") / step_count).astype("float32")
    steps = (minimum / np.where(step == 0, 1, step)).astype("float64")
    return op.Mul(np.trunc(steps + np.copysign(0.5, steps)).reshape(shape), scale)


def emit_float8_rounding(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    """Round the float32 `x` to the output dtype of `node`, which the default opset lacks."""
    dtype = node.operation.outputs[0].dtype.as_numpy_dtype
    weight = evaluate_tensor(node.operation.outputs[0], node.translator.values)
    if weight is not None:
        value = op.constant(weight, ir.DataType.FLOAT)
        lookup = Step("Lookup", list_dtype_values(weight.dtype).astype("float32"))
        encoding = WeightEncoding(weight.view("uint8"), (lookup,))
        return set_encoding(value, encoding) if is_weight_shape(weight.shape) else value
    info = ml_dtypes.finfo(dtype)
    # Next to a power of two, both exponents give the same result, so Log is accurate enough.
    magnitude = op.Max(op.Abs(x), float(info.smallest_normal))
    step = op.Pow(2.0, op.Sub(op.Floor(op.Div(op.Log(magnitude), np.log(2))), info.nmant))
    y = op.Mul(op.Round(op.Div(x, step)), step)
    overflow = op.Mul(x, float(np.float32(np.inf).astype(dtype)))  # NaN if `dtype` has no infinity.
    return op.Where(op.LessOrEqual(op.Abs(y), float(info.max)), y, overflow)
