"""Identify the QuantizeLinear and DequantizeLinear nodes that translate fake quantization."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_traits import QUANTIZATION_OPS
from cnnx.graphs.values import get_constant, get_input, get_producer

# An integer Conv rounds its bias to int32. This limits the effect, in steps of its output.
MAX_BIAS_ERROR = 1 / 16
QUOTIENT_ERROR = 4 * 255 * 2.0**-23  # The float32 rounding error of x / scale, in steps.
_KEY = "cnnx.is_trained_scale"  # In the scale's `Tensor.meta`, which a rebuilt node keeps.


def create_trained_scale(op: Builder, scale: np.ndarray) -> ir.Value:
    value = op.constant(scale)
    assert value.const_value is not None
    value.const_value.meta[_KEY] = True
    return value


def is_trained(node: ir.Node) -> bool:
    tensor = get_input(node, 1).const_value if node.op_type in QUANTIZATION_OPS else None
    return tensor is not None and _KEY in tensor.meta


def find_trained_nodes(model: ir.Model, op_type: str) -> list[ir.Node]:
    return [n for n in model.graph.all_nodes() if n.op_type == op_type and is_trained(n)]


def get_scale(node: ir.Node) -> np.ndarray:
    scale = get_constant(node.inputs[1])
    assert scale is not None
    return scale


def find_dequantizer(value: ir.Value) -> ir.Node | None:
    """Return the DequantizeLinear whose output `value` selects or rearranges."""
    selecting_ops = ("Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
    while node := get_producer(value, *selecting_ops):
        value = get_input(node, 0)
    return get_producer(value, "DequantizeLinear")
