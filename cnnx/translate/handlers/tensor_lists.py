"""Handlers for tensor lists, which are represented as the stack of their elements."""

import onnx_ir as ir
import tensorflow as tf

from cnnx.graphs.builder import Builder
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.values import get_integers, get_rank
from cnnx.sources.variables import get_called_graph
from cnnx.translate.dtype_mapping import to_onnx_dtype
from cnnx.translate.handlers.shapes import INT64, emit_dim, emit_vector, pad_axis_end
from cnnx.translate.registry import TfNode, register_handler, require_dims


@register_handler("TensorListFromTensor", "TensorListStack")
def translate_list_stack(op: Builder, node: TfNode, items: ir.Value, _: ir.Value) -> ir.Value:
    return items


@register_handler("TensorListReserve")
def translate_list_reserve(op: Builder, node: TfNode, shape: ir.Value, count: ir.Value) -> ir.Value:
    """Unknown sizes in the element `shape` start as 1, and the first write expands them."""
    sizes = get_integers(shape) if get_rank(shape) == 1 else None
    if sizes is None:
        sizes = [-1] * (_find_element_rank(node.operation.outputs[0]) or 0)
    list_shape = emit_vector(op, count, [1 if size < 0 else size for size in sizes])
    dtype = to_onnx_dtype(node.attr("element_dtype"))
    return op.Expand(op.constant("" if dtype.is_string() else 0, dtype), list_shape)


def _find_element_rank(items: tf.Tensor) -> int | None:
    """Return the rank of the first element written to `items`, also inside a loop or a branch."""
    for consumer in items.consumers():
        if consumer.type == "TensorListSetItem":
            return consumer.inputs[2].shape.rank
        aliases = list(consumer.outputs) if consumer.type == "Identity" else []
        for name in {"body", "then_branch", "else_branch", "f"} & set(consumer.node_def.attr):
            # An If does not pass its condition to the branch, so align the inputs from the end.
            parameters = get_called_graph(consumer, name).inputs
            pairs = zip(consumer.inputs[::-1], parameters[::-1], strict=False)
            aliases += [inner for outer, inner in pairs if outer is items]
        for rank in map(_find_element_rank, aliases):
            if rank is not None:
                return rank
    return None


@register_handler("TensorListConcatV2")
def translate_list_concat(op: Builder, node: TfNode, items: ir.Value, *_: ir.Value) -> ir.Value:
    rows = op.Mul(emit_dim(op, items, 0), emit_dim(op, items, 1))
    return op.Reshape(items, emit_vector(op, rows, op.Shape(items, start=2)), allowzero=1)


@register_handler("TensorListScatterIntoExistingList")
def translate_list_scatter(op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    items, updates, indices = inputs
    return scatter_list_items(op, node, items, indices, updates)


@register_handler("TensorListLength")
def translate_list_length(op: Builder, node: TfNode, items: ir.Value) -> ir.Value:
    return op.cast(op.Squeeze(emit_dim(op, items, 0)), node.dtype)


@register_handler("TensorListGetItem", "TensorListGather")
def translate_list_gather(op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    return op.Gather(*inputs[:2], axis=0)  # The third input is the element shape.


@register_handler("TensorListSetItem")
def translate_list_set_item(
    op: Builder, node: TfNode, items: ir.Value, index: ir.Value, item: ir.Value
) -> ir.Value:
    return scatter_list_items(op, node, items, op.Unsqueeze(index, [0]), op.Unsqueeze(item, [0]))


def scatter_list_items(
    op: Builder, write: TfNode, items: ir.Value, indices: ir.Value, updates: ir.Value
) -> ir.Value:
    """Return the list `items` with `updates[i]` at each index `indices[i]`."""
    indices, shape = op.cast(indices, INT64), require_dims(updates)[1:]
    if missing := len(shape) + 1 - len(require_dims(items)):
        items = op.Unsqueeze(items, list(range(1, missing + 1)))
    count = require_dims(items)[0]
    if write.attr("resize_if_index_out_of_bounds", default=True):  # A scatter can always resize.
        length = op.Add(op.ReduceMax(emit_vector(op, indices, -1)), 1)
        extra = op.Max(op.Sub(length, emit_dim(op, items, 0)), 0)
        items, count = pad_axis_end(op, items, 0, extra), ""
    items = op.Expand(items, emit_vector(op, 1, op.Shape(updates, start=1)))
    refine_shape(items, (count, *shape))
    return op.ScatterND(items, op.Unsqueeze(indices, [1]), updates)
