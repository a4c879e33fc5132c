"""Read from LiteRT the integers from which the verifier continues each layer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cnnx.quantization_parameters import QuantizationParameters
from cnnx.source_protocol import QuantizedActivation
from cnnx.sources.tflite import recurrent_operators as recurrent
from cnnx.sources.tflite.dynamic_range import RECURRENT_OPERATORS, get_dynamic_quantizer
from cnnx.sources.tflite.flatbuffer_model import (
    OMITTED_INPUT,
    TfliteModel,
    TfliteOperator,
    TfliteSubgraph,
)
from cnnx.sources.tflite.interpreter import TfliteInterpreter
from cnnx.sources.tflite.operator_context import overflows_multiplier

_UNIT_SCALE = QuantizationParameters(np.ones((), "float32"), np.zeros((), "int16"))
_NOISE_SIGMAS = 5
# LiteRT's error in 16-bit LSB, beyond its rounding. A requantization multiplier has 15 bits.
_MULTIPLIER_ERROR = 1.0
_CELL_ERROR = 64.0  # An LSTM's normalized gates have 10 fractional bits, and its cell state 15.
# These kernels interpolate in a table, or with 10-bit weights. Those whose error depends on the
# input range may be off by one 8-bit LSB.
_INTERPOLATION_ERRORS = {"LOGISTIC": 4.0, "TANH": 4.0} | dict.fromkeys(
    ("EXP", "GELU", "LOG", "RESIZE_BILINEAR", "RSQRT", "SOFTMAX"), 256.0
)


def capture_static_activations(
    model: TfliteModel, operator: TfliteOperator, interpreter: TfliteInterpreter, index: int
) -> Iterator[QuantizedActivation]:
    """Yield the output `index` of `operator` if it is quantized, and its steps if it has any."""
    graph = model.subgraphs[0]
    tensor = graph.tensors[index]
    if (parameters := tensor.quantization) is None or overflows_multiplier(graph, operator):
        return
    array, error = interpreter.get_tensor(index), 0.0
    if tensor.dtype == np.int16:
        error = _INTERPOLATION_ERRORS.get(operator.op_type, _MULTIPLIER_ERROR)
    if operator.op_type in RECURRENT_OPERATORS:
        yield from _capture_lstm_steps(model, operator, interpreter)
    if operator.op_type == "LSTM":
        yield (output := _capture_lstm_output(graph, operator, array))
        error = output.kernel_error
    for state_index in operator.state_inputs:
        if (state := graph.tensors[state_index]).quantization is not None:
            is_cell = operator.op_type == "LSTM" and state.dtype == np.int16
            values = interpreter.get_tensor(state_index)
            state_error = _CELL_ERROR if is_cell else error
            yield QuantizedActivation(tensor.name, state.quantization, values, state_error)
    yield QuantizedActivation(tensor.name, parameters, array, error)


def capture_incoming_state(
    graph: TfliteSubgraph, interpreter: TfliteInterpreter
) -> Iterator[QuantizedActivation]:
    """Yield the 8-bit variable tensors, which the file requantizes from int8 to uint8."""
    for tensor, index in ((graph.tensors[i], i) for op in graph.operators for i in op.state_inputs):
        if tensor.quantization is not None and tensor.dtype.itemsize == 1:
            values = interpreter.incoming_state[index]
            yield QuantizedActivation(tensor.name, tensor.quantization, values)


def _capture_lstm_steps(
    model: TfliteModel, operator: TfliteOperator, interpreter: TfliteInterpreter
) -> Iterator[QuantizedActivation]:
    """Yield the cell state and the output of an integer LSTM at each step."""
    yield _capture_cell_states(model, operator, interpreter.get_tensor(operator.inputs[0]))
    steps = _to_time_major(operator, interpreter.get_tensor(operator.outputs[0]))
    yield replace(_capture_lstm_output(model.subgraphs[0], operator, steps), is_sequence=True)


def _capture_lstm_output(
    graph: TfliteSubgraph, operator: TfliteOperator, array: np.ndarray
) -> QuantizedActivation:
    """Return the output `array` of an integer LSTM, with the scale at which it was rounded."""
    error = 0.0
    hidden = graph.tensors[operator.raw.intermediates[recurrent.HIDDEN_INTERMEDIATE]]
    projection = operator.inputs[recurrent.PROJECTION]
    state = graph.tensors[operator.inputs[recurrent.OUTPUT_STATE]]
    parameters = (hidden if projection == OMITTED_INPUT else state).quantization
    assert parameters is not None
    if projection != OMITTED_INPUT:
        # The file does not round `hidden`, which LiteRT does not expose.
        noise = recurrent.estimate_projection_noise(graph.tensors[projection], hidden)
        error = _NOISE_SIGMAS * noise / float(parameters.scale)
    return QuantizedActivation(graph.get_layer_name(operator), parameters, array, error)


def _capture_cell_states(
    model: TfliteModel, operator: TfliteOperator, x: np.ndarray
) -> QuantizedActivation:
    """Run the integer LSTM `operator` on one step of `x` at a time, to read each cell state."""
    graph, cell_index = model.subgraphs[0], operator.inputs[recurrent.CELL_STATE]
    lstm = TfliteModel(model.to_bytes())
    lstm.extract_subgraph(0, operator.inputs[:1], operator.outputs)
    interpreter = TfliteInterpreter(lstm.to_bytes(), [cell_index])
    axis = 0 if operator.raw.builtinOptions.timeMajor else 1
    first, *rest = np.split(x, x.shape[axis], axis)
    states = interpreter.run([first])
    for step in rest:
        interpreter.resume(step)
        states.append(interpreter.get_tensor(cell_index))
    name, parameters = graph.get_layer_name(operator), graph.tensors[cell_index].quantization
    assert parameters is not None
    return QuantizedActivation(name, parameters, np.stack(states), _CELL_ERROR, is_sequence=True)


def capture_dynamic_activations(
    graph: TfliteSubgraph,
    operator: TfliteOperator,
    interpreter: TfliteInterpreter,
    scratch: Sequence[np.ndarray],
) -> Iterator[QuantizedActivation]:
    """Yield the integers to which a hybrid kernel rounds its input, and its state at each step."""
    if (quantizer := get_dynamic_quantizer(graph, operator)) is None:
        return
    indices = [operator.inputs[quantizer.input_index]]
    is_recurrent = operator.op_type in RECURRENT_OPERATORS
    if is_recurrent:  # An auxiliary input is the only other input of rank 3.
        others = (index for index in operator.inputs[1:] if index != OMITTED_INPUT)
        indices += [index for index in others if len(graph.tensors[index].shape) == 3]
    for index in indices:
        integers = quantizer.compute_integers(interpreter.get_tensor(index), scratch)
        yield QuantizedActivation(graph.tensors[index].name, _UNIT_SCALE, integers)
    if operator.op_type in ("LSTM", "RNN"):
        integers = quantizer.compute_integers(interpreter.incoming_state[operator.state_inputs[0]])
        yield QuantizedActivation(graph.get_layer_name(operator), _UNIT_SCALE, integers)
    if not is_recurrent:
        return
    outputs = [_to_time_major(operator, interpreter.get_tensor(i)) for i in operator.outputs]
    if getattr(operator.raw.builtinOptions, "mergeOutputs", False):
        states = [graph.tensors[i] for i in operator.inputs if graph.tensors[i].raw.isVariable]
        outputs = np.split(outputs[0], [states[0].shape[-1] or 0], -1)
    for steps in (outputs[0], *(backward[::-1] for backward in outputs[1:])):
        name, integers = graph.get_layer_name(operator), quantizer.compute_integers(steps)
        yield QuantizedActivation(name, _UNIT_SCALE, integers, is_sequence=True)


def _to_time_major(operator: TfliteOperator, sequence: np.ndarray) -> np.ndarray:
    return sequence if operator.raw.builtinOptions.timeMajor else sequence.swapaxes(0, 1)
