"""Handlers for ragged and sparse tensors, which TensorFlow represents by dense components."""

from typing import Any

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.graphs.values import get_integers, get_rank, is_float
from cnnx.translate.handlers.shapes import INT64, ValuePair, emit_dim, emit_vector, to_int64_vector
from cnnx.translate.registry import TfNode, Untranslatable, register_handler, require_dims


def _emit_indices(op: Builder, count: ir.Value) -> ir.Value:
    return op.Range(0, op.Squeeze(count), 1)


def _count_ids(op: Builder, ids: ir.Value, count: ir.Value) -> ir.Value:
    """Return how often each integer below `count` occurs in `ids`, which are not negative."""
    zeros, ones = op.Expand(op.constant(0), op.Add(count, 1)), op.Expand(1, op.Shape(ids))
    counts = op.ScatterElements(zeros, op.Min(ids, count), ones, reduction="add")
    return op.Slice(counts, [0], [-1])


def _lengths_to_splits(op: Builder, lengths: ir.Value) -> ir.Value:
    return op.CumSum(emit_vector(op, 0, lengths), 0)


def _get_row_bounds(op: Builder, splits: ir.Value) -> ValuePair:
    return op.Slice(splits, [0], [-1]), op.Slice(splits, [1], [INT64_MAX])


def _locate_values(op: Builder, splits: ir.Value) -> ValuePair:
    """Return the row of each value, and its index within that row."""
    value_count = op.Gather(splits, [-1])
    rows = op.CumSum(_count_ids(op, _get_row_bounds(op, splits)[1], value_count), 0)
    return rows, op.Sub(_emit_indices(op, value_count), op.Gather(splits, rows))


def _read_partitions(
    op: Builder, node: TfNode, values: ir.Value, partitions: tuple[ir.Value, ...]
) -> list[ir.Value]:
    """Return the row splits of each ragged axis."""
    all_splits, row_count = [], emit_dim(op, values, 0)
    for kind, partition in zip(node.attr("row_partition_types"), partitions, strict=True):
        partition = to_int64_vector(op, partition)
        if kind == b"FIRST_DIM_SIZE":
            row_count = partition
        elif kind == b"VALUE_ROWIDS":
            all_splits.append(_lengths_to_splits(op, _count_ids(op, partition, row_count)))
            row_count = op.Shape(partition)
        elif kind == b"ROW_SPLITS":
            all_splits.append(partition)
            row_count = op.Gather(partition, [-1])
        else:
            raise Untranslatable(f"the row partition type {kind.decode()} is unsupported")
    return all_splits


def _select_size(op: Builder, shape: ir.Value, axis: int, default: ir.Value) -> ir.Value:
    """Return `shape[axis]`, or `default` if that is negative or `shape` is a scalar."""
    if get_rank(shape) == 0:
        return default
    if (sizes := get_integers(shape)) is not None:
        return default if sizes[axis] < 0 else op.constant([sizes[axis]])
    size = op.Gather(op.cast(shape, INT64), [axis])
    return op.Where(op.Less(size, 0), default, size)


@register_handler("RaggedTensorToTensor")
def translate_ragged_to_tensor(
    op: Builder,
    node: TfNode,
    shape: ir.Value,
    values: ir.Value,
    default: ir.Value,
    *partitions: ir.Value,
) -> ir.Value:
    """Gather each element. Padding reads an appended empty row, and finally `default`."""
    all_splits = _read_partitions(op, node, values, partitions)
    row_count = op.Sub(op.Shape(all_splits[0]), 1)
    indices = op.Min(_emit_indices(op, _select_size(op, shape, 0, row_count)), row_count)
    for axis, splits in enumerate(all_splits, 1):
        value_count = op.Gather(splits, [-1])
        starts, limits = _get_row_bounds(op, emit_vector(op, splits, value_count))
        width = _select_size(op, shape, axis, op.ReduceMax(op.Sub(limits, starts)))
        rows = op.Unsqueeze(indices, [-1])
        indices = op.Add(op.Gather(starts, rows), _emit_indices(op, width))
        indices = op.Where(op.Less(indices, op.Gather(limits, rows)), indices, value_count)
    padding = op.Expand(default, emit_vector(op, 1, op.Shape(values, start=1)))
    return op.Gather(op.Concat(op.Slice(values, [0], value_count), padding, axis=0), indices)


