"""Handlers for slices, gathers and searches."""

from typing import Any

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.graphs.values import get_integers
from cnnx.translate.dtype_mapping import COMPLEX_AWARE_OPS
from cnnx.translate.handlers.elementwise import emit_where
from cnnx.translate.handlers.shapes import INT64, emit_dim, emit_vector, to_int64_vector
from cnnx.translate.registry import TfNode, register_handler, require_constant, require_dims

COMPLEX_AWARE_OPS.add("StridedSlice")


@register_handler("StridedSlice")
def translate_strided_slice(
    op: Builder, node: TfNode, x: ir.Value, begin: ir.Value, end: ir.Value, strides: ir.Value
) -> ir.Value:
    steps = require_constant(strides, "strides").tolist()

    def has_bit(mask: str, index: int) -> bool:
        return bool(node.attr(f"{mask}_mask") >> index & 1)

    def get_bound(bounds: ir.Value, index: int) -> Any:
        constant = get_integers(bounds)
        return op.Gather(op.cast(bounds, INT64), [index]) if constant is None else constant[index]

    is_new = [has_bit("new_axis", i) and not has_bit("ellipsis", i) for i in range(len(steps))]
    real_rank = len(require_dims(x)) - node.operation.inputs[0].dtype.is_complex
    slices = []
    gathers: list[tuple[int, Any]] = []
    inserted: list[int] = []
    axis = 0
    for index, step in enumerate(steps):
        if has_bit("ellipsis", index):
            axis += real_rank - (len(steps) - 1 - sum(is_new))
        elif is_new[index]:
            inserted.append(axis - len(gathers) + len(inserted))
        else:
            if has_bit("shrink_axis", index):
                gathers.append((axis, get_bound(begin, index)))
            elif not (has_bit("begin", index) and has_bit("end", index) and step == 1):
                origin, limit = (0, INT64_MAX) if step > 0 else (-1, -INT64_MAX)
                first = origin if has_bit("begin", index) else get_bound(begin, index)
                last = limit if has_bit("end", index) else get_bound(end, index)
                if step < 0 and not has_bit("begin", index):
                    last = _bound_reversed_slice(op, first, last, emit_dim(op, x, axis))
                slices.append((first, last, axis, step))
            axis += 1
    if slices:
        x = op.Slice(x, *(emit_vector(op, *column) for column in zip(*slices, strict=True)))
    for axis, position in reversed(gathers):
        x = op.Gather(x, position if isinstance(position, int) else op.Squeeze(position), axis=axis)
    return op.Unsqueeze(x, inserted) if inserted else x


def _bound_reversed_slice(op: Builder, first: Any, last: Any, size: ir.Value) -> Any:
    """Return the end bound: TensorFlow's slice is empty if `first < -size`, but ONNX's is not."""
    static_size = get_integers(size)
    if isinstance(first, int) and first >= -1:
        return last
    if isinstance(first, int) and static_size is not None:
        return last if first >= -static_size[0] else 0
    return op.Where(op.Less(first, op.Neg(size)), op.constant([0]), last)


@register_handler("Slice")
def translate_slice(
    op: Builder, node: TfNode, x: ir.Value, begin: ir.Value, size: ir.Value
) -> ir.Value:
    begin, size = to_int64_vector(op, begin), to_int64_vector(op, size)
    starts, sizes = get_integers(begin), get_integers(size)
    if starts is not None and sizes is not None:
        ends = [INT64_MAX if n < 0 else start + n for start, n in zip(starts, sizes, strict=True)]
        return op.Slice(x, begin, ends, list(range(len(starts))))
    return op.Slice(x, begin, op.Where(op.Less(size, 0), INT64_MAX, op.Add(begin, size)))


