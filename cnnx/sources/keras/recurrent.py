"""Trace Keras's recurrent layers as single ONNX nodes instead of loops."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

import tensorflow as tf

from cnnx.sources.native_nodes import NATIVE_NODE_PREFIX

# Cell class: (ONNX op type, index in Keras's weights of each ONNX gate).
_CELLS = {
    "SimpleRNNCell": ("RNN", (0,)),
    "GRUCell": ("GRU", (0, 1, 2)),
    "LSTMCell": ("LSTM", (0, 3, 1, 2)),
}
_LAYERS = ("RNN", "SimpleRNN", "GRU", "LSTM")
_MERGES: dict[str | None, Callable[..., Any]] = {
    "concat": lambda a, b: tf.concat([a, b], -1),
    "sum": tf.add,
    "ave": lambda a, b: (a + b) / 2,
    "mul": tf.multiply,
}


@dataclass(frozen=True)
class _CellConfig:
    """The attributes that both directions must share to become one bidirectional node."""

    op_type: str
    gate_order: tuple[int, ...]
    units: int
    activations: tuple[tuple[Any, ...], ...]  # Each is a name, then its alpha and beta if any.
    reset_after: bool

    @property
    def state_count(self) -> int:
        return 2 if self.op_type == "LSTM" else 1


def get_native_call(layer: Any, keras: ModuleType) -> Callable[..., Any] | None:
    """Return a replacement for `layer.call` that traces without a loop, or None."""
    if type(layer) is keras.layers.TimeDistributed and keras.__name__ == "keras":
        return partial(_call_time_distributed, layer)
    if type(layer) is keras.layers.Bidirectional:
        forward, backward = layer.forward_layer, layer.backward_layer
        cells = _describe_layer(forward, keras)
        is_standard = not forward.go_backwards and not getattr(forward, "time_major", False)
        is_stateful = forward.stateful or backward.stateful  # Each direction then has its own node.
        if (
            is_standard
            and not is_stateful
            and len(cells) == 1
            and cells == _describe_layer(backward, keras)
        ):
            return partial(_call_bidirectional, layer, layer.call, cells[0])
    elif cells := _describe_layer(layer, keras):
        return partial(_call_unidirectional, layer, layer.call, cells)
    return None


def _call_time_distributed(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """Merge the batch and time axes. Keras 3 unrolls the steps, or miscounts dynamic steps."""

    def reshape_axes(x: Any, leading: list[Any], replaced_count: int) -> Any:
        dims = [tf.shape(x)[axis] if n is None else n for axis, n in enumerate(x.shape)]
        return tf.reshape(x, [*leading, *dims[replaced_count:]])

    kwargs = {"training": training} if layer.layer._call_has_training_arg else {}
    if layer.layer._call_has_mask_arg and mask is not None:
        kwargs["mask"] = reshape_axes(mask, [-1], 2)
    outputs = layer.layer.call(reshape_axes(inputs, [-1], 2), **kwargs)
    return reshape_axes(outputs, [tf.shape(inputs)[0], inputs.shape[1] or tf.shape(inputs)[1]], 1)


def _get_cells(layer: Any) -> list[Any]:
    return list(getattr(layer.cell, "cells", [layer.cell]))


def _describe_layer(layer: Any, keras: ModuleType) -> list[_CellConfig]:
    """Return the config of each cell of `layer`, or [] if any cell is unsupported."""
    if type(layer) not in [getattr(keras.layers, name) for name in _LAYERS]:
        return []
    if not layer.built or getattr(layer.cell, "reverse_state_order", False):
        return []
    is_stack = type(layer.cell) is keras.layers.StackedRNNCells
    cells = [_describe_cell(c, keras) for c in (layer.cell.cells if is_stack else [layer.cell])]
    return [cell for cell in cells if cell] if all(cells) else []


def _describe_cell(cell: Any, keras: ModuleType) -> _CellConfig | None:
    name = type(cell).__name__
    if name not in _CELLS or type(cell) is not getattr(keras.layers, name):
        return None
    op_type, gates = _CELLS[name]
    functions = [cell.activation] * (2 if op_type == "LSTM" else 1)
    if op_type != "RNN":
        functions.insert(0, cell.recurrent_activation)
    table = _get_activation_table(keras)
    if not all(function in table for function in functions):
        return None
    activations = tuple(table[function] for function in functions)
    return _CellConfig(op_type, gates, cell.units, activations, getattr(cell, "reset_after", False))


def _get_activation_table(keras: ModuleType) -> dict[Any, tuple[Any, ...]]:
    slope = 1 / 6 if keras.__name__ == "keras" else 0.2
    return {
        keras.activations.tanh: ("Tanh",),
        keras.activations.sigmoid: ("Sigmoid",),
        keras.activations.relu: ("Relu",),
        keras.activations.softsign: ("Softsign",),
        keras.activations.softplus: ("Softplus",),
        keras.activations.get("leaky_relu"): ("LeakyRelu", 0.2),
        keras.activations.elu: ("Elu", 1.0),
        keras.activations.linear: ("Affine", 1.0, 0.0),
        keras.activations.hard_sigmoid: ("HardSigmoid", slope, 0.5),
    }


def _is_inference(sequences: Any, kwargs: dict[str, Any]) -> bool:
    """Return False for forced dropout, cell constants and Keras 2's nested inputs."""
    return tf.is_tensor(sequences) and not kwargs.get("training") and not kwargs.get("constants")


