"""Write the activations that are not fused into a Conv with Max, Min and Tanh.

On WebAssembly, a Relu, Clip or LeakyRelu that runs in place branches on each element, and is twenty
times slower than Max. Tanh is faster than Sigmoid, with the same absolute error.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import (
    get_attribute,
    get_dims,
    get_input,
    get_optional_input,
    is_float32,
    sole_producer,
)
from cnnx.passes.rewriting import Rule


def _is_fused(x: ir.Value) -> bool:
    """onnxruntime fuses an activation into a Conv, also across a residual Add."""
    if add := sole_producer(x, "Add"):
        has_equal_shapes = get_dims(get_input(add, 0)) == get_dims(get_input(add, 1))
        return has_equal_shapes and any(sole_producer(term, "Conv") for term in add.inputs)
    return sole_producer(x, "Conv") is not None


def _vectorize_clamp(op: Builder, node: ir.Node) -> ir.Value | None:
    x = get_input(node, 0)
    if not is_float32(x) or _is_fused(x):
        return None
    if node.op_type == "Relu":
        return op.Max(x, 0)
    if node.op_type == "LeakyRelu":
        alpha = get_attribute(node, "alpha", 0.01)
        return op.Max(x, op.Mul(x, alpha)) if 0 < alpha < 1 else None
    low, high = get_optional_input(node, 1), get_optional_input(node, 2)
    y = x if low is None else op.Max(x, low)
    return y if high is None else op.Min(y, high)


def _vectorize_prelu(op: Builder, node: ir.Node) -> ir.Value | None:
    x = get_input(node, 0)
    return op.Add(op.Max(x, 0), op.Mul(op.Min(x, 0), node.inputs[1])) if is_float32(x) else None


def _vectorize_swish(op: Builder, mul: ir.Node) -> ir.Value | None:
    """x Sigmoid(x) = h + h Tanh(h), where h = x / 2."""
    for x, factor in (mul.inputs, mul.inputs[::-1]):
        sigmoid = sole_producer(factor, "Sigmoid")
        if sigmoid and sigmoid.inputs[0] is x and is_float32(mul.outputs[0]):
            half = op.Mul(x, 0.5)
            return op.Add(op.Mul(half, op.Tanh(half)), half)
    return None


RULES = [
    Rule(("Relu", "Clip", "LeakyRelu"), _vectorize_clamp),
    Rule(("PRelu",), _vectorize_prelu),
    Rule(("Mul",), _vectorize_swish),
]
