"""Capture the activations that a source's layers or ops compute on concrete inputs."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from cnnx.errors import CnnxError
from cnnx.source_protocol import LayerActivation
from cnnx.sources.kernel_substitution import find_defects, get_substitute
from cnnx.sources.variables import (
    BRANCH_OPS,
    LOOP_OPS,
    get_called_graph,
    list_called_graphs,
    skip_identities,
)

# The path and the outputs of each layer call. Inner layers precede outer layers.
type Calls = list[tuple[str, list[tf.Tensor]]]
type _Activation = tuple[str, str, Any]  # Layer name, tensor name in the traced graph, and value.
type _Value = tuple[Any, bool] | None  # A tensor's value, and whether it depends on the inputs.
type _Evaluation = Generator[_Activation, None, list[_Value]]

_READ_OPS = ("ReadVariableOp", "ResourceGather", "LookupTableFindV2")
_EQUALITY_OPS = ("Equal", "NotEqual")
CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")


def collect_activations(candidates: Iterator[_Activation]) -> list[LayerActivation]:
    values: dict[str, LayerActivation] = {}
    for layer, tensor, result in candidates:
        # Attribute each tensor to its producer, not to a later identity layer such as Dropout.
        if result.dtype.is_floating and tensor not in values:
            upcast = result if result.dtype.size >= 4 else tf.cast(result, tf.float32)
            values[tensor] = LayerActivation(layer, tensor, np.asarray(upcast))
    return list(values.values())


def match_layer_outputs(traced: Calls, calls: Calls) -> Iterator[_Activation]:
    """Pair the eager values in `calls` with the tensor names in `traced`."""
    results, tensors = _group_by_path(calls), _group_by_path(traced)
    # A layer inside a loop or a branch has different call counts in the eager run and the trace.
    paths = [p for p in tensors if list(map(len, results[p])) == list(map(len, tensors[p]))]
    comparable = {path: iter(results[path]) for path in paths}
    for path, outputs in traced:
        if path in comparable:
            for tensor, result in zip(outputs, next(comparable[path]), strict=True):
                if tensor.shape.is_compatible_with(result.shape):
                    yield path, tensor.name, result


def _group_by_path(calls: Calls) -> dict[str, list[list[tf.Tensor]]]:
    grouped = defaultdict(list)
    for path, tensors in calls:
        grouped[path].append(tensors)
    return grouped


def capture_op_outputs(function: Any, inputs: Sequence[np.ndarray]) -> Iterator[_Activation]:
    """Run each op of `function` eagerly, so that the graph optimizer fuses no intermediates."""
    with tf.device("/CPU:0"):
        xs = [tf.cast(x, tensor.dtype) for x, tensor in zip(inputs, function.inputs, strict=False)]
    arguments = [(x, True) for x in xs] + [(x, False) for x in function.captured_inputs]
    yield from _evaluate_graph(function.graph, arguments, "")


def _evaluate_graph(graph: Any, arguments: Sequence[_Value], scope: str) -> _Evaluation:
    """Yield the activations of `graph`, and return its outputs, with None for any not computed."""
    values = {tensor.name: x for tensor, x in zip(graph.inputs, arguments, strict=True)}
    results: list[Any]
    for op in graph.get_operations():
        inputs = [values.get(tensor.name) for tensor in op.inputs]
        if op.type in CALL_OPS:
            inner_scope = f"{scope}{op.name}/"
            results = yield from _evaluate_graph(get_called_graph(op, "f"), inputs, inner_scope)
            values.update(zip((tensor.name for tensor in op.outputs), results, strict=True))
            continue
        available = [x for x in inputs if x is not None]
        if not is_pure(op) or len(available) < len(inputs):
            continue
        try:
            logits = get_log_softmax_input(op)
            if logits is not None and (logits_value := values.get(logits.name)):
                results = [tf.nn.log_softmax(logits_value[0])]
            else:
                results = execute_op(op, [x for x, _ in available])
        except tf.errors.OpError:  # The op runs only in a graph, so its consumers are skipped too.
            continue
        if op.type in _EQUALITY_OPS and any(y.ndim > results[0].ndim for y, _ in available):
            shapes = " and ".join(str(y.shape) for y, _ in available)
            raise CnnxError(f"{op.name!r} compares the shapes {shapes}, which do not broadcast.")
        is_input_dependent = any(is_dependent for _, is_dependent in available)
        for tensor, result in zip(op.outputs, results, strict=True):
            values[tensor.name] = result, is_input_dependent
            if is_input_dependent and op.type != "Identity":
                yield op.name, scope + tensor.name, result
    return [values.get(tensor.name) for tensor in graph.outputs]


def has_unchecked_broadcast(graph: Any) -> bool:
    """Return whether an `==` may get incompatible shapes, for which it returns a scalar False.

    ONNX's Equal rejects such shapes, as TensorFlow's other ops do. So does `capture_op_outputs`.
    """
    return any(
        has_unchecked_broadcast(get_called_graph(op, "f"))
        if op.type in CALL_OPS
        else op.type in _EQUALITY_OPS
        and not op.get_attr("incompatible_shape_error")
        and all(tensor.shape.num_elements() != 1 for tensor in op.inputs)
        for op in graph.get_operations()
    )


def get_log_softmax_input(op: tf.Operation) -> tf.Tensor | None:
    """Return x for Log(Softmax(x)), which TensorFlow's graph optimizer fuses into LogSoftmax."""
    softmax = skip_identities(op.inputs[0]).op if op.type == "Log" else None
    return softmax.inputs[0] if softmax is not None and softmax.type == "Softmax" else None