@register_handler("Gather", "GatherV2", "ResourceGather")
def translate_gather(
    op: Builder, node: TfNode, x: ir.Value, indices: ir.Value, *axis: ir.Value
) -> ir.Value:
    batch = node.attr("batch_dims", 0)
    if batch < 0:
        batch += len(require_dims(indices))
    x_axis = require_constant(axis[0], "axis").item() if axis else batch
    if not batch:
        indices = indices if indices.dtype == ir.DataType.INT32 else op.cast(indices, INT64)
        return op.Gather(x, indices, axis=x_axis)
    # GatherND indexes the axis after the batch axes, so transpose the gather axis there and back.
    x_rank, id_rank = len(require_dims(x)), len(require_dims(indices)) - batch
    x_axis %= x_rank
    between = list(range(batch, x_axis))
    if between:
        x = op.Transpose(x, perm=[*range(batch), x_axis, *between, *range(x_axis + 1, x_rank)])
    y = op.GatherND(x, op.Unsqueeze(op.cast(indices, INT64), [-1]), batch_dims=batch)
    if not between:
        return y
    after = range(x_axis + id_rank, x_rank - 1 + id_rank)
    order = [*range(batch), *(a + id_rank for a in between), *range(batch, batch + id_rank), *after]
    return op.Transpose(y, perm=order)


@register_handler("GatherNd", "ResourceGatherNd")
def translate_gather_nd(op: Builder, node: TfNode, x: ir.Value, indices: ir.Value) -> ir.Value:
    return op.GatherND(x, op.cast(indices, INT64))


@register_handler("OneHot")
def translate_one_hot(
    op: Builder, node: TfNode, indices: ir.Value, depth: ir.Value, on: ir.Value, off: ir.Value
) -> ir.Value:
    # Use a comparison, since ONNX's OneHot counts a negative index from the end.
    out_rank = len(require_dims(indices)) + 1
    axis = node.attr("axis") % out_rank
    classes = op.Reshape(op.Range(0, op.cast(depth, INT64), 1), [-1] + [1] * (out_rank - 1 - axis))
    return emit_where(op, op.Equal(op.Unsqueeze(op.cast(indices, INT64), [axis]), classes), on, off)


@register_handler("Roll")
def translate_roll(
    op: Builder, node: TfNode, x: ir.Value, shifts: ir.Value, axes: ir.Value
) -> ir.Value:
    shifts = to_int64_vector(op, shifts)
    for index, axis in enumerate(require_constant(axes, "axes").ravel().tolist()):
        start = op.Mod(op.Neg(op.Gather(shifts, [index])), op.Max(emit_dim(op, x, axis), 1))
        tail = op.Slice(x, start, [INT64_MAX], [axis])
        x = op.Concat(tail, op.Slice(x, [0], start, [axis]), axis=axis)
    return x


@register_handler("ReverseSequence")
def translate_reverse_sequence(
    op: Builder, node: TfNode, x: ir.Value, lengths: ir.Value
) -> ir.Value:
    def align_to_axis(vector: ir.Value, axis: int) -> ir.Value:
        return op.Reshape(vector, [-1] + [1] * (len(require_dims(x)) - 1 - axis))

    time_axis = node.attr("seq_dim")
    steps = align_to_axis(op.Range(0, op.Squeeze(emit_dim(op, x, time_axis)), 1), time_axis)
    lengths = align_to_axis(op.cast(lengths, INT64), node.attr("batch_dim"))
    mirrored = op.Sub(op.Sub(lengths, 1), steps)
    order = op.Where(op.Less(mirrored, 0), steps, mirrored)
    return op.GatherElements(x, op.Expand(order, op.Shape(x)), axis=time_axis)


def _count_true(op: Builder, node: TfNode, flags: ir.Value) -> ir.Value:
    return op.ReduceSum(op.cast(flags, node.dtype), [-1], keepdims=0)


@register_handler("Bucketize")
def translate_bucketize(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    if x.dtype != ir.DataType.FLOAT:
        x = op.cast(x, ir.DataType.DOUBLE)
    # Not(Less) puts NaN in the last bucket; GreaterOrEqual would not.
    return _count_true(op, node, op.Not(op.Less(op.Unsqueeze(x, [-1]), node.attr("boundaries"))))


@register_handler("LowerBound", "UpperBound")
def translate_search_sorted(op: Builder, node: TfNode, keys: ir.Value, x: ir.Value) -> ir.Value:
    compare = op.Less if node.type == "LowerBound" else op.LessOrEqual
    return _count_true(op, node, compare(op.Unsqueeze(keys, [1]), op.Unsqueeze(x, [2])))
