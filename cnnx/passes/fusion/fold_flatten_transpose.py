"""Flatten(Transpose(x)) W = Flatten(x) W', where W' permutes the rows of the constant W."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attribute, get_constant, get_dims, get_input, get_producer
from cnnx.passes.fusion.fold_affine import has_constant_matrix
from cnnx.passes.rewriting import Rule


def _fold_flatten_transpose(op: Builder, node: ir.Node) -> ir.Value | None:
    flatten = get_producer(node.inputs[0], "Reshape")
    transpose = flatten and get_producer(flatten.inputs[0], "Transpose")
    weights = get_constant(node.inputs[1])
    if flatten is None or transpose is None or weights is None or not has_constant_matrix(node):
        return None
    dims, flat = get_dims(transpose.outputs[0]) or (), get_dims(flatten.outputs[0]) or ()
    order, axis = get_attribute(transpose, "perm", []), len(flat) - 1
    merged = [size for size in dims[axis:] if isinstance(size, int)]
    if axis < 1 or dims[:axis] != flat[:axis] or list(order[:axis]) != list(range(axis)):
        return None
    if not merged or len(merged) != len(dims) - axis or np.prod(merged) != len(weights):
        return None
    rows = np.arange(len(weights)).reshape(merged).transpose(np.argsort(order[axis:])).ravel()
    x = op.Reshape(get_input(transpose, 0), [0] * axis + [len(weights)])
    return op.call(node.op_type, x, weights[rows], *node.inputs[2:])


RULE = Rule(("MatMul", "Gemm"), _fold_flatten_transpose)
