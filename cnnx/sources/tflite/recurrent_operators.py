"""Import the fused sequence LSTMs and RNNs as loops, with a zero initial state.

ONNX's LSTM has no cell clipping, projection, layer normalization or quantized state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from cnnx.sources.tflite.flatbuffer_model import TfliteTensor
from cnnx.sources.tflite.operator_context import (
    OperatorContext,
    apply_activation,
    dequantize_tensor,
    get_real_bounds,
    quantize_tensor,
    round_to_tensor,
)

# The indices of an LSTM's inputs. Each group covers the input, forget, cell and output gates.
_KERNELS, _RECURRENT_KERNELS, _BIASES = (1, 2, 3, 4), (5, 6, 7, 8), (12, 13, 14, 15)
_PEEPHOLES, _LAYER_NORMS = (9, 10, None, 11), (20, 21, 22, 23)
PROJECTION, _PROJECTION_BIAS, OUTPUT_STATE, CELL_STATE = 16, 17, 18, 19
_INPUT_GATE, _FORGET_GATE, _CELL_GATE, _OUTPUT_GATE = range(4)
HIDDEN_INTERMEDIATE = 4  # An integer LSTM's intermediates are the four gates, then this one.
_INTEGER_GATE_BOUNDS = (-8.0, 8.0)  # An activation function's argument is a Q3.12 number.
_LAYER_NORM_EPSILON = 1e-8
# The inputs of a bidirectional operator: the offset of the backward weights, the auxiliary input,
# and the auxiliary kernels of each direction.
_BIDIRECTIONAL_INPUTS = {
    "LSTM": (17, 39, ((40, 41, 42, 43), (44, 45, 46, 47))),
    "RNN": (4, 9, ((10,), (11,))),
}


@dataclass(frozen=True)
class Direction:
    """One direction of `op`, whose weights are at `offset` from the forward ones."""

    op: OperatorContext
    offset: int = 0

    def get_weights(self, index: int | None) -> Any:
        if index is None or not self.op.has_input(index + self.offset):
            return None
        return self.op.get_real_value(index + self.offset)

    def round_input(self, x: tf.Tensor) -> tf.Tensor:
        return self.op.quantizer.round_tensor(x) if self.op.quantizer else x

    def apply_activation(self, x: tf.Tensor) -> tf.Tensor:
        if self.op.output.quantization:  # The integer kernel ignores the option.
            return tf.tanh(x)
        return apply_activation(x, self.op.get_option("fusedActivationFunction"))


def create_product(kernels: Sequence[Any]) -> Callable[[tf.Tensor], tf.Tensor]:
    """Return the product with the present `kernels`, which are concatenated outside the loop."""
    kernels = [kernel for kernel in kernels if kernel is not None]
    if kernels[0].shape.rank == 1:  # Diagonal recurrent weights.
        return lambda x: tf.concat([x * kernel for kernel in kernels], -1)
    matrix = tf.concat(list(map(tf.transpose, kernels)), 1)
    return lambda x: tf.matmul(x, matrix)


def _clip_if_positive(x: tf.Tensor, limit: float) -> tf.Tensor:
    return tf.clip_by_value(x, -limit, limit) if limit > 0 else x


class _LstmCell:
    """An integer LSTM saturates as in LiteRT, and rounds both states; the rest is float32."""

    kernel_indices = _KERNELS

    def __init__(self, direction: Direction):
        self._direction, self._op = direction, direction.op
        get_weights, op = direction.get_weights, direction.op
        self._is_integer = op.output.quantization is not None
        if self._is_integer and len(op.intermediates) != HIDDEN_INTERMEDIATE + 1:
            raise ValueError(f"an integer LSTM needs 5 intermediates, not {len(op.intermediates)}")
        recurrent = list(map(get_weights, _RECURRENT_KERNELS))
        self._multiply_state = create_product(recurrent)
        self._peepholes = list(map(get_weights, _PEEPHOLES))
        self._biases = list(map(get_weights, _BIASES))
        is_unidirectional = len(op.inputs) == _LAYER_NORMS[-1] + 1
        self._gains = [get_weights(index) if is_unidirectional else None for index in _LAYER_NORMS]
        projection = get_weights(PROJECTION)
        self._projection = None if projection is None else create_product([projection])
        self._projection_bias = get_weights(_PROJECTION_BIAS)
        # With coupled gates (CIFG), the input gate has no weights.
        self._gates = [gate for gate in range(4) if recurrent[gate] is not None]
        cell_size = self._biases[_FORGET_GATE].shape[0]
        output_size = cell_size if projection is None else projection.shape[0]
        self.state_sizes = (output_size, cell_size)

    def add_bias(self, steps: tf.Tensor) -> tf.Tensor:
        if self._gains[_FORGET_GATE] is None:
            return steps + tf.concat([self._biases[gate] for gate in self._gates], 0)
        return steps

    def compute_step(self, state: Sequence[Any], step: tf.Tensor) -> tuple[Any, ...]:
        """Return the output, and then the next `state`."""
        (output, cell), op = state, self._op
        terms = (step, self._multiply_state(output))
        if self._is_integer:
            parts = zip(*(tf.split(term, len(self._gates), -1) for term in terms), strict=True)
            sums = {
                gate: self._saturate_gate(gate, self._saturate_gate(gate, first) + second)
                for gate, (first, second) in zip(self._gates, parts, strict=True)
            }
        else:
            split = tf.split(terms[0] + terms[1], len(self._gates), -1)
            sums = dict(zip(self._gates, split, strict=True))

        def compute_gate(gate: int, cell: tf.Tensor) -> tf.Tensor:
            x = sums[gate]
            if self._peepholes[gate] is not None:
                x = self._saturate_gate(gate, x + cell * self._peepholes[gate])
            if self._gains[gate] is not None:
                x = self._normalize(x) * self._gains[gate] + self._biases[gate]
                x = tf.clip_by_value(x, *_INTEGER_GATE_BOUNDS) if self._is_integer else x
            return self._direction.apply_activation(x) if gate == _CELL_GATE else tf.sigmoid(x)

        forget = compute_gate(_FORGET_GATE, cell)
        update = compute_gate(_INPUT_GATE, cell) if _INPUT_GATE in sums else 1 - forget
        cell = forget * cell + update * compute_gate(_CELL_GATE, cell)
        cell = _clip_if_positive(cell, op.get_option("cellClip"))
        if self._is_integer and (cell_tensor := op.inputs[CELL_STATE]):
            cell = round_to_tensor(cell, cell_tensor)
        output = compute_gate(_OUTPUT_GATE, cell) * self._direction.apply_activation(cell)
        output = self._project(output)
        if not self._is_integer or (state_tensor := op.inputs[OUTPUT_STATE]) is None:
            return output, self._direction.round_input(output), cell
        # LiteRT copies these integers to both tensors, even if their scales differ.
        hidden_tensor = op.intermediates[HIDDEN_INTERMEDIATE]
        integers = quantize_tensor(output, state_tensor if self._projection else hidden_tensor)
        return *(dequantize_tensor(integers, y) for y in (op.output, state_tensor)), cell

    def _project(self, hidden: tf.Tensor) -> tf.Tensor:
        if self._projection is None:
            return hidden
        if self._is_integer:
            hidden = self._saturate(hidden, self._op.intermediates[HIDDEN_INTERMEDIATE])
        output = self._projection(self._direction.round_input(hidden))
        output = output if self._projection_bias is None else output + self._projection_bias
        return _clip_if_positive(output, self._op.get_option("projClip"))

    def _normalize(self, x: tf.Tensor) -> tf.Tensor:
        centered = x - tf.reduce_mean(x, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centered), -1, keepdims=True)
        return centered * tf.math.rsqrt(variance + _LAYER_NORM_EPSILON)

    def _saturate_gate(self, gate: int, x: tf.Tensor) -> tf.Tensor:
        if not self._is_integer:
            return x
        if self._gains[gate] is None:
            return tf.clip_by_value(x, *_INTEGER_GATE_BOUNDS)
        return self._saturate(x, self._op.intermediates[gate])

    def _saturate(self, x: tf.Tensor, tensor: TfliteTensor) -> tf.Tensor:
        if tensor.quantization is None:
            raise ValueError("an integer LSTM needs quantized intermediates")
        return tf.clip_by_value(x, *get_real_bounds(tensor.quantization))


class _RnnCell:
    kernel_indices = (1,)

    def __init__(self, direction: Direction):
        self._direction = direction
        recurrent, self._bias = map(direction.get_weights, (2, 3))
        self._multiply_state = create_product([recurrent])
        self.state_sizes = (self._bias.shape[0],)

    def add_bias(self, steps: tf.Tensor) -> tf.Tensor:
        return steps + self._bias

    def compute_step(self, state: Sequence[Any], step: tf.Tensor) -> tuple[Any, ...]:
        total = step + self._multiply_state(state[0])
        output = self._direction.apply_activation(total)
        return output, self._direction.round_input(output)


CELLS: dict[str, Callable[[Direction], Any]] = {"LSTM": _LstmCell, "RNN": _RnnCell}


def _run_direction(
    cell_type: str, direction: Direction, x: tf.Tensor, auxiliary_steps: Any = None
) -> tf.Tensor:
    """Return the output sequence for `x`. The direction with an `offset` runs backward."""
    cell, op = CELLS[cell_type](direction), direction.op
    steps = create_product(list(map(direction.get_weights, cell.kernel_indices)))(x)
    steps = cell.add_bias(steps if auxiliary_steps is None else steps + auxiliary_steps)
    order = (0, 1, 2) if op.get_option("timeMajor") else (1, 0, 2)
    steps = tf.transpose(steps, order)
    steps = tf.reverse(steps, [0]) if direction.offset else steps
    batch_size = steps.shape[1] or tf.shape(steps)[1]
    zeros = [tf.zeros([batch_size, size]) for size in cell.state_sizes]
    starts = (zeros[0], *zeros)
    outputs = tf.scan(lambda last, step: cell.compute_step(last[1:], step), steps, starts)[0]
    return tf.transpose(tf.reverse(outputs, [0]) if direction.offset else outputs, order)


def import_unidirectional(cell_type: str, op: OperatorContext) -> tf.Tensor:
    return _run_direction(cell_type, Direction(op), op[0])


def import_bidirectional(cell_type: str, op: OperatorContext) -> list[tf.Tensor]:
    offset, auxiliary_index, auxiliary_kernels = _BIDIRECTIONAL_INPUTS[cell_type]
    forward = Direction(op)
    auxiliary = forward.round_input(op[auxiliary_index]) if op.has_input(auxiliary_index) else None
    x, outputs = op[0], []
    for direction, indices in zip((forward, Direction(op, offset)), auxiliary_kernels, strict=True):
        kernels, steps = list(map(forward.get_weights, indices)), None
        if auxiliary is not None and kernels[-1] is not None:
            steps = create_product(kernels)(auxiliary)
        elif auxiliary is not None and direction.offset:  # It is the previous backward output.
            x = auxiliary
        outputs.append(_run_direction(cell_type, direction, x, steps))
    return [tf.concat(outputs, -1)] if op.get_option("mergeOutputs") else outputs


def estimate_projection_noise(weights: TfliteTensor, hidden: TfliteTensor) -> float:
    """Return the largest RMS error that rounding `hidden` causes in an output of the projection."""
    assert weights.quantization and hidden.quantization
    norms = np.linalg.norm(weights.quantization.to_real(weights.constant), axis=1)
    return float(norms.max() * hidden.quantization.scale / np.sqrt(12))
