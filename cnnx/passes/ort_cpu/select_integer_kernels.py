"""Give a layer with fake-quantized inputs and weights the form that runs on an integer kernel.

onnxruntime fuses DequantizeLinear, a Conv or a matrix product, and QuantizeLinear. A Conv's bias
must then be rounded to int32. A Gemm's bias becomes an Add, and stays exact.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import clone_node
from cnnx.graphs.trained_quantization import MAX_BIAS_ERROR, find_dequantizer, get_scale, is_trained
from cnnx.graphs.values import (
    get_attributes,
    get_constant,
    get_input,
    get_optional_input,
    get_scalar,
    sole_producer,
)
from cnnx.graphs.weight_encoding import WeightEncoding, get_encoding
from cnnx.passes.matchers.activation import get_clip_bounds
from cnnx.passes.rewriting import Rule

_UINT8_MAX = 255
_MAX_BIAS = 2**30  # The other half of the int32 range is for the sum of the products.


def _select_integer_conv(op: Builder, quantizer: ir.Node, max_weight: int) -> ir.Value | None:
    """Q(Clip(y, a, b)) = Clip(Q(y), Q(a), Q(b)), so that nothing separates a Conv from Q."""
    if not is_trained(quantizer) or (output_scale := get_scale(quantizer)).ndim:
        return None
    y, bounds = get_input(quantizer, 0), np.array([-np.inf, np.inf])
    while clamp := sole_producer(y, "Relu", "Clip"):
        limits = (0, np.inf) if clamp.op_type == "Relu" else get_clip_bounds(clamp)
        if None in limits:
            return None
        y, bounds = get_input(clamp, 0), np.array(limits, "float64").clip(*bounds)
    conv = sole_producer(y, "Conv")
    operands = None if conv is None else _match_operands(conv, channel_axis=0)
    if conv is None or operands is None:
        return None
    input_scale, integers, scales = operands
    bias = get_constant(conv.inputs[2]) if get_optional_input(conv, 2) else np.zeros(len(scales))
    bias_scales = input_scale * scales
    if bias is None or not (abs(bias) < _MAX_BIAS * bias_scales).all():
        return None
    if bias.any() and bias_scales.max() / 2 > MAX_BIAS_ERROR * output_scale:
        return None
    if (kernel := _build_kernel(op, integers, scales, 0, max_weight)) is None:
        return None
    rounded = _build_dequantizer(op, np.rint(bias / bias_scales).astype("int32"), bias_scales, 0, 0)
    y = op.Conv(conv.inputs[0], kernel, rounded, **get_attributes(conv))
    y = clone_node(op, quantizer, {get_input(quantizer, 0): y})
    low, high = (np.rint(bounds / output_scale) + get_scalar(quantizer.inputs[2])).clip(
        0, _UINT8_MAX
    )
    return y if (low, high) == (0, _UINT8_MAX) else op.Clip(y, low, high)


def _select_integer_product(op: Builder, node: ir.Node, max_weight: int) -> ir.Value | None:
    operands = None if node.attributes else _match_operands(node, channel_axis=1)
    if operands is None or operands[1].ndim != 2:
        return None
    if (kernel := _build_kernel(op, *operands[1:], 1, max_weight)) is None:
        return None
    if node.op_type == "MatMul":
        return op.MatMul(node.inputs[0], kernel)
    y, bias = op.Gemm(node.inputs[0], kernel), get_optional_input(node, 2)
    return y if bias is None else op.Add(y, bias)


def _match_operands(
    node: ir.Node, channel_axis: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return the input's scale, and the weights as integers with a scale for each channel."""
    source, encoding = find_dequantizer(get_input(node, 0)), get_encoding(node.inputs[1])
    if source is None or not is_trained(source) or get_scale(source).ndim or encoding is None:
        return None
    weights = get_constant(node.inputs[1])
    assert weights is not None
    if encoding.stored.itemsize > 1 or weights.ndim < 2:
        return None
    # The product of the encoding's factors, which include those of a folded BatchNorm.
    steps = tuple(s for s in encoding.steps if s.op_type not in ("Add", "Sub"))
    factors = abs(WeightEncoding(np.ones_like(encoding.stored), steps).decode_array())
    axes = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
    scales = factors.max(axes, keepdims=True)
    scales = np.where(scales > 0, scales, scales.max())
    with np.errstate(all="ignore"):
        integers = np.rint(weights / scales)
        is_exact = np.allclose(integers * scales, weights, rtol=2**-20, atol=0)
    return (get_scale(source), integers, scales.ravel()) if is_exact else None


def _build_kernel(
    op: Builder, integers: np.ndarray, scales: np.ndarray, axis: int, max_weight: int
) -> ir.Value | None:
    """Use int8 only up to `max_weight`; the uint8 kernels are slower, but never saturate."""
    if abs(integers).max() <= max_weight:
        dtype, zero_point = "int8", 0
    else:
        dtype, zero_point = "uint8", -min(integers.min(), 0)
    if integers.max() + zero_point > _UINT8_MAX or zero_point > _UINT8_MAX:
        return None  # The kernels require one zero point for all channels.
    return _build_dequantizer(op, (integers + zero_point).astype(dtype), scales, zero_point, axis)


def _build_dequantizer(
    op: Builder, integers: np.ndarray, scales: np.ndarray, zero_point: int, axis: int
) -> ir.Value:
    if (scales == scales[0]).all():
        return op.DequantizeLinear(integers, scales[0], np.array(zero_point, integers.dtype))
    zero_points = np.full(len(scales), zero_point, integers.dtype)
    return op.DequantizeLinear(integers, scales, zero_points, axis=axis)


def create_rules(max_weight: int) -> list[Rule]:
    return [
        Rule(("QuantizeLinear",), partial(_select_integer_conv, max_weight=max_weight)),
        Rule(("Gemm", "MatMul"), partial(_select_integer_product, max_weight=max_weight)),
    ]
