"""onnxruntime's Gather copies only the first string of each slice, so gather single strings."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attribute, get_input, get_rank
from cnnx.passes.guards.editing import find_nodes, rebuild_node, replace_nodes


def guard_string_gathers(model: ir.Model) -> None:
    replace_nodes(filter(_gathers_string_slices, find_nodes(model, "Gather")), _gather_elements)


def _gathers_string_slices(node: ir.Node) -> bool:
    x = get_input(node, 0)
    last_axes = -1, (get_rank(x) or 0) - 1
    return x.dtype == ir.DataType.STRING and get_attribute(node, "axis", 0) not in last_axes


def _gather_elements(op: Builder, node: ir.Node) -> ir.Value:
    x = get_input(node, 0)
    offsets = op.Reshape(op.Range(0, op.Size(x), 1), op.Shape(x), allowzero=1)
    (selected,) = rebuild_node(op, node, [offsets, node.inputs[1]])
    return op.Gather(op.Reshape(x, [-1]), selected)
