"""Remove no-op nodes. Constants must match exactly: `x + 1e-8` is not a no-op."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_constant, get_dims, get_input, get_integers
from cnnx.passes.rewriting import Rule


def _remove_identity(op: Builder, node: ir.Node) -> ir.Value | None:
    x, y = get_input(node, 0), node.outputs[0]
    producer = x.producer()
    is_local = producer is not None and producer.graph is node.graph and not x.is_graph_output()
    return x if x.dtype == y.dtype and (is_local or not y.is_graph_output()) else None


def _remove_identity_reshape(op: Builder, node: ir.Node) -> ir.Value | None:
    shape = get_dims(get_input(node, 0))
    is_identity = shape is not None and "" not in shape and shape == get_dims(node.outputs[0])
    return node.inputs[0] if is_identity else None


def _remove_identity_arithmetic(op: Builder, node: ir.Node) -> ir.Value | None:
    neutral = 0 if node.op_type in ("Add", "Sub") else 1
    for index in (0, 1) if node.op_type in ("Add", "Mul") else (0,):
        x, other = get_input(node, index), get_constant(node.inputs[1 - index])
        shape = get_dims(x)
        if other is not None and shape == get_dims(node.outputs[0]) and (other == neutral).all():
            return None if shape is None else x
    return None


def _remove_empty_pad(op: Builder, node: ir.Node) -> ir.Value | None:
    pads = get_integers(node.inputs[1])
    return get_input(node, 0) if pads is not None and not any(pads) else None


def _remove_unary_concat(op: Builder, node: ir.Node) -> ir.Value | None:
    return get_input(node, 0) if len(node.inputs) == 1 else None


def _remove_identity_transpose(op: Builder, node: ir.Node) -> ir.Value | None:
    order = node.attributes.get_ints("perm")
    return node.inputs[0] if order and list(order) == sorted(order) else None


RULES = [
    Rule(("Transpose",), _remove_identity_transpose),
    Rule(("Identity", "Cast"), _remove_identity),
    Rule(("Reshape", "Expand", "Tile"), _remove_identity_reshape),
    Rule(("Add", "Sub", "Mul", "Div"), _remove_identity_arithmetic),
    Rule(("Pad",), _remove_empty_pad),
    Rule(("Concat",), _remove_unary_concat),
]