def _call_unidirectional(
    layer: Any, original: Any, configs: list[_CellConfig], sequences: Any, **kwargs: Any
) -> Any:
    initial, mask = kwargs.get("initial_state"), tf.nest.flatten(kwargs.get("mask"))[0]
    # Keras 2 and 3 differ in whether an `initial_state` overrides the recorded state.
    if not _is_inference(sequences, kwargs) or (layer.stateful and initial is not None):
        return original(sequences, **kwargs)
    variables = tf.nest.flatten(layer.states) if layer.stateful else []
    initial = list(map(tf.convert_to_tensor, variables)) or initial
    states = iter([] if initial is None else tf.nest.flatten(initial))

    def swap_axes(x: Any) -> Any:
        is_time_major = getattr(layer, "time_major", False)
        return tf.transpose(x, [1, 0, *range(2, len(x.shape))]) if is_time_major else x

    def order_steps(x: Any) -> Any:
        return tf.reverse(swap_axes(x), [1]) if layer.go_backwards else swap_axes(x)

    outputs, finals = order_steps(sequences), []
    for cell, weights in zip(configs, _get_cells(layer), strict=True):
        initial_states = [[state] for state in islice(states, cell.state_count)]
        if mask is None:
            (outputs,), (final,) = _emit_node(cell, [weights], outputs, initial_states)
        else:
            valid = tf.cast(order_steps(mask), tf.bool)
            outputs, final = _run_masked(layer, cell, weights, outputs, valid, initial_states)
        finals.append(final)
    for variable, value in zip(variables, tf.nest.flatten(finals), strict=False):
        variable.assign(tf.cast(value, variable.dtype))
    last = finals[-1][0] if mask is None else outputs[:, -1]
    output = swap_axes(outputs) if layer.return_sequences else last
    if not layer.return_state:
        return output
    if len(finals) == 1:
        return [output, *finals[0]]
    return [output, *(final if len(final) > 1 else final[0] for final in finals)]


def _run_masked(
    layer: Any, cell: _CellConfig, weights: Any, sequences: Any, mask: Any, states: list[list[Any]]
) -> tuple[Any, list[Any]]:
    """Gather the valid steps to the front and back again, since ONNX masks only trailing steps."""
    valid = tf.cast(mask, tf.int32)
    counts = tf.cumsum(valid, axis=1)
    lengths = counts[:, -1]
    steps = tf.shape(valid)[1]
    order = tf.math.top_k(valid * steps - tf.range(steps), steps).indices
    packed = tf.gather(sequences, order, batch_dims=1)
    (outputs,), (finals,) = _emit_node(cell, [weights], packed, states, tf.maximum(lengths, 1))
    # A masked step repeats the previous output.
    outputs = tf.gather(outputs, tf.maximum(counts - 1, 0), batch_dims=1)
    output_mask = mask if layer.zero_output_for_mask else counts > 0
    zero = tf.zeros((), outputs.dtype)
    initial = [tf.cast(state, zero.dtype) for (state,) in states] or [zero] * len(finals)
    finals = [tf.where(lengths[:, None] > 0, a, b) for a, b in zip(finals, initial, strict=True)]
    return tf.where(output_mask[..., None], outputs, zero), finals