def is_pure(op: tf.Operation) -> bool:
    """Return whether `op` has outputs, has no side effects and calls no Python."""
    if not op.outputs or op.type == "Placeholder" or "token" in op.node_def.attr:
        return False
    if graphs := list_called_graphs(op):  # An assertion or a variable read makes `op` stateful.
        inner_ops = (inner for graph in graphs for inner in graph.get_operations())
        return all(map(_can_run_in_function, inner_ops))
    return op.type in _READ_OPS or not op.op_def.is_stateful


def _can_run_in_function(op: tf.Operation) -> bool:
    """Return False for a faulty kernel too, since it is not substituted inside a function."""
    is_inert = op.type in ("Placeholder", "Const", "NoOp", "Assert")
    return is_inert or (is_pure(op) and not find_defects(op.node_def))


def _run_control_flow(op: tf.Operation, inputs: list[Any]) -> list[Any]:
    """Call the functions of a loop or a branch. Its eager kernel can deadlock if they nest."""

    def call_function(attribute: Any, arguments: list[Any]) -> list[Any]:
        return list(op.graph._get_function(attribute.name).call_flat(*arguments) or ())

    if op.type in LOOP_OPS:
        while call_function(op.get_attr("cond"), inputs)[0]:
            inputs = call_function(op.get_attr("body"), inputs)
        return inputs
    selector, *arguments = inputs
    if op.type.endswith("If"):
        return call_function(op.get_attr("then_branch" if selector else "else_branch"), arguments)
    branches, index = op.get_attr("branches"), int(selector)
    return call_function(branches[index if 0 <= index < len(branches) else -1], arguments)


def execute_op(op: tf.Operation, inputs: list[Any]) -> list[Any]:
    if op.type == "Const":  # Eager execution takes no tensors as attributes.
        return [tf.constant(tf.make_ndarray(op.get_attr("value")))]
    names = [formal.name for formal in op.op_def.attr if formal.name in op.node_def.attr]
    attributes = tuple(item for name in names for item in (name, op.get_attr(name)))
    with tf.device("/CPU:0"):
        if op.type in (*LOOP_OPS, *BRANCH_OPS):
            return _run_control_flow(op, inputs)
        if find_defects(op.node_def):
            return [get_substitute(op.node_def)(*inputs)]
        return execute.execute(op.type, len(op.outputs), inputs, attributes, context.context())
