"""Handlers for identity, shape and data-movement ops, and helpers that emit shape vectors."""

from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.symbolic_shapes import get_symbolic_value
from cnnx.graphs.values import get_constant, get_integers, get_rank, get_scalar
from cnnx.translate.dtype_mapping import COMPLEX_AWARE_OPS
from cnnx.translate.handlers.strings import require_text
from cnnx.translate.registry import TfNode, register_handler, require_constant, require_dims

type ValuePair = tuple[ir.Value, ir.Value]
INT64 = ir.DataType.INT64
COMPLEX_AWARE_OPS.update(("Const", "Identity", "ReadVariableOp", "StopGradient", "Shape", "Cast"))


def to_int64_vector(op: Builder, value: ir.Value) -> ir.Value:
    if (array := get_constant(value)) is not None:
        return op.constant(array.ravel(), INT64)
    value = op.cast(value, INT64)
    return value if get_rank(value) == 1 else op.Reshape(value, [-1])


def emit_vector(op: Builder, *parts: Any) -> ir.Value:
    """Concatenate `parts`, which are numbers, lists or values, into an int64 vector."""
    values = [p if isinstance(p, ir.Value) else op.constant(p, INT64) for p in parts]
    values = [to_int64_vector(op, value) for value in values]
    constants = [get_integers(value) for value in values]
    if all(numbers is not None for numbers in constants):
        return op.constant([n for numbers in constants for n in numbers or ()], INT64)
    return op.Concat(*(v for v, n in zip(values, constants, strict=True) if n != []), axis=0)


