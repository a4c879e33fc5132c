"""Present a source that assigns variables as a stateless one with extra inputs and outputs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.op_selector import UnliftableError

from cnnx.errors import CnnxError
from cnnx.messages import format_count, format_list
from cnnx.sources.io_names import deduplicate_names, make_output_spec
from cnnx.sources.state.dataflow import EXTERNAL, VariableDataflow
from cnnx.sources.state.functionalization import GraphFunctionalizer
from cnnx.sources.traced_source import TracedSource
from cnnx.sources.variables import find_assigned_inputs
from cnnx.state import StateVariable

type _Variables = dict[int, tf.Variable]  # By the index of the handle in the function's inputs.


def expose_state(source: TracedSource) -> TracedSource:
    """Return `source` with one more input and output for each variable that carries state.

    The result's `function` writes no variable that its outputs depend on. `source.original` must
    read and write the variables that `source.function` captures.
    """
    if not (assigned := find_assigned_inputs(source.function.graph)):
        return source
    dataflow = VariableDataflow(source.function.graph, len(source.inputs), assigned)
    if not dataflow.live_variables:
        return source
    live = {index: _get_variable(source, index) for index in dataflow.live_variables}
    constants = _find_constant_variables(source, live, dataflow)
    carried = {i: live[i] for i in dataflow.carried_variables if i not in constants}
    function, layers = _trace_stateless_function(source, live, carried)
    names = [f"{prefix}state_{i}" for prefix in ("", "next_") for i in range(len(carried))]
    names = deduplicate_names(names, [spec.name for spec in (*source.inputs, *source.outputs)])
    input_names, output_names = names[: len(carried)], names[len(carried) :]
    values = [variable.read_value() for variable in carried.values()]
    initial_values = map(_to_initial_value, values)
    return replace(
        source,
        inputs=(*source.inputs, *map(make_output_spec, input_names, values, strict=True)),
        outputs=(*source.outputs, *map(make_output_spec, output_names, values, strict=True)),
        function=function,
        original=_wrap_original(source, list(carried.values())),
        layers=layers,
        notes=source.notes + _format_notes(list(carried.values())),
        state=tuple(map(StateVariable, input_names, output_names, initial_values, strict=True)),
    )


def _get_variable(source: TracedSource, index: int) -> tf.Variable:
    variable = source.captures[index - len(source.inputs)]
    dtype = variable.dtype
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise CnnxError(
            f"The model changes a variable of dtype {dtype.name} at inference. No file was "
            "written.\nState must be a tf.Variable of real numbers or booleans."
        )
    return variable


def _copy_function(
    source: TracedSource, copier: GraphFunctionalizer, live: _Variables, tensors: Any, memory: Any
) -> dict[str, Any]:
    """Copy `source.function` into the current graph. Variables not in `memory` keep their value."""
    function, graph = source.function, tf.compat.v1.get_default_graph()
    for variable in function.variables:
        graph.watch_variable(variable)
    memory |= {i: variable.read_value() for i, variable in live.items() if i not in memory}
    captures = enumerate(function.captured_inputs, len(tensors))
    inputs = [*tensors, *(i if i in live else graph.capture(x) for i, x in captures)]
    return copier.copy_graph(function.graph, inputs, memory)


def _get_signature(source: TracedSource, carried: _Variables) -> list[tf.TensorSpec]:
    tensors = source.function.inputs[: len(source.inputs)]
    tensors += [variable.read_value() for variable in carried.values()]
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]


def _trace_stateless_function(
    source: TracedSource, live: _Variables, carried: _Variables
) -> tuple[Any, Any]:
    """Return the concrete function, and `source.layers` extended with its ops."""
    copier, graph, count = (
        GraphFunctionalizer(source.layers),
        source.function.graph,
        len(source.inputs),
    )
    values: dict[str, Any] = {}

    def call_flat(*tensors: tf.Tensor) -> list[Any]:
        incoming = dict(zip(carried, tensors[count:], strict=True))
        memory = dict(incoming)
        values.update(_copy_function(source, copier, live, tensors[:count], memory))
        final = [_fix_shape(v, memory[i], incoming[i].shape) for i, v in carried.items()]
        return [*(values[tensor.name] for tensor in graph.outputs), *final]

    with tf.device("/CPU:0"):
        traced = tf.function(call_flat, autograph=False)
        function = traced.get_concrete_function(*_get_signature(source, carried))
    layers: Any = copy.copy(source.layers)
    layers.update(copier.layers)
    if calls := getattr(layers, "outputs", {}).get(graph):
        layers.outputs[function.graph] = [
            (path, [values[t.name] if getattr(t, "graph", None) is graph else t for t in tensors])
            for path, tensors in calls
        ]
    return function, layers


def _fix_shape(variable: tf.Variable, value: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Return `value` with the static `shape`, which `variable` must have in every call."""
    is_declared = variable.shape.is_fully_defined() and shape.is_compatible_with(value.shape)
    if not is_declared and not value.shape.is_subtype_of(shape):
        raise CnnxError(
            f"The model changes the shape of the variable {_get_name(variable)!r} from {shape} to "
            f"{value.shape} at inference, but state has a static shape. No file was written.\n"
            "Allocate the variable at its largest size, and assign to a slice of it."
        )
    value = tf.identity(value)
    value.set_shape(shape)
    return value


