"""MatMul(x, W) + b = Gemm(x, W, b), for a 2-D x and constant W and b."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_dims, get_input, get_rank, sole_producer
from cnnx.passes.fusion.fold_affine import has_constant_matrix
from cnnx.passes.matchers.arithmetic import match_affine, to_channel_vector
from cnnx.passes.rewriting import Rule


def _fuse_gemm(op: Builder, node: ir.Node) -> ir.Value | None:
    step = match_affine(node)
    product = step and sole_producer(step.base, "MatMul")
    if not step or not product or not has_constant_matrix(product) or get_rank(step.base) != 2:
        return None
    x, weights = get_input(product, 0), get_input(product, 1)
    bias = to_channel_vector(step.shift, 2, -1, int((get_dims(weights) or ())[1]))
    return None if bias is None else op.Gemm(x, weights, bias)


RULE = Rule(("Add",), _fuse_gemm)
