"""Keep integer arithmetic exact.

onnxruntime reduces integers in float64, which rounds above 2**53 and saturates where TensorFlow
wraps around. Its Div crashes the process on the minimum integer divided by -1.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder, generate_name
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.values import (
    get_attribute,
    get_constant,
    get_dims,
    get_input,
    get_integers,
    get_optional_input,
    get_producer,
    get_rank,
    is_float,
)
from cnnx.passes.guards.editing import find_nodes, find_tainted_values, replace_nodes

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
# The outputs of these ops are counts or indices, for any input.
_INDEX_OPS = ("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression")


def guard_integer_reductions(model: ir.Model) -> None:
    nodes = find_nodes(model, "ReduceSum", "ReduceMean", "ReduceProd")
    nodes = [node for node in _select_unbounded_nodes(model, nodes) if _get_axes(node)]
    replace_nodes(nodes, _rewrite_reduction)


def guard_integer_divisions(model: ir.Model) -> None:
    """x / y = (x / 1) * -1, where y is -1"""

    def rewrite_node(op: Builder, node: ir.Node) -> ir.Value:
        x, y = get_input(node, 0), get_input(node, 1)
        sign = op.Where(op.Equal(y, -1), y, 1)
        return op.Mul(op.Div(x, op.Mul(y, sign)), sign)

    nodes = _select_unbounded_nodes(model, find_nodes(model, "Div"))
    nodes = [node for node in nodes if -1 in (get_integers(node.inputs[1]) or [-1])]
    replace_nodes(nodes, rewrite_node)


def _select_unbounded_nodes(model: ir.Model, nodes: list[ir.Node]) -> list[ir.Node]:
    """Return the `nodes` whose first input is an integer tensor that is not a size or count."""

    def is_source(value: ir.Value) -> bool:
        if (array := get_constant(value)) is not None:
            return bool(((array > np.iinfo("int32").max) & (array != INT64_MAX)).any())
        cast = get_producer(value, "Cast")
        return value.is_graph_input() or bool(cast and is_float(get_input(cast, 0)))

    def can_taint(value: ir.Value) -> bool:
        is_integer = value.dtype is not None and value.dtype.is_integer()
        return is_integer and not get_producer(value, *_INDEX_OPS)

    nodes = [node for node in nodes if get_input(node, 0).dtype in (_INT32, _INT64)]
    unbounded = find_tainted_values(model, is_source, can_taint) if nodes else set()
    return [node for node in nodes if node.inputs[0] in unbounded]


def _get_axes(node: ir.Node) -> list[int]:
    """Return the reduced axes, or [] if they are not constant or the input rank is unknown."""
    rank, axes_input = get_rank(get_input(node, 0)) or 0, get_optional_input(node, 1)
    axes = range(rank) if axes_input is None else get_integers(axes_input) or ()
    return sorted({axis % rank for axis in axes}) if rank else []


def _rewrite_reduction(op: Builder, node: ir.Node) -> ir.Value:
    x, axes = get_input(node, 0), _get_axes(node)
    result = op.cast(x, _INT64)
    if node.op_type != "ReduceProd" and x.dtype == _INT32:  # Exact up to 2**22 terms.
        result = op.ReduceSum(result, axes)
    else:
        build_reduction = _build_product if node.op_type == "ReduceProd" else _build_sum
        for axis in axes:
            result = build_reduction(op, result, axis)
    if node.op_type == "ReduceMean":
        result = op.Div(result, op.Max(op.ReduceProd(op.Gather(op.Shape(x), axes)), 1))
    result = op.cast(result, x.dtype)
    return result if get_attribute(node, "keepdims", 1) else op.Squeeze(result, axes)


def _prepend_identity(op: Builder, x: ir.Value, axis: int, value: int) -> ir.Value:
    """Prepend the identity element `value` along `axis`, so that the axis is never empty."""
    return op.Pad(x, [int(index == axis) for index in range(2 * (get_rank(x) or 0))], value)


def _build_sum(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    return op.Gather(op.CumSum(_prepend_identity(op, x, axis, 0), axis), [-1], axis=axis)


def _build_product(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    ones = op.Gather(_prepend_identity(op, x, axis, 1), [0], axis=axis)
    index = ir.val(generate_name(), _INT64, ir.Shape([]))
    condition = ir.val(generate_name(), ir.DataType.BOOL, ir.Shape([]))
    product = ir.val(generate_name(), _INT64, ones.shape)
    body = ir.Graph([index, condition, product], [], nodes=[], name="body")
    body_op = Builder(body, op.layers)
    factor = body_op.Gather(x, body_op.Unsqueeze(index, [0]), axis=axis)
    body.outputs.extend([body_op.Identity(condition), body_op.Mul(product, factor)])
    result = op.Loop(op.Gather(op.Shape(x), axis), True, ones, body=body)
    result.type = ones.type
    refine_shape(result, get_dims(ones))
    return result