def emit_dim(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    """Return the size of `axis` as an int64 vector of length 1."""
    size = require_dims(x)[axis]
    axis %= len(require_dims(x))
    return op.constant([size]) if isinstance(size, int) else op.Shape(x, start=axis, end=axis + 1)


@register_handler("Const")
def translate_const(op: Builder, node: TfNode) -> ir.Value:
    array = tf.make_ndarray(node.operation.get_attr("value"))
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    return op.constant(require_text(array) if array.dtype.hasobject else array, node.dtype)


@register_handler("Identity", "IdentityN", "CheckNumerics", "CheckNumericsV2", "EnsureShape")
@register_handler("PreventGradient", "ReadVariableOp", "Snapshot", "StopGradient")
def translate_identity(op: Builder, node: TfNode, *inputs: ir.Value) -> tuple[ir.Value, ...]:
    return inputs


@register_handler("Shape", "ShapeN", "VariableShape")
def translate_shape(op: Builder, node: TfNode, *inputs: ir.Value) -> list[ir.Value]:
    end = -1 if node.operation.inputs[0].dtype.is_complex else None
    return [op.cast(op.Shape(x, end=end), node.dtype) for x in inputs]


@register_handler("Size")
def translate_size(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    return op.cast(op.ReduceProd(op.Shape(x), keepdims=0), node.dtype)


@register_handler("Rank")
def translate_rank(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    rank = get_rank(x)
    return op.cast(op.Size(op.Shape(x)) if rank is None else op.constant(rank), node.dtype)


@register_handler("Reshape")
def translate_reshape(op: Builder, node: TfNode, x: ir.Value, target: ir.Value) -> ir.Value:
    sizes = get_integers(target)
    # Without `allowzero`, a size of 0 copies the input's size; a dynamic size may be 0.
    allows_zero = sizes is None or 0 in sizes
    return op.Reshape(x, to_int64_vector(op, target), allowzero=1 if allows_zero else None)


@register_handler("ExpandDims")
def translate_expand_dims(op: Builder, node: TfNode, x: ir.Value, axis: ir.Value) -> ir.Value:
    return op.Unsqueeze(x, to_int64_vector(op, axis))


@register_handler("Squeeze")
def translate_squeeze(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    axes = node.attr("squeeze_dims")
    return op.Squeeze(x, sorted({axis % len(require_dims(x)) for axis in axes}) if axes else None)


@register_handler("Transpose")
def translate_transpose(op: Builder, node: TfNode, x: ir.Value, order: ir.Value) -> ir.Value:
    axes = require_constant(order, "permutation")
    return op.Transpose(x, perm=axes % len(axes)) if len(axes) > 1 else x


@register_handler("ConcatV2", "Concat")
def translate_concat(op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    axis, *parts = inputs if node.type == "Concat" else (inputs[-1], *inputs[:-1])
    return op.Concat(*parts, axis=require_constant(axis, "axis").item())


@register_handler("Pack")
def translate_pack(op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    axis = node.attr("axis")
    return op.Concat(*(op.Unsqueeze(x, [axis]) for x in inputs), axis=axis)


@register_handler("Unpack")
def translate_unpack(op: Builder, node: TfNode, x: ir.Value) -> list[ir.Value]:
    return [op.Gather(x, index, axis=node.attr("axis")) for index in range(node.attr("num"))]


@register_handler("Split")
def translate_split(op: Builder, node: TfNode, axis: ir.Value, x: ir.Value) -> list[ir.Value]:
    count = node.attr("num_split")
    return op.Split(x, axis=require_constant(axis, "axis").item(), num_outputs=count, outputs=count)


@register_handler("SplitV")
def translate_split_v(
    op: Builder, node: TfNode, x: ir.Value, sizes: ir.Value, axis: ir.Value
) -> list[Any]:
    split_axis, sizes = require_constant(axis, "axis").item(), to_int64_vector(op, sizes)
    if -1 in (get_integers(sizes) or [-1]):
        remainder = op.Sub(emit_dim(op, x, split_axis), op.ReduceSum(op.Max(sizes, 0)))
        sizes = op.Where(op.Less(sizes, 0), remainder, sizes)
    return op.Split(x, sizes, axis=split_axis, outputs=node.attr("num_split"))


@register_handler("Tile")
def translate_tile(op: Builder, node: TfNode, x: ir.Value, repeats: ir.Value) -> ir.Value:
    return op.Tile(x, to_int64_vector(op, repeats))


@register_handler("BroadcastTo")
def translate_broadcast_to(op: Builder, node: TfNode, x: ir.Value, target: ir.Value) -> ir.Value:
    """Refine Expand's output shape, since BroadcastTo always has exactly the shape `target`."""
    target = to_int64_vector(op, target)
    result = op.Expand(x, target)
    if (sizes := get_symbolic_value(target)) is not None:
        refine_shape(result, tuple(size.dim for size in sizes))
    return result


@register_handler("BroadcastArgs")
def translate_broadcast_args(op: Builder, node: TfNode, *shapes: ir.Value) -> ir.Value:
    first, second = (to_int64_vector(op, target) for target in shapes)
    return op.cast(op.Shape(op.Expand(op.Expand(False, first), second)), node.dtype)


@register_handler("Fill")
def translate_fill(op: Builder, node: TfNode, target: ir.Value, value: ir.Value) -> ir.Value:
    return op.Expand(value, to_int64_vector(op, target))


@register_handler("ZerosLike", "OnesLike")
def translate_fill_like(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    fill = "" if x.dtype == ir.DataType.STRING else node.type == "OnesLike"
    return op.Expand(op.constant(fill, x.dtype), op.Shape(x))


@register_handler("Range")
def translate_range(op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    return op.Range(*inputs)


@register_handler("ReverseV2")
def translate_reverse(op: Builder, node: TfNode, x: ir.Value, axes: ir.Value) -> ir.Value:
    indices = require_constant(axes, "axes").ravel().tolist()
    steps = [-1] * len(indices)
    return op.Slice(x, steps, [-INT64_MAX] * len(steps), indices, steps) if indices else x


def pad_axis_end(op: Builder, x: ir.Value, axis: int, amount: Any) -> ir.Value:
    """Append zeros to `axis` without Pad's `axes`, which onnxruntime's optimizer misreads."""
    shape = require_dims(x)
    pads = emit_vector(op, [0] * (len(shape) + axis), amount, [0] * (len(shape) - axis - 1))
    padded = op.Pad(x, pads)
    refine_shape(padded, (*shape[:axis], None, *shape[axis + 1 :]))
    return padded


def to_onnx_pads(op: Builder, paddings: ir.Value) -> ir.Value:
    """Convert a (begin, end) pair for each axis to all begin pads, followed by all end pads."""
    if (array := get_constant(paddings)) is not None:
        return op.constant(array.T.ravel(), INT64)
    return to_int64_vector(op, op.Transpose(paddings))


@register_handler("Pad", "PadV2")
def translate_pad(
    op: Builder, node: TfNode, x: ir.Value, paddings: ir.Value, *value: ir.Value
) -> ir.Value:
    if x.dtype == ir.DataType.STRING:  # onnxruntime has no Pad for strings, so pad their offsets.
        offsets = op.Reshape(op.Range(0, op.Size(x), 1), op.Shape(x), allowzero=1)
        strings = (op.Reshape(y, [-1]) for y in (x, *(value or [op.constant("", x.dtype)])))
        return op.Gather(
            op.Concat(*strings, axis=0), op.Pad(offsets, to_onnx_pads(op, paddings), -1)
        )
    fill = [operand for operand in value if get_scalar(operand) != 0]
    if x.dtype == ir.DataType.BOOL:  # onnxruntime has no Pad for booleans.
        numbers = (op.cast(operand, ir.DataType.INT32) for operand in (x, *fill))
        return op.cast(op.Pad(next(numbers), to_onnx_pads(op, paddings), *numbers), x.dtype)
    return op.Pad(x, to_onnx_pads(op, paddings), *fill)


@register_handler("MirrorPad")
def translate_mirror_pad(op: Builder, node: TfNode, x: ir.Value, paddings: ir.Value) -> ir.Value:
    if node.attr("mode") == "REFLECT":
        return op.Pad(x, to_onnx_pads(op, paddings), mode="reflect")
    constants = get_constant(paddings)
    if constants is not None and constants.max(initial=0) <= 1:
        return op.Pad(x, to_onnx_pads(op, paddings), mode="edge")
    for axis in range(len(require_dims(x))):
        if constants is not None and not constants[axis].any():
            continue
        pair = op.Gather(op.cast(paddings, INT64), axis)
        length = op.Squeeze(emit_dim(op, x, axis))
        index = op.Range(op.Neg(op.Gather(pair, 0)), op.Add(length, op.Gather(pair, 1)), 1)
        index = op.Max(index, op.Sub(-1, index))
        x = op.Gather(x, op.Min(index, op.Sub(op.Sub(op.Mul(length, 2), 1), index)), axis=axis)
    return x
