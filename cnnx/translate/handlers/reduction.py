"""Handlers for reductions, cumulative ops and top-k."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_integers
from cnnx.passes.legalize_dtypes import promote_integer
from cnnx.translate.handlers.shapes import emit_dim, to_int64_vector
from cnnx.translate.registry import TfNode, register_handler, require_constant, require_dims
from cnnx.translate.tf2onnx_fallback import translate_with_tf2onnx

_INT32 = ir.DataType.INT32
_REDUCTIONS = {
    "Sum": "ReduceSum",
    "Mean": "ReduceMean",
    "Prod": "ReduceProd",
    "Max": "ReduceMax",
    "Min": "ReduceMin",
    "All": "ReduceMin",
    "Any": "ReduceMax",
    "EuclideanNorm": "ReduceL2",
}


@register_handler(*_REDUCTIONS)
def translate_reduction(op: Builder, node: TfNode, x: ir.Value, axes: ir.Value) -> ir.Value:
    if get_integers(axes) == []:
        return op.Abs(x) if node.type == "EuclideanNorm" else x
    is_logical = node.type in ("All", "Any")
    result = op.call(
        _REDUCTIONS[node.type],
        op.cast(x, _INT32) if is_logical else promote_integer(op, x),
        to_int64_vector(op, axes),
        keepdims=node.attr("keep_dims"),
        noop_with_empty_axes=1 if get_integers(axes) is None else None,
    )
    if node.type in ("Max", "Min") and result.dtype != node.dtype:
        # An empty reduction returns a limit of the promoted dtype, so clip it to the output dtype.
        limits = np.iinfo(node.dtype.numpy())
        result = op.Clip(result, limits.min, limits.max)
    return op.Greater(result, 0) if is_logical else op.cast(result, node.dtype)


@register_handler("L2Loss")
def translate_l2_loss(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    return op.Mul(op.ReduceSumSquare(x, keepdims=0), 0.5)


@register_handler("ArgMax", "ArgMin")
def translate_arg_min_max(op: Builder, node: TfNode, x: ir.Value, axis: ir.Value) -> ir.Value:
    if x.dtype == ir.DataType.BOOL:
        x = op.cast(x, _INT32)
    index = op.call(node.type, x, axis=require_constant(axis, "axis").item(), keepdims=0)
    return op.cast(index, node.dtype)


@register_handler("Cumsum")
def translate_cumsum(op: Builder, node: TfNode, x: ir.Value, axis: ir.Value) -> ir.Value:
    attributes = {name: node.attr(name) for name in ("exclusive", "reverse")}
    return op.cast(op.CumSum(promote_integer(op, x), axis, **attributes), node.dtype)


@register_handler("Cumprod")
def translate_cumprod(op: Builder, node: TfNode, x: ir.Value, axis: ir.Value) -> ir.Value:
    """Slice tf2onnx's result, which has one element for an exclusive product of an empty `x`."""
    (result,) = translate_with_tf2onnx(op, node, x, axis)
    index = require_constant(axis, "axis").item()
    if isinstance(size := require_dims(x)[index], int) and size:
        return result
    return op.Slice(result, [0], emit_dim(op, x, index), [index])


@register_handler("TopKV2")
def translate_top_k(op: Builder, node: TfNode, x: ir.Value, k: ir.Value) -> list[ir.Value]:
    values, indices = op.TopK(x, to_int64_vector(op, k), axis=-1, outputs=2)
    return [values, op.cast(indices, node.get_output_dtype(1))]