def _find_constant_variables(
    source: TracedSource, live: _Variables, dataflow: VariableDataflow
) -> set[int]:
    """Return the variables that have the same value in every call, such as a pruned weight."""
    dependencies = {i: dataflow.find_carried_dependencies(i) for i in dataflow.carried_variables}
    candidates = {i: live[i] for i, xs in dependencies.items() if EXTERNAL.variable not in xs}
    if not candidates:
        return set()
    count = len(source.inputs)

    def update_variables(*tensors: tf.Tensor) -> list[tf.Tensor]:
        memory = dict(zip(candidates, tensors[count:], strict=True))
        _copy_function(source, GraphFunctionalizer({}), live, tensors[:count], memory)
        return [tf.identity(memory[index]) for index in candidates]

    with tf.device("/CPU:0"):
        function = tf.compat.v1.wrap_function(update_variables, _get_signature(source, candidates))
        initial = [variable.read_value() for variable in candidates.values()]
        try:
            update = function.prune(function.inputs[count:][: len(initial)], function.outputs)
            second = update(*(first := update(*initial)))
        except UnliftableError, tf.errors.OpError, TypeError, ValueError:
            return (
                set()
            )  # An update shares a loop or a branch with the inputs. State is still valid.
    fixed = {
        index
        for index, a, b, c in zip(candidates, initial, first, second, strict=True)
        if np.array_equal(b, c if dataflow.is_read_only_after_update(index) else a)
    }
    return {index for index in candidates if dependencies[index] <= fixed}


def _wrap_original(source: TracedSource, carried: list[tf.Variable]) -> Callable[..., list[Any]]:
    """Return a function that runs the unmodified model from a given state, and restores it."""
    original, assigned, count = source.original, source.assigned_variables, len(source.inputs)

    def call_original(*tensors: tf.Tensor) -> list[Any]:
        saved = [variable.read_value() for variable in assigned]
        try:
            _assign_values(carried, tensors[count:])
            outputs = original(*tensors[:count])
            # A larger batch may broadcast the state, which is then no valid input.
            pairs = zip(carried, tensors[count:], strict=True)
            return [*outputs, *(tf.ensure_shape(v.read_value(), x.shape) for v, x in pairs)]
        finally:
            _assign_values(assigned, saved)

    return call_original


def _assign_values(variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _to_initial_value(tensor: tf.Tensor) -> Any:
    array = np.asarray(tensor).astype("int64" if tensor.dtype.is_bool else tensor.dtype.name)
    values = np.unique(array).tolist() or [0]
    return values[0] if len(values) == 1 else array.tolist()


def _get_name(variable: tf.Variable) -> str:
    return variable.name.removesuffix(":0")


def _format_notes(carried: list[tf.Variable]) -> list[str]:
    count, names = (
        format_count(len(carried), "variable"),
        list(dict.fromkeys(map(_get_name, carried))),
    )
    return [
        f"The model keeps state in {count}: {format_list(names)}. Each is an extra input and "
        "output; pass the outputs to the next call, as the metadata cnnx.state lists them."
    ] * bool(carried)
