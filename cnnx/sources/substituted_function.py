"""Run a traceable model as a graph in which the faulty kernels are substituted."""

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute

from cnnx.sources.kernel_substitution import may_have_log_softmax, substitute_kernels


class SubstitutedFunction:
    """`call`, traced for the exact shapes of `tensors`, as an eager call would see them.

    It runs renamed copies of the traced functions, so the caller's functions are not modified.
    """

    def __init__(self, call: Callable[..., Any], tensors: Sequence[tf.Tensor]):
        specs = map(tf.TensorSpec.from_tensor, tensors)
        self._function = tf.function(call, autograph=False).get_concrete_function(*specs)
        library = tf.compat.v1.GraphDef().library
        library.function.append(self._function.function_def)
        library.function.extend(
            f.cached_definition for f in self._function.graph._functions.values()
        )
        # The attributes enable the graph optimizer, which is slow but keeps Log(Softmax(x)) finite.
        options = context.context().function_call_options.as_attrs()
        self._attributes = sum(options.items(), ()) if may_have_log_softmax([], library) else ()
        self.substitutions = substitute_kernels([], library)
        _rename_functions(library, f"_{uuid.uuid4().hex}")
        self._name = library.function[0].signature.name
        for definition in library.function:
            context.context().add_function_def(definition)
            weakref.finalize(
                self, context.remove_function, definition.signature.name
            ).atexit = False

    def __call__(self, *tensors: tf.Tensor) -> Any:
        function = self._function
        inputs = [*tensors, *function.captured_inputs]
        results = execute.execute(
            self._name, len(function.outputs), inputs, self._attributes, context.context()
        )
        return tf.nest.pack_sequence_as(function.structured_outputs, results)


def _rename_functions(library: Any, suffix: str) -> None:
    names = {function.signature.name for function in library.function}
    for function in library.function:
        function.signature.name += suffix
        for node in function.node_def:
            if node.op in names:
                node.op += suffix
            for value in node.attr.values():
                for callee in [value.func] if value.HasField("func") else value.list.func:
                    if callee.name in names:
                        callee.name += suffix
