"""Relu(x) - a Relu(-x) = PRelu(x, a), for a constant a."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_dims, get_input, sole_producer
from cnnx.passes.matchers.arithmetic import match_affine
from cnnx.passes.rewriting import Rule


def _fuse_prelu(op: Builder, add: ir.Node) -> ir.Value | None:
    positive, mul = sole_producer(add.inputs[0], "Relu"), sole_producer(add.inputs[1], "Mul")
    step = mul and match_affine(mul)
    negative = step and sole_producer(step.base, "Relu")
    neg = negative and sole_producer(negative.inputs[0], "Neg")
    if not positive or not step or not neg or neg.inputs[0] is not positive.inputs[0]:
        return None
    x = get_input(positive, 0)
    shape = get_dims(x)
    return op.PRelu(x, -step.scale) if shape and shape == get_dims(add.outputs[0]) else None


RULE = Rule(("Add",), _fuse_prelu)