def _call_bidirectional(
    layer: Any, original: Callable[..., Any], cell: _CellConfig, sequences: Any, **kwargs: Any
) -> Any:
    if not _is_inference(sequences, kwargs) or tf.nest.flatten(kwargs.get("mask"))[0] is not None:
        return original(sequences, **kwargs)  # This uses the replacement call of each direction.
    initial = list(kwargs.get("initial_state") or ())
    half = len(initial) // 2
    states = [list(pair) for pair in zip(initial[:half], initial[half:], strict=True)]
    cells = _get_cells(layer.forward_layer) + _get_cells(layer.backward_layer)
    outputs, finals = _emit_node(cell, cells, sequences, states)
    results = outputs if layer.return_sequences else [states[0] for states in finals]
    merged = [_MERGES[layer.merge_mode](*results)] if layer.merge_mode else results
    result = merged + (finals[0] + finals[1] if layer.return_state else [])
    return tuple(result) if len(result) > 1 else result[0]


def _emit_node(
    cell: _CellConfig, directions: list[Any], sequences: Any, states: list[Any], lengths: Any = None
) -> tuple[list[Any], list[list[Any]]]:
    """Return the batch-major outputs and the final states of each of `directions`."""
    dtype = directions[0].compute_dtype
    weights = zip(*(_pack_weights(cell, direction, dtype) for direction in directions), strict=True)
    inputs = [tf.transpose(tf.cast(sequences, dtype), [1, 0, 2]), *map(tf.stack, weights), lengths]
    inputs += [tf.cast(tf.stack(state), dtype) for state in states]
    activations = cell.activations * len(directions)
    attributes = {
        "hidden_size": cell.units,
        "direction": "bidirectional" if len(directions) == 2 else "forward",
        "activations": [activation[0] for activation in activations],
        "activation_alpha": [a[1] for a in activations if len(a) > 1] or None,
        "activation_beta": [a[2] for a in activations if len(a) > 2] or None,
        "linear_before_reset": int(cell.reset_after) if cell.op_type == "GRU" else None,
    }
    is_present = [tensor is not None for tensor in inputs]
    outputs, *finals = tf.raw_ops.PyFuncStateless(
        input=[tensor for tensor in inputs if tensor is not None],
        token=NATIVE_NODE_PREFIX + json.dumps([cell.op_type, is_present, attributes]),
        Tout=[dtype] * (1 + cell.state_count),
    )
    batch, steps = sequences.shape[:2]
    outputs.set_shape([steps, len(directions), batch, cell.units])
    for final in finals:
        final.set_shape([len(directions), batch, cell.units])
    outputs = tf.transpose(outputs, [2, 0, 1, 3])
    indices = range(len(directions))
    return [outputs[:, :, i] for i in indices], [[final[i] for final in finals] for i in indices]


def _pack_weights(cell: _CellConfig, direction: Any, dtype: str) -> list[Any]:
    """Return the ONNX inputs W, R and B of one direction."""

    def reorder_gates(weight: Any) -> Any:
        weight = tf.cast(tf.convert_to_tensor(weight), dtype)
        if cell.gate_order == tuple(range(len(cell.gate_order))):
            return weight
        parts = tf.split(weight, len(cell.gate_order), axis=-1)
        return tf.concat([parts[gate] for gate in cell.gate_order], -1)

    size, use_bias = len(cell.gate_order) * cell.units, direction.use_bias
    bias = tf.reshape(reorder_gates(direction.bias), [-1]) if use_bias else tf.zeros(size, dtype)
    w, r = (tf.transpose(reorder_gates(k)) for k in (direction.kernel, direction.recurrent_kernel))
    # B also contains a recurrent bias, which in Keras only a GRU with `reset_after` has.
    return [w, r, tf.pad(bias, [[0, 2 * size - bias.shape[0]]])]
