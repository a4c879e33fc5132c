"""Trace a `tf.function` or one of its concrete functions."""

from typing import Any

import tensorflow as tf

from cnnx.data import Samples
from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.io_names import flatten_with_names
from cnnx.sources.load_options import LoadOptions
from cnnx.sources.signatures import flatten_specs, infer_argument_specs, substitute_tensors
from cnnx.sources.traced_source import TracedSource, trace_source, wrap_tracing_errors


def trace_function(function: Any, options: LoadOptions) -> TracedSource:
    with wrap_tracing_errors([]):
        positional, keywords = _get_specs(function, options.samples)
    arguments = [*positional.values(), *keywords.values()]

    def call_function(*tensors: tf.Tensor) -> dict[str, Any]:
        values = substitute_tensors(arguments, tensors)
        kwargs = dict(zip(keywords, values[len(positional) :], strict=True))
        return dict(flatten_with_names(function(*values[: len(positional)], **kwargs), "output"))

    specs = flatten_specs(positional | keywords)
    return trace_source(call_function, specs, options.overrides, description="tf.function")


def _get_specs(function: Any, samples: Samples | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the specs of the positional and of the keyword arguments, by parameter name."""
    if isinstance(function, tf.types.experimental.PolymorphicFunction):
        if function.input_signature is not None:
            function = function.get_concrete_function()
        elif samples is not None:
            return infer_argument_specs(function.python_function, samples), {}
        elif len(traces := function._list_all_concrete_functions()) == 1:
            function = traces[0]
        else:
            raise CnnxError(
                "The tf.function's input shapes are unknown. Declare an input_signature, "
                f"or pass example inputs with {format_option('data')}."
            )
    values, keywords = function.structured_input_signature
    return dict(zip(function.function_type.parameters, values, strict=False)), dict(keywords)
