"""Rewrite any expression of x/2 (1 + erf(x / sqrt 2)) as the pattern that onnxruntime fuses."""

import math

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_input, sole_producer
from cnnx.passes.matchers.arithmetic import collect_factors, is_nearly_equal, match_affine_chain
from cnnx.passes.rewriting import Rule


def _canonicalize_gelu(op: Builder, node: ir.Node) -> ir.Value | None:
    coefficient, tensors = collect_factors(node)
    for x, factor in (tensors, tensors[::-1]) if len(tensors) == 2 else ():
        outer = match_affine_chain(factor, scalars_only=True)
        if (erf := sole_producer(outer.base, "Erf")) is None:
            continue
        inner = match_affine_chain(get_input(erf, 0), scalars_only=True)
        sign = math.copysign(1, inner.scale.item())  # erf is odd, and TensorFlow uses erfc(-u).
        if (
            inner.base is x
            and inner.shift == 0
            and is_nearly_equal(sign * inner.scale, math.sqrt(0.5))
            and is_nearly_equal(coefficient * outer.shift, 0.5)
            and is_nearly_equal(sign * coefficient * outer.scale, 0.5)
        ):
            return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1)), 0.5)
    return None


RULE = Rule(("Mul", "Div"), _canonicalize_gelu)
