"""Equivalent forms for the patterns that OpenCV or OpenVINO reject or miscompute."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import (
    get_attribute,
    get_attributes,
    get_constant,
    get_dims,
    get_input,
    get_optional_input,
    get_producer,
    get_scalar,
)
from cnnx.passes.guards.editing import find_nodes, rebuild_node, replace_nodes
from cnnx.passes.ort_cuda.expand_recurrence import has_default_activations
from cnnx.passes.rewriting import Rule

_SWAP = [0, 2, 1, 3]


def _rescale_hard_sigmoid(op: Builder, node: ir.Node) -> ir.Value | None:
    """OpenCV takes any product with HardSigmoid(x, alpha=1/6) for the HardSwish of x."""
    alpha = get_attribute(node, "alpha", 0.2)
    if abs(alpha - 1 / 6) > 1e-4:
        return None
    return op.HardSigmoid(
        op.Mul(node.inputs[0], 0.5), **get_attributes(node) | {"alpha": 2 * alpha}
    )


def _expand_channel_shuffle(op: Builder, node: ir.Node) -> ir.Value | None:
    """OpenVINO miscomputes a Conv after a shuffle by Gather, but recognizes the usual three ops."""
    x, order = get_input(node, 0), get_constant(node.inputs[1])
    shape = get_dims(x) or ()
    if order is None or get_attribute(node, "axis") != 1 or shape[1:2] != order.shape:
        return None
    if len(order) < 4 or order[1] < 2 or len(order) % order[1]:
        return None
    sizes = [len(order) // int(order[1]), int(order[1])]
    if (order != np.arange(len(order)).reshape(sizes).T.ravel()).any():
        return None
    is_static = all(isinstance(size, int) for size in shape[1:])
    y = op.Transpose(op.Reshape(x, [0, *sizes, -1]), perm=_SWAP)
    return op.Reshape(y, [0, *shape[1:]] if is_static else op.Shape(x))


def normalize_recurrent_nodes(model: ir.Model) -> int:
    """OpenCV 4 cannot parse `activations`, and reads a GRU only as PyTorch exports it."""
    nodes = [n for n in find_nodes(model, "LSTM", "GRU", "RNN") if has_default_activations(n)]
    for node in nodes:
        node.attributes.pop("activations", None)
    grus = [n for n in nodes if n.op_type == "GRU" and get_dims(get_input(n, 2))]
    replace_nodes([node for node in grus if not get_attribute(node, "layout")], _rebuild_gru)
    return len(grus)


def _rebuild_gru(op: Builder, node: ir.Node) -> list[ir.Value]:
    direction_count, _, unit_count = map(int, get_dims(get_input(node, 2)) or ())
    x, inputs = get_input(node, 0), [get_optional_input(node, index) for index in range(6)]
    expand = get_producer(inputs[5], "Expand")  # Other passes rewrite the nodes of its shape.
    if inputs[5] is None or (expand and get_scalar(expand.inputs[0]) == 0):
        shape = op.Concat([direction_count], op.Gather(op.Shape(x), [1]), [unit_count], axis=0)
        inputs[5] = op.Expand(op.constant(0, x.dtype), shape)
    sequence, *final_states = rebuild_node(op, node, inputs)
    # OpenCV 4 concatenates the directions along the last axis.
    if direction_count > 1 and not all(map(_merges_directions, node.outputs[0].consumers())):
        merged = op.Reshape(
            op.Transpose(sequence, perm=_SWAP), [0, 0, direction_count * unit_count]
        )
        sequence = op.Transpose(op.Reshape(merged, [0, 0, direction_count, unit_count]), perm=_SWAP)
    return [sequence, *final_states]


def _merges_directions(node: ir.Node) -> bool:
    is_reshaped = all(successor.op_type == "Reshape" for successor in node.successors())
    return is_reshaped and list(get_attribute(node, "perm", ())) == _SWAP


RULES = [Rule(("HardSigmoid",), _rescale_hard_sigmoid), Rule(("Gather",), _expand_channel_shuffle)]
