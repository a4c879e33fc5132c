"""Represent the state of a TFLite file as `tf.Variable`s, and exchange their values with LiteRT.

State is either a resource variable, or a variable tensor of a single-step operator.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from cnnx.errors import CnnxError
from cnnx.sources.tflite.flatbuffer_model import (
    STATE_INPUTS,
    ResourceKey,
    TfliteModel,
    TfliteSubgraph,
    TfliteTensor,
)
from cnnx.sources.tflite.interpreter import TfliteInterpreter

_MAX_TENSOR_ELEMENT_COUNT = 1 << 28


@dataclass
class TfliteVariables:
    resources: dict[ResourceKey, tf.Variable] = field(default_factory=dict)
    tensors: dict[int, tf.Variable] = field(default_factory=dict)  # By index in the main subgraph.
    # The resources that CALL_ONCE initializes. LiteRT fails to read another before its assignment.
    initialized_keys: list[ResourceKey] = field(default_factory=list)

    def list_exchanged(self) -> list[tf.Variable]:
        """Return the variables in the order of the tensors of `add_state_access`."""
        return [*self.tensors.values(), *(self.resources[key] for key in self.initialized_keys)]

    def read_exchanged(self) -> list[np.ndarray]:
        return [np.asarray(variable.numpy()) for variable in self.list_exchanged()]

    def get_resource(self, key: ResourceKey, tensor: TfliteTensor) -> tf.Variable:
        """Return the variable `key`, which is created like `tensor` if it has no initial value."""
        if key not in self.resources:
            self.resources[key] = _create_zero_variable(tensor, _format_key(key))
        return self.resources[key]

    def add_state_access(self, content: bytes) -> tuple[bytes, list[tuple[int, int]]]:
        """Return the file `content` with two tensors for each variable, and their indices.

        The first sets the variable before the file's own operators run; the second receives its
        final value. LiteRT's Python API has no other access to a resource variable.
        """
        indices = [(index, index) for index in self.tensors]
        if not self.initialized_keys:
            return content, indices
        model = TfliteModel(content)
        graph, writes, reads = model.subgraphs[0], [], []
        for key in self.initialized_keys:
            variable = self.resources[key]
            dtype = np.dtype(variable.dtype.name)
            handle, handle_operator = _add_handle(model, key)
            first = graph.add_tensor(variable.shape.as_list(), dtype, isVariable=True)
            last = graph.add_tensor(variable.shape.as_list(), dtype)
            assignment = model.create_operator("ASSIGN_VARIABLE", [handle, first], [])
            writes += [handle_operator, assignment]
            reads.append(model.create_operator("READ_VARIABLE", [handle], [last]))
            indices.append((first, last))
        others = [op.raw for op in graph.operators if op.op_type != "CALL_ONCE"]
        graph.raw.operators = [*_list_initializer_calls(graph), *writes, *others, *reads]
        graph.raw.outputs = graph.outputs + [operator.outputs[0] for operator in reads]
        model.reload_subgraphs()
        return model.to_bytes(), indices


def create_variables(model: TfliteModel) -> TfliteVariables:
    """Return the variables of `model`, with the values from which LiteRT's first call starts."""
    variables, graph = TfliteVariables(), model.subgraphs[0]
    for key, value in _run_initializers(model):
        variables.resources[key] = _create_variable(value, _format_key(key))
        variables.initialized_keys.append(key)
    for subgraph in model.subgraphs:
        for operator in subgraph.operators:
            if subgraph is not graph and operator.op_type in STATE_INPUTS:
                raise CnnxError(
                    f"{subgraph.get_layer_name(operator)!r} ({operator.op_type}) keeps state "
                    "inside a loop or a branch. Export the source model of the TFLite file."
                )
            for index in operator.state_inputs:
                tensor = graph.tensors[index]
                variables.tensors[index] = _create_zero_variable(tensor, tensor.name)
    return variables


def _run_initializers(original: TfliteModel) -> Iterator[tuple[ResourceKey, np.ndarray]]:
    """Run the subgraphs of CALL_ONCE in LiteRT, and yield the resources that they assign."""
    assigned = {
        graph.resource_keys[operator.inputs[0]]: graph.tensors[operator.inputs[1]]
        for call in _list_initializer_calls(original.subgraphs[0])
        for graph in [original.subgraphs[call.builtinOptions.initSubgraphIndex]]
        for operator in graph.operators
        if operator.op_type == "ASSIGN_VARIABLE"
    }
    if not assigned:
        return
    model = TfliteModel(original.to_bytes())
    graph = model.subgraphs[0]
    graph.raw.operators = _list_initializer_calls(graph)
    graph.raw.tensors, graph.raw.inputs, graph.raw.outputs = [], [], []
    for key, tensor in assigned.items():
        handle, handle_operator = _add_handle(model, key)
        graph.raw.outputs.append(index := graph.add_tensor([], tensor.dtype))
        read = model.create_operator("READ_VARIABLE", [handle], [index])
        graph.raw.operators += [handle_operator, read]
    model.raw.signatureDefs = None
    model.reload_subgraphs()
    interpreter = TfliteInterpreter(model.to_bytes(), graph.raw.outputs, may_crash=True)
    yield from zip(assigned, interpreter.run([]), strict=True)


def _list_initializer_calls(graph: TfliteSubgraph) -> list[Any]:
    return [operator.raw for operator in graph.operators if operator.op_type == "CALL_ONCE"]


def _add_handle(model: TfliteModel, key: ResourceKey) -> tuple[int, Any]:
    """Add a handle tensor to the main subgraph. Return its index, and the operator that sets it."""
    index = model.subgraphs[0].add_tensor([], "resource")
    operator = model.create_operator("VAR_HANDLE", [], [index])
    operator.builtinOptionsType = schema.BuiltinOptions.VarHandleOptions
    operator.builtinOptions = schema.VarHandleOptionsT(*key)
    return index, operator


def _create_zero_variable(tensor: TfliteTensor, name: str) -> tf.Variable:
    shape = [] if tensor.raw.shape is None else list(tensor.raw.shape)
    if np.prod(shape, dtype=float) > _MAX_TENSOR_ELEMENT_COUNT:
        raise ValueError(f"variable {name!r} exceeds {_MAX_TENSOR_ELEMENT_COUNT} elements")
    params = tensor.quantization
    zero = params.zero_point if params and tensor.dtype == np.int8 else 0  # As in LiteRT's reset.
    return _create_variable(np.full(shape, zero, tensor.dtype), name)


def _create_variable(value: np.ndarray, name: str) -> tf.Variable:
    with tf.init_scope(), tf.name_scope(""), tf.device("/CPU:0"):
        # `tf.Variable` would fail inside a traced function, which must not create variables twice.
        return ResourceVariable(value, trainable=False, name=name)


def _format_key(key: ResourceKey) -> str:
    return key.name.decode(errors="replace") or "variable"
