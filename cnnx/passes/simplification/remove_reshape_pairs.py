"""Reshape(f(Reshape(x))) = f(x), where f works on each row and the Reshapes only regroup rows.

Keras flattens the leading axes around a Dense layer, and Keras 2 around a LayerNormalization.
"""

import math

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attributes, get_constant, get_dims, get_producer, sole_producer
from cnnx.passes.fusion.fold_affine import has_constant_matrix
from cnnx.passes.rewriting import Rule


def _remove_reshape_pairs(op: Builder, reshape: ir.Node) -> ir.Value | None:
    node = sole_producer(reshape.inputs[0], "MatMul", "LayerNormalization")
    regroup = node and get_producer(node.inputs[0], "Reshape")
    if node is None or regroup is None or len(node.outputs) > 1 or not (x := regroup.inputs[0]):
        return None
    rows = get_dims(regroup.outputs[0])
    x_dims, inner, y_dims = get_dims(x), get_dims(node.outputs[0]), get_dims(reshape.outputs[0])
    if not x_dims or not rows or not inner or not y_dims or "" in x_dims:
        return None
    if node.op_type == "MatMul":
        is_valid = x_dims[-1] == rows[-1] and y_dims == (*x_dims[:-1], inner[-1])
        return op.MatMul(x, node.inputs[1]) if is_valid and has_constant_matrix(node) else None
    row = rows[node.attributes.get_int("axis", -1) :]
    weights = [get_constant(value) for value in node.inputs[1:]]
    if x_dims != y_dims or any(array is None or array.shape != row for array in weights):
        return None
    for count in range(1, len(x_dims) + 1):
        sizes = [size for size in x_dims[-count:] if isinstance(size, int)]
        if len(sizes) == count and math.prod(sizes) == math.prod(map(int, row)):
            reshaped = [array.reshape(sizes) for array in weights if array is not None]
            return op.LayerNormalization(x, *reshaped, **get_attributes(node) | {"axis": -count})
    return None


RULE = Rule(("Reshape",), _remove_reshape_pairs)
