"""Copy a function's ops into the graph that is being traced, with variables replaced by values.

Ops run in the order in which they were created, which is the order of TensorFlow's side effects.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import handle_data_util

from cnnx.random_draws import DRAW_KEY
from cnnx.sources.random_ops import DISTRIBUTIONS, get_draw_key
from cnnx.sources.state.variable_ops import emit_read, emit_write, make_access_error
from cnnx.sources.variables import (
    CALL_OPS,
    LOOP_OPS,
    find_assigned_inputs,
    is_variable_write,
    list_called_graphs,
)
from cnnx.sources.while_loop import build_while_loop

type _Value = Any  # A tensor, or the `int` key in the memory of a replaced variable.
type Memory = dict[int, tf.Tensor]  # The current value of each replaced variable.


class GraphFunctionalizer:
    def __init__(self, layers: Mapping[tf.Operation, str]):
        self._source_layers = layers
        self.layers: dict[tf.Operation, str] = {}  # The layer of each new op.

    def copy_graph(
        self, graph: Any, inputs: Sequence[_Value], memory: Memory, caller_layer: str = ""
    ) -> dict[str, _Value]:
        """Update `memory`, and return the copy of each tensor in `graph`, by name."""
        target = tf.compat.v1.get_default_graph()
        values = {tensor.name: x for tensor, x in zip(graph.inputs, inputs, strict=True)}
        spans = []
        for op in graph.get_operations():
            if op.outputs and op.outputs[0].name in values:
                continue
            layer, start = self._source_layers.get(op, caller_layer), target.num_operations()
            results = self._copy_op(op, [values[t.name] for t in op.inputs], memory, layer)
            spans.append((start, target.num_operations(), layer))
            for tensor, result in zip(op.outputs, results, strict=True):
                values[tensor.name] = result
                if not isinstance(result, int) and result.shape.is_compatible_with(tensor.shape):
                    result.set_shape(tensor.shape)
        operations = target.get_operations()
        for start, end, layer in spans:
            for op in operations[start:end] if layer else ():
                self.layers.setdefault(op, layer)
        return values

    def _call_graph(
        self, graph: Any, inputs: Sequence[_Value], memory: Memory, layer: str
    ) -> list[_Value]:
        values = self.copy_graph(graph, inputs, memory, layer)
        return [values[tensor.name] for tensor in graph.outputs]

    def _copy_op(
        self, op: tf.Operation, inputs: list[_Value], memory: Memory, layer: str
    ) -> Sequence[_Value]:
        if op.type in ("Identity", "IdentityN"):
            return inputs
        if not any(isinstance(x, int) for x in inputs):
            return _clone_op(op, inputs)
        with tf.name_scope(op.name):
            if op.type in CALL_OPS:
                return self._call_graph(list_called_graphs(op)[0], inputs, memory, layer)
            if list_called_graphs(op):
                copy = self._copy_loop if op.type in LOOP_OPS else self._copy_branches
                return copy(op, inputs, memory, layer)
            variable, *operands = inputs
            if any(isinstance(x, int) for x in operands):
                raise make_access_error(op)
            if not is_variable_write(op.type):
                return emit_read(op, memory[variable], *operands)
            memory[variable] = emit_write(op, memory[variable], *operands)
            return []

    def _copy_branches(
        self, op: tf.Operation, inputs: list[_Value], memory: Memory, layer: str
    ) -> list[_Value]:
        (selector, *arguments), graphs = inputs, list_called_graphs(op)
        written = _find_written_variables(graphs, arguments)

        def copy_branch(graph: Any) -> tuple[list[Any], list[Any]]:
            local = dict(memory)
            results = self._call_graph(graph, arguments, local, layer)
            if any(isinstance(x, int) for x in results):
                raise make_access_error(op)
            return results, [local[variable] for variable in written]

        branches = [partial(copy_branch, graph) for graph in graphs]
        if op.type.endswith("Case"):
            results, values = tf.switch_case(selector, branches)
        else:
            results, values = tf.cond(tf.cast(selector, tf.bool), *branches)
        memory.update(zip(written, values, strict=True))
        return results

    def _copy_loop(
        self, op: tf.Operation, inputs: list[_Value], memory: Memory, layer: str
    ) -> list[_Value]:
        condition, body = list_called_graphs(op)
        if _find_written_variables([condition], inputs):
            raise make_access_error(op)
        written = _find_written_variables([body], inputs)
        indices = [index for index, x in enumerate(inputs) if not isinstance(x, int)]

        def unpack_state(state: list[Any]) -> tuple[list[_Value], Memory]:
            tensors = dict(zip(indices, state, strict=False))
            values = dict(zip(written, state[len(indices) :], strict=True))
            return [tensors.get(index, x) for index, x in enumerate(inputs)], memory | values

        def pack_state(arguments: list[_Value], local: Memory) -> list[Any]:
            return [*(arguments[i] for i in indices), *(local[variable] for variable in written)]

        def copy_condition(state: list[Any]) -> list[Any]:
            return self._call_graph(condition, *unpack_state(state), layer)

        def copy_body(state: list[Any]) -> list[Any]:
            arguments, local = unpack_state(state)
            return pack_state(self._call_graph(body, arguments, local, layer), local)

        start = pack_state(inputs, memory)
        results, final = unpack_state(build_while_loop(copy_condition, copy_body, start, ""))
        memory.update(final)
        return results


def _find_written_variables(graphs: list[Any], arguments: list[_Value]) -> list[int]:
    written = (arguments[index] for graph in graphs for index in find_assigned_inputs(graph))
    return sorted({x for x in written if isinstance(x, int)})


def _clone_op(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    target = tf.compat.v1.get_default_graph()
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    for value in attributes.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            target._add_function_recursive(op.graph._get_function(function.name))
    if op.type in DISTRIBUTIONS:  # The default key depends on the name, which inlining changes.
        attributes[DRAW_KEY] = tf.compat.v1.AttrValue(i=get_draw_key(op.node_def))
    dtypes = [tensor.dtype for tensor in op.outputs]
    clone = target._create_op_internal(op.type, inputs, dtypes, name=op.name, attrs=attributes)
    for tensor, result in zip(op.outputs, clone.outputs, strict=True):
        handle_data_util.copy_handle_data(tensor, result)
    return clone.outputs
