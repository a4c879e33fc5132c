"""Handlers for scatters, and for the segment reductions and counts that lower to scatters."""

from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_rank, is_float
from cnnx.translate.handlers.elementwise import emit_where
from cnnx.translate.handlers.shapes import INT64, emit_dim, emit_vector, to_int64_vector
from cnnx.translate.registry import TfNode, Untranslatable, register_handler, require_dims

_REDUCTIONS = {"Add": "add", "Sub": "add", "Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}


def _emit_scatter(
    op: Builder, x: ir.Value, indices: ir.Value, updates: ir.Value, reduction: str
) -> ir.Value:
    """Emulate ScatterND with `reduction`; onnxruntime's has a data race on duplicate indices."""
    *outer, depth = require_dims(indices)
    if not isinstance(depth, int):
        raise Untranslatable("the last axis of its indices must have a static size")
    indices = op.Flatten(op.cast(indices, INT64), axis=len(outer))
    rows = op.Gather(indices, [0], axis=1)
    for axis in range(1, depth):
        rows = op.Add(op.Mul(rows, emit_dim(op, x, axis)), op.Gather(indices, [axis], axis=1))
    updates = op.Flatten(updates, axis=len(outer))
    rows = op.Expand(rows, op.Shape(updates))
    y = op.ScatterElements(op.Flatten(x, axis=depth), rows, updates, reduction=reduction)
    return op.Reshape(y, op.Shape(x), allowzero=1)


@register_handler("ScatterNd")
def translate_scatter_nd(
    op: Builder, node: TfNode, indices: ir.Value, updates: ir.Value, shape: ir.Value
) -> ir.Value:
    if node.dtype == ir.DataType.BOOL:  # onnxruntime has no scatter reduction for booleans.
        updates = op.cast(updates, ir.DataType.INT32)
    zeros = op.Expand(op.constant(0, updates.dtype), to_int64_vector(op, shape))
    return op.cast(_emit_scatter(op, zeros, indices, updates, "add"), node.dtype)


@register_handler(*(f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub", "Max", "Min")))
def translate_tensor_scatter(
    op: Builder, node: TfNode, x: ir.Value, indices: ir.Value, updates: ir.Value
) -> ir.Value:
    kind = node.type.removeprefix("TensorScatter")
    if kind == "Update":
        return op.ScatterND(x, op.cast(indices, INT64), updates)
    updates = op.Neg(updates) if kind == "Sub" else updates
    return _emit_scatter(op, x, indices, updates, _REDUCTIONS[kind])


@register_handler("XlaDynamicUpdateSlice")
def translate_dynamic_update_slice(
    op: Builder, node: TfNode, x: ir.Value, update: ir.Value, start: ir.Value
) -> ir.Value:
    margin = op.Sub(op.Shape(x), op.Shape(update))
    before = op.Min(op.Max(to_int64_vector(op, start), 0), margin)
    pads = emit_vector(op, before, op.Sub(margin, before))
    return emit_where(op, op.Pad(op.Expand(True, op.Shape(update)), pads), op.Pad(update, pads), x)


def _reduce_by_id(
    op: Builder, x: ir.Value, ids: ir.Value, count: ir.Value, kind: str, is_sorted: bool = False
) -> ir.Value:
    """Reduce `x` by `ids`. Ids outside [0, count) go to an extra segment, which is dropped."""
    assert x.dtype is not None
    ids, count = op.cast(ids, INT64), op.Squeeze(to_int64_vector(op, count))
    ids = op.Where(op.Less(ids, 0), count, op.Min(ids, count))
    limits: Any = (np.finfo if x.dtype.is_floating_point() else np.iinfo)(x.dtype.numpy())
    # An unsorted maximum starts from the lowest finite value, and a sorted one from -inf.
    low, high = (-np.inf, np.inf) if is_sorted and is_float(x) else (limits.min, limits.max)
    initial = op.constant({"Sum": 0, "Prod": 1, "Max": low, "Min": high}[kind], x.dtype)
    shape = emit_vector(op, op.Add(count, 1), op.Shape(x, start=len(require_dims(ids))))
    y = _emit_scatter(op, op.Expand(initial, shape), op.Unsqueeze(ids, [-1]), x, _REDUCTIONS[kind])
    return op.Slice(y, [0], [-1], [0])


@register_handler(*(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Max", "Min")))
def translate_unsorted_segment(
    op: Builder, node: TfNode, x: ir.Value, ids: ir.Value, count: ir.Value
) -> ir.Value:
    return _reduce_by_id(op, x, ids, count, node.type.removeprefix("UnsortedSegment"))


@register_handler(*(f"Segment{kind}" for kind in ("Sum", "Prod", "Max", "Min", "Mean")))
def translate_segment(
    op: Builder, node: TfNode, x: ir.Value, ids: ir.Value, *extra: ir.Value
) -> Any:
    kind = node.type.removesuffix("WithNumSegments").rpartition("Segment")[2]
    count = extra[0] if extra else op.Add(op.ReduceMax(op.Concat(ids, [-1], axis=0)), 1)
    y = _reduce_by_id(op, x, ids, count, kind if kind in _REDUCTIONS else "Sum", is_sorted=True)
    if kind in ("Sum", "Prod"):
        return y
    sizes = _reduce_by_id(op, op.Expand(op.constant(1, x.dtype), op.Shape(ids)), ids, count, "Sum")
    sizes = op.Reshape(sizes, [-1] + [1] * (len(require_dims(x)) - 1))
    if kind in _REDUCTIONS:
        return op.Where(op.Equal(sizes, 0), 0, y)
    sizes = op.Max(sizes, 1)
    return op.Div(y, sizes if kind == "Mean" else op.Sqrt(sizes))


@register_handler(
    *(f"SparseSegment{k}{n}" for k in ("Sum", "Mean", "SqrtN") for n in ("", "WithNumSegments"))
)
def translate_sparse_segment(
    op: Builder, node: TfNode, x: ir.Value, rows: ir.Value, *extra: ir.Value
) -> Any:
    return translate_segment(op, node, op.Gather(x, rows), *extra)


@register_handler("Bincount", "DenseBincount")
def translate_bincount(
    op: Builder, node: TfNode, ids: ir.Value, size: ir.Value, weights: ir.Value
) -> ir.Value:
    if 0 in require_dims(weights):
        weights = op.Expand(op.constant(1, node.dtype), op.Shape(ids))
    ids, size = op.cast(ids, INT64), to_int64_vector(op, size)
    shape = size
    if node.type == "DenseBincount" and get_rank(ids) == 2:  # Each row has separate bins.
        shape = emit_vector(op, emit_dim(op, ids, 0), size)
        row = op.Unsqueeze(op.Range(0, op.Squeeze(emit_dim(op, ids, 0)), 1), [1])
        ids = op.Where(op.Less(ids, size), op.Add(ids, op.Mul(row, size)), -1)
    counts = _reduce_by_id(op, weights, ids, op.ReduceProd(shape), "Sum")
    counts = op.Reshape(counts, shape, allowzero=1)
    return op.Min(counts, 1) if node.attr("binary_output") else counts