@register_handler("RaggedRange")
def translate_ragged_range(op: Builder, node: TfNode, *bounds: ir.Value) -> list[Any]:
    shape = op.Shape(op.Add(op.Add(op.Reshape(bounds[0], [-1]), bounds[1]), bounds[2]))
    starts, limits, deltas = (op.Expand(x, shape) for x in bounds)
    distances = op.Sub(limits, starts)
    if is_float(starts):
        lengths = op.Ceil(op.Div(distances, deltas))
    else:
        lengths = op.Div(op.Add(distances, op.Sub(deltas, op.Sign(deltas))), deltas)
    splits = _lengths_to_splits(op, op.Max(op.cast(lengths, INT64), 0))
    rows, columns = _locate_values(op, splits)
    offsets = op.Mul(op.cast(columns, starts.dtype), op.Gather(deltas, rows))
    return [op.cast(splits, node.dtype), op.Add(op.Gather(starts, rows), offsets)]


@register_handler("RaggedGather")
def translate_ragged_gather(op: Builder, node: TfNode, *inputs: ir.Value) -> list[Any]:
    *all_splits, values, indices = inputs
    results = []
    for axis in range(1, len(require_dims(indices))):  # The axes of `indices` become uniform rows.
        row_count = op.ReduceProd(op.Shape(indices, end=axis))
        results.append(op.Mul(_emit_indices(op, op.Add(row_count, 1)), emit_dim(op, indices, axis)))
    indices = to_int64_vector(op, indices)
    for splits in all_splits:
        bounds = _get_row_bounds(op, op.cast(splits, INT64))
        starts, limits = (op.Gather(x, indices) for x in bounds)
        results.append(_lengths_to_splits(op, op.Sub(limits, starts)))
        rows, columns = _locate_values(op, results[-1])
        indices = op.Add(op.Gather(starts, rows), columns)
    return [*(op.cast(splits, node.dtype) for splits in results), op.Gather(values, indices)]


@register_handler("RaggedTensorToSparse")
def translate_ragged_to_sparse(op: Builder, node: TfNode, *inputs: ir.Value) -> list[Any]:
    *all_splits, values = inputs
    sizes = [op.Sub(op.Shape(all_splits[0]), 1)]
    coordinates = [_emit_indices(op, sizes[0])]
    all_splits = [op.cast(splits, INT64) for splits in all_splits]
    for axis in range(1, len(require_dims(values))):
        row_count = op.Add(op.ReduceProd(op.Shape(values, end=axis)), 1)
        all_splits.append(op.Mul(_emit_indices(op, row_count), emit_dim(op, values, axis)))
    for splits in all_splits:
        rows, columns = _locate_values(op, splits)
        coordinates = [*(op.Gather(x, rows) for x in coordinates), columns]
        sizes.append(op.Add(op.ReduceMax(emit_vector(op, columns, -1)), 1))
    shape = emit_vector(op, *sizes[: len(inputs)], op.Shape(values, start=1))
    indices = op.Concat(*(op.Unsqueeze(x, [1]) for x in coordinates), axis=1)
    return [indices, op.Reshape(values, [-1]), shape]


@register_handler("SparseToDense")
def translate_sparse_to_dense(
    op: Builder,
    node: TfNode,
    indices: ir.Value,
    shape: ir.Value,
    values: ir.Value,
    default: ir.Value,
) -> ir.Value:
    indices = op.cast(indices, INT64)
    if len(require_dims(indices)) < 2:
        indices = op.Unsqueeze(to_int64_vector(op, indices), [1])
    updates = op.Expand(values, emit_dim(op, indices, 0))
    return op.ScatterND(op.Expand(default, to_int64_vector(op, shape)), indices, updates)
