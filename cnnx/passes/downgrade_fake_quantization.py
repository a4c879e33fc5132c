"""Decompose the nodes of fake quantization that an old opset lacks into float arithmetic."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_traits import QUANTIZATION_OPS
from cnnx.graphs.trained_quantization import find_trained_nodes
from cnnx.graphs.values import get_attribute, get_constant, get_input, get_rank
from cnnx.passes.guards.editing import find_nodes, replace_nodes
from cnnx.passes.guards.fake_quantization import guard_requantization

_INTEGER_CLIP_SINCE, _PER_AXIS_SINCE = 12, 13
_T = ir.DataType


def downgrade_fake_quantization(model: ir.Model, opset: int) -> None:
    if opset >= _PER_AXIS_SINCE or not find_trained_nodes(model, "QuantizeLinear"):
        return
    nodes = find_nodes(model, *QUANTIZATION_OPS)
    replace_nodes((n for n in nodes if get_rank(get_input(n, 1))), _decompose_per_axis)
    clips = find_nodes(model, "Clip") if opset < _INTEGER_CLIP_SINCE else []
    replace_nodes((n for n in clips if n.outputs[0].dtype == _T.UINT8), _decompose_clip)
    guard_requantization(model)  # The decomposed weights are float.


def _decompose_per_axis(op: Builder, node: ir.Node) -> ir.Value:
    x = get_input(node, 0)
    rank = get_rank(x) or 0
    shape = [-1] + [1] * (rank - 1 - get_attribute(node, "axis", 1) % rank)
    scale, zero_point = (
        np.asarray(get_constant(v), "float32").reshape(shape) for v in node.inputs[1:]
    )
    if node.op_type == "DequantizeLinear":
        return op.Mul(op.Sub(op.cast(x, _T.FLOAT), zero_point), scale)
    return op.Cast(op.Clip(op.Add(op.Round(op.Div(x, scale)), zero_point), 0, 255), to=_T.UINT8)


def _decompose_clip(op: Builder, node: ir.Node) -> ir.Value:
    return op.Cast(op.Clip(*(x and op.cast(x, _T.FLOAT) for x in node.inputs)), to=_T.UINT8)
