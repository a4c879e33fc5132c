"""Express the ops that read or write a variable as functions of the variable's value."""

from typing import Any

import tensorflow as tf

from cnnx.errors import CnnxError
from cnnx.messages import format_option

_SCATTERS = {
    "Update": tf.tensor_scatter_nd_update,
    "Add": tf.tensor_scatter_nd_add,
    "Sub": tf.tensor_scatter_nd_sub,
    "Min": tf.tensor_scatter_nd_min,
    "Max": tf.tensor_scatter_nd_max,
}
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def emit_read(op: tf.Operation, value: tf.Tensor, *operands: tf.Tensor) -> list[tf.Tensor]:
    """Return the outputs of `op`, whose first input is a variable that holds `value`."""
    match op.type:
        case "ReadVariableOp":
            return [value]
        case "ResourceGather":
            batch_dims = op.get_attr("batch_dims")
            return [tf.gather(value, *operands, axis=batch_dims, batch_dims=batch_dims)]
        case "ResourceGatherNd":
            return [tf.gather_nd(value, *operands)]
        case "VariableShape":
            return [tf.shape(value, op.get_attr("out_type"))]
        case "VarIsInitializedOp":
            return [tf.constant(True)]
        case "DisableCopyOnRead":
            return []
    raise make_access_error(op)


def emit_write(op: tf.Operation, value: tf.Tensor, *operands: tf.Tensor) -> tf.Tensor:
    """Return the value that `op` leaves in its first input, a variable that holds `value`."""
    match op.type:
        case "AssignVariableOp":
            return operands[0]
        case "AssignAddVariableOp":
            return value + operands[0]
        case "AssignSubVariableOp":
            return value - operands[0]
        case "ResourceStridedSliceAssign":
            return _update_slice(op, value, *operands)
    if scatter := _SCATTERS.get(op.type.removeprefix("ResourceScatterNd")):
        indices, updates = operands
        return _scatter_items(scatter, value, indices, updates)
    kind = op.type.removeprefix("ResourceScatter")
    if kind not in (*_SCATTERS, "Mul", "Div"):
        raise make_access_error(op)
    indices, updates = operands
    if kind in _SCATTERS:
        return _scatter_items(_SCATTERS[kind], value, indices[..., None], updates)
    updates = tf.broadcast_to(updates, tf.concat([tf.shape(indices), tf.shape(value)[1:]], 0))
    factors = tf.math.unsorted_segment_prod(updates, indices, tf.shape(value)[0])
    return value * factors if kind == "Mul" else tf.raw_ops.Div(x=value, y=factors)


def make_access_error(op: tf.Operation) -> CnnxError:
    return CnnxError(
        f"Node {op.name!r} ({op.type}) accesses a variable that changes at inference in a way "
        "that cnnx cannot export as state. No file was written.\n"
        "Update the variable with assign() or a scatter method, outside any loop condition. "
        f"If a flag enables training, set it to false with {format_option('set')}."
    )


def _scatter_items(scatter: Any, value: Any, indices: Any, updates: Any) -> tf.Tensor:
    """Flatten the batch axes of `indices`, and broadcast `updates`, which may be a scalar."""
    depth = indices.shape[-1] or tf.shape(indices)[-1]
    item_shape = tf.shape(value)[depth:]
    updates = tf.broadcast_to(updates, tf.concat([tf.shape(indices)[:-1], item_shape], 0))
    indices = tf.reshape(indices, [-1, depth])
    return scatter(value, indices, tf.reshape(updates, tf.concat([[-1], item_shape], 0)))


def _update_slice(op: tf.Operation, value: Any, *operands: Any) -> tf.Tensor:
    """Slice a tensor of flat indices to find the elements that `op` assigns."""
    *bounds, updates = operands
    positions = tf.reshape(tf.range(tf.size(value)), tf.shape(value))
    indices = tf.strided_slice(positions, *bounds, **{k: op.get_attr(k) for k in _SLICE_MASKS})
    updates = tf.reshape(tf.broadcast_to(updates, tf.shape(indices)), [-1])
    flat = tf.tensor_scatter_nd_update(
        tf.reshape(value, [-1]), tf.reshape(indices, [-1, 1]), updates
    )
    return tf.reshape(flat, tf.shape(value))
