"""Compute one tensor of a traced function from other tensors, with TensorFlow's own kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from cnnx.errors import CnnxError, summarize_error
from cnnx.sources.activation_capture import CALL_OPS, execute_op, get_log_softmax_input, is_pure
from cnnx.sources.variables import get_called_graph

_IF_OPS = ("If", "StatelessIf")


class _Unavailable(Exception):
    """The tensor needs an input that was not fed, or an op that cannot run alone."""


def evaluate_tensor(function: Any, name: str, feeds: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """A tensor of a called function is named after the call, as in `call/add:0`."""
    captures = function.captured_inputs
    arguments = [None] * (len(function.inputs) - len(captures)) + captures
    try:
        with tf.device("/CPU:0"):
            y = _Scope(function.graph, "", arguments.__getitem__, feeds).evaluate_name(name)
    except _Unavailable, RecursionError, tf.errors.NotFoundError, tf.errors.UnimplementedError:
        return None
    except tf.errors.OpError as error:
        raise CnnxError(f"The source model rejects its input: {summarize_error(error)}") from error
    return np.asarray(tf.cast(y, tf.float32) if y.dtype.is_floating and y.dtype.size < 4 else y)


class _Scope:
    def __init__(
        self,
        graph: Any,
        prefix: str,
        get_argument: Callable[[int], Any],
        feeds: Mapping[str, np.ndarray],
    ):
        self._graph, self._prefix, self._feeds = graph, prefix, feeds
        self._get_argument = get_argument
        self._input_indices = {tensor.name: index for index, tensor in enumerate(graph.inputs)}
        self._results: dict[tf.Operation, list[Any]] = {}
        self._callees: dict[tf.Operation, _Scope] = {}

    def evaluate_name(self, name: str) -> Any:
        try:
            tensor = self._graph.get_tensor_by_name(name)
        except KeyError:
            for op in self._graph.get_operations():
                if op.type in CALL_OPS and name.startswith(f"{op.name}/"):
                    return self._enter_call(op).evaluate_name(name.removeprefix(f"{op.name}/"))
            raise _Unavailable from None
        return self._evaluate(tensor)

    def _evaluate(self, tensor: tf.Tensor) -> Any:
        op = tensor.op
        if (feed := self._feeds.get(self._prefix + tensor.name)) is not None:
            return tf.cast(feed, tensor.dtype)
        if tensor.name in self._input_indices:
            if (argument := self._get_argument(self._input_indices[tensor.name])) is None:
                raise _Unavailable
            return argument
        if op.type in (*CALL_OPS, *_IF_OPS):
            callee = self._enter_call(op)
            return callee._evaluate(callee._graph.outputs[tensor.value_index])
        if op not in self._results:
            if not is_pure(op) or any(a.type in ("func", "list(func)") for a in op.op_def.attr):
                raise _Unavailable
            if (logits := get_log_softmax_input(op)) is not None:
                return tf.nn.log_softmax(self._evaluate(logits))
            self._results[op] = execute_op(op, list(map(self._evaluate, op.inputs)))
        return self._results[op][tensor.value_index]

    def _enter_call(self, op: tf.Operation) -> _Scope:
        if op not in self._callees:
            attribute, inputs = "f", list(op.inputs)
            if op.type in _IF_OPS:
                attribute = "then_branch" if self._evaluate(inputs.pop(0)) else "else_branch"
            graph, prefix = get_called_graph(op, attribute), f"{self._prefix}{op.name}/"
            self._callees[op] = _Scope(
                graph, prefix, lambda i: self._evaluate(inputs[i]), self._feeds
            )
        return self._callees[op]
