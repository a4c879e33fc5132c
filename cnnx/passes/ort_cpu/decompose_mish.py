"""Tanh(Softplus(x)) = n / (n + 2), where n = e (e + 2) and e = Exp(x), as in Mish.

onnxruntime's Softplus is not vectorized. The formula has no subtraction, so small results keep
their precision.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_input, is_float32, sole_producer
from cnnx.passes.rewriting import Rule

_MAX_INPUT = 20.0  # Clipping prevents overflow of n. Above 20, the result is 1 even in float64.


def _build_ratio(op: Builder, x: ir.Value) -> ir.Value:
    e = op.Exp(op.Clip(x, None, _MAX_INPUT))
    n = op.Mul(e, op.Add(e, 2))
    return op.Div(n, op.Add(n, 2))


def _decompose_tanh_softplus(op: Builder, tanh: ir.Node) -> ir.Value | None:
    node = sole_producer(tanh.inputs[0], "Softplus")
    return _build_ratio(op, get_input(node, 0)) if node and is_float32(tanh.outputs[0]) else None


def _decompose_mish(op: Builder, mish: ir.Node) -> ir.Value | None:
    x = get_input(mish, 0)
    return op.Mul(x, _build_ratio(op, x)) if is_float32(x) else None


RULES = [Rule(("Tanh",), _decompose_tanh_softplus), Rule(("Mish",), _decompose_mish)]
