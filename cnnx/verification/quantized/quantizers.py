"""Find the nodes that round a graph's activations to integers.

Such a node is a QuantizeLinear, or a Round where opset 18's QuantizeLinear does not apply: for 16
bits, and for scales that are computed at run time.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_constant, get_optional_input, get_producer, get_scalar
from cnnx.quantization_parameters import QuantizationParameters

_QUANTIZED_TYPES = (ir.DataType.UINT8, ir.DataType.INT8)
_INT16_SPAN = 65535


def find_activation_quantizers(model: ir.Model) -> list[ir.Node]:
    """Return the quantizers of the main graph and of its loop bodies, in execution order."""
    return [
        node
        for outer in model.graph
        for node in _get_loop_body(outer) or [outer]
        if _is_8bit_quantizer(node) or _is_16bit_quantizer(node) or _is_dynamic_quantizer(node)
    ]


def _get_loop_body(node: ir.Node) -> ir.Graph | None:
    return node.attributes["body"].as_graph() if node.op_type == "Loop" else None


def _is_8bit_quantizer(node: ir.Node) -> bool:
    if node.op_type != "QuantizeLinear" or get_constant(node.inputs[0]) is not None:
        return False
    scale, zero_point = ([*map(get_constant, node.inputs[1:]), np.uint8(0)])[:2]
    if scale is None or zero_point is None or scale.size != 1:
        return False
    return ir.DataType.from_numpy(zero_point.dtype) in _QUANTIZED_TYPES


def _get_rounded_producer(node: ir.Node, op_type: str) -> ir.Node | None:
    """Return the `op_type` node whose result `node` rounds, in any layout."""
    if node.op_type != "Round":
        return None
    while (layout_node := get_producer(node.inputs[0], "Transpose", "Reshape")) is not None:
        node = layout_node
    return get_producer(node.inputs[0], op_type)


def _is_16bit_quantizer(node: ir.Node) -> bool:
    """Match Round(Clip(x, low, low + 65535))."""
    if (clip := _get_rounded_producer(node, "Clip")) is None:
        return False
    low, high = (get_scalar(get_optional_input(clip, index)) for index in (1, 2))
    return low is not None and high == low + _INT16_SPAN


def _is_dynamic_quantizer(node: ir.Node) -> bool:
    """Match Round(x / Max(range, tiny))."""
    division = _get_rounded_producer(node, "Div")
    maximum = division and get_producer(division.inputs[1], "Max")
    return maximum is not None and get_scalar(maximum.inputs[-1]) == np.finfo("float32").tiny


def get_unrounded_value(
    node: ir.Node, inputs: list[Any]
) -> tuple[np.ndarray, QuantizationParameters]:
    """Return what the quantizer `node` rounds, in LSB, and its parameters."""
    if node.op_type == "Round":
        return inputs[0], QuantizationParameters(np.ones((), "float32"), np.zeros((), "int16"))
    x, scale, zero_point = [*inputs, np.zeros((), "uint8")][:3]
    parameters = QuantizationParameters(scale.reshape(()), zero_point.reshape(()))
    limits = np.iinfo(zero_point.dtype)
    return parameters.to_quantized_units(x).clip(limits.min, limits.max), parameters


def expose_quantizers(model: ir.Model) -> list[str]:
    """Make each quantizer's result a graph output, stacked if in a loop; return their names."""
    loops = {body: node for node in model.graph if (body := _get_loop_body(node)) is not None}
    names = []
    for node in find_activation_quantizers(model):
        value = node.outputs[0]
        if node.graph is not None and (loop := loops.get(node.graph)) is not None:
            node.graph.outputs.append(Builder(node.graph, []).Identity(value))
            loop.resize_outputs(len(loop.outputs) + 1)
            stacked = loop.outputs[-1]
            stacked.name, stacked.type = f"{value.name}/iterations", value.type
            value = stacked
        if not value.is_graph_output():
            model.graph.outputs.append(value)
        names.append(str(value.name))
    return names
