"""Clip(a x + b, 0, h) / h = HardSigmoid(x; a / h, b / h).

x HardSigmoid(x; 1/6, 1/2) = HardSwish(x). onnxruntime fuses both ops into the preceding Conv.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attribute, get_input, get_producer, is_float32
from cnnx.passes.matchers.activation import get_clip_bounds
from cnnx.passes.matchers.arithmetic import collect_factors, is_nearly_equal, match_affine_chain
from cnnx.passes.rewriting import Rule


def _match_hard_sigmoid(value: ir.Value, factor: float) -> tuple[ir.Value, float, float] | None:
    """Return (x, alpha, beta) if `factor * value` is HardSigmoid(x; alpha, beta)."""
    if (node := get_producer(value, "HardSigmoid")) and is_nearly_equal(factor, 1):
        alpha, beta = get_attribute(node, "alpha", 0.2), get_attribute(node, "beta", 0.5)
        return get_input(node, 0), alpha, beta
    node = get_producer(value, "Clip")
    low, high = get_clip_bounds(node) if node else (None, None)
    if node is None or not high or high < 0 or low != 0:
        return None
    x, scale, shift = match_affine_chain(get_input(node, 0), scalars_only=True)
    if not is_nearly_equal(factor * high, 1) or x is node.inputs[0]:
        return None
    return x, scale.item() / high, shift.item() / high


def _fuse_hard_swish(op: Builder, node: ir.Node) -> ir.Value | None:
    coefficient, tensors = collect_factors(node)
    if not is_float32(node.outputs[0]) or len(tensors) > 2:
        return None
    for index, tensor in enumerate(tensors):
        if (match := _match_hard_sigmoid(tensor, coefficient)) is None:
            continue
        (x, alpha, beta), others = match, tensors[:index] + tensors[index + 1 :]
        if others == [x] and is_nearly_equal(alpha, 1 / 6) and is_nearly_equal(beta, 0.5):
            return op.HardSwish(x)
        if get_producer(tensor, "Clip"):
            result = op.HardSigmoid(x, alpha=alpha, beta=beta)
            return op.Mul(others[0], result) if others else result
    return None


RULE = Rule(("Mul", "Div", "Clip"), _fuse_hard_swish)
