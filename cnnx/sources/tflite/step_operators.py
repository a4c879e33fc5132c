"""Import the operators that compute one time step from variable tensors.

Each function returns the operator's output, and then the next real value of each variable tensor.
"""

from typing import Any

import tensorflow as tf

from cnnx.sources.tflite.flatbuffer_model import STATE_INPUTS
from cnnx.sources.tflite.operator_context import OperatorContext, apply_activation, round_to_tensor
from cnnx.sources.tflite.recurrent_operators import CELLS, Direction, create_product


def import_cell_step(cell_type: str, op: OperatorContext) -> list[tf.Tensor]:
    direction = Direction(op)
    cell = CELLS[cell_type](direction)
    step = create_product(list(map(direction.get_weights, cell.kernel_indices)))(op[0])
    previous, *others = map(op.get_real_value, STATE_INPUTS[cell_type])
    state = [direction.round_input(previous), *others]
    output, rounded, *others = cell.compute_step(state, cell.add_bias(step))
    # A hybrid kernel stores its output unrounded, and rounds it in the next call.
    return [output, rounded if op.output.quantization else output, *others]


def import_svdf(op: OperatorContext) -> list[Any]:
    """Filter each feature over its last values, and sum `rank` consecutive filters."""
    (state_index,) = STATE_INPUTS["SVDF"]
    feature_weights, time_weights = op.get_real_value(1), op.get_real_value(2)
    (filter_count, memory_size), rank = time_weights.shape, op.get_option("rank")
    if rank < 1 or filter_count % rank:
        raise ValueError(f"rank {rank} does not divide the filter count {filter_count}")
    state, state_tensor = op.get_real_value(state_index), op.inputs[state_index]
    assert state_tensor is not None
    batch_size = state.shape[0]
    features = tf.reshape(create_product([feature_weights])(op[0]), [batch_size, filter_count, 1])
    memory = tf.reshape(state, [batch_size, filter_count, memory_size])
    state = tf.reshape(tf.concat([memory[:, :, 1:], features], 2), state.shape)
    state = round_to_tensor(state, state_tensor)
    unit_shape = [filter_count // rank, rank * memory_size]
    products = tf.reshape(state, [batch_size, *unit_shape]) * tf.reshape(time_weights, unit_shape)
    output = tf.reduce_sum(products, 2)
    output = output + op.get_real_value(3) if op.has_input(3) else output
    if op.output.quantization is None:  # The integer kernel ignores the option.
        output = apply_activation(output, op.get_option("fusedActivationFunction"))
    return [output, state]
