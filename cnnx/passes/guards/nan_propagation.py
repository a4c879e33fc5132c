"""Propagate NaN through the maximum and minimum kernels, which drop it.

Clip(x, 0, 0) is a flag: NaN where x is, and 0 elsewhere. Sums of flags are added to the result.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attributes, get_constant, get_input, get_producer, is_float
from cnnx.passes.guards.editing import find_nodes, find_tainted_values, rebuild_node, replace_nodes
from cnnx.passes.layout.op_rules import skip_elementwise_ops

# These ops return NaN for some inputs that are not NaN.
_PARTIAL_FUNCTIONS = ["Div", "Reciprocal", "Log", "Sqrt", "Pow", "Mod", "Asin", "Acos", "Acosh"]
_PARTIAL_FUNCTIONS += ["Atanh", "ReduceMean"]
_MAX_SCANNED_ELEMENTS = 1 << 16  # A NaN in a larger constant is a weight, and fails verification.


def guard_nan_reductions(model: ir.Model) -> None:
    nodes = find_nodes(model, "ReduceMax", "ReduceMin", "GlobalMaxPool")
    scatters = find_nodes(model, "ScatterElements")
    nodes += [n for n in scatters if n.attributes.get_string("reduction") in ("max", "min")]
    replace_nodes(select_nan_consumers(model, nodes), _rewrite_reduction)


def select_nan_consumers(model: ir.Model, nodes: list[ir.Node]) -> list[ir.Node]:
    """Return the `nodes` that have an input that can contain NaN."""

    def is_source(value: ir.Value) -> bool:
        if (array := get_constant(value)) is not None:
            return array.size <= _MAX_SCANNED_ELEMENTS and bool(np.isnan(array).any())
        return value.is_graph_input() or get_producer(value, *_PARTIAL_FUNCTIONS) is not None

    tainted = find_tainted_values(model, is_source, is_float) if nodes else set()
    return [node for node in nodes if not tainted.isdisjoint(node.inputs)]


def build_nan_flags(op: Builder, x: ir.Value | None) -> ir.Value:
    return op.Clip(x, 0, 0)


def _rewrite_reduction(op: Builder, node: ir.Node) -> ir.Value:
    x, *operands = node.inputs
    if node.op_type == "GlobalMaxPool":  # Both global pools support onnxruntime's blocked layout.
        # Without the Relu, terms near both limits of float32 could sum to NaN.
        is_feature_map = get_producer(skip_elementwise_ops(get_input(node, 0)), "Conv") is not None
        flags = build_nan_flags(op, op.GlobalAveragePool(x if is_feature_map else op.Relu(x)))
    elif node.op_type == "ScatterElements":
        attributes = get_attributes(node) | {"reduction": "add"}
        indices, updates = operands
        x_flags, update_flags = build_nan_flags(op, x), build_nan_flags(op, updates)
        flags = op.ScatterElements(x_flags, indices, update_flags, **attributes)
    else:
        flags = op.ReduceSum(build_nan_flags(op, x), *operands, **get_attributes(node))
    return op.Add(*rebuild_node(op, node), flags)
