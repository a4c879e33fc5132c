"""Trace an in-memory Keras model, `tf.Module` or `tf.function`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.types.experimental import ConcreteFunction, PolymorphicFunction

from cnnx.errors import CnnxError
from cnnx.sources.graphdef.graph import TensorRef
from cnnx.sources.graphdef.io_resolution import GraphSignature
from cnnx.sources.graphdef.tracing import trace_function_subgraph
from cnnx.sources.keras.backends.diagnosis import explain_tracing_error
from cnnx.sources.keras.backends.remote_model import RemoteModel
from cnnx.sources.keras.backends.remote_source import create_remote_source
from cnnx.sources.keras.predict import PredictSteps, suggest_call_only
from cnnx.sources.keras.tracing import trace_keras_model, trace_keras_submodel
from cnnx.sources.load_options import LoadOptions, SignatureOptions
from cnnx.sources.tf_functions import trace_function
from cnnx.sources.traced_source import TracedSource


def trace_object(model: Any, options: LoadOptions) -> TracedSource:
    if isinstance(model, RemoteModel):
        return _trace_remote_model(model, options)
    for package in ("keras", "tf_keras"):
        library = sys.modules.get(package)
        if library is not None and isinstance(model, library.layers.Layer):
            return _trace_keras(model, library, options)
    if isinstance(model, tf.Module) and callable(model):
        model = model.__call__
    if isinstance(model, (PolymorphicFunction, ConcreteFunction)):
        return _trace_subgraph(partial(trace_function, model), options)
    raise CnnxError(
        f"Cannot export an object of type {type(model).__name__}. "
        "Pass a Keras model, a tf.function or the path of a model file."
    )


def _trace_remote_model(remote: RemoteModel, options: LoadOptions) -> TracedSource:
    keras = sys.modules["keras"]
    steps = PredictSteps.from_model(remote.model, keras, options)
    if steps.has_predict_step and remote.backend == "jax":
        raise CnnxError(
            f"{type(remote.model).__name__} overrides predict_step() with JAX's stateless "
            "signature, which TensorFlow cannot trace. Move its computation into call() to export "
            f"that too.\n{suggest_call_only(options, steps)}"
        )
    try:
        source = _trace_keras(remote.model, keras, options)
    except CnnxError as error:
        raise explain_tracing_error(remote, error) from None
    return create_remote_source(source, remote, steps, options.overrides.call_only)


def _trace_keras(model: Any, keras: ModuleType, options: LoadOptions) -> TracedSource:
    steps = PredictSteps.from_model(model, keras, options)
    advice = suggest_call_only(options, steps) if steps else ""
    options = options.replace_overrides(call_only=False)
    try:
        if (backend := keras.backend.backend()) != "tensorflow":
            raise CnnxError(f"Keras is using the {backend} backend. Set KERAS_BACKEND=tensorflow.")
        source = trace_keras_submodel(model, keras, steps, options.overrides)
        source = source or _trace_subgraph(partial(trace_keras_model, model, keras, steps), options)
    except CnnxError as error:
        if not steps:
            raise
        raise CnnxError(f"{error}\n{advice}") from error
    source.call_only_advice = advice
    if steps and not options.overrides.inputs:
        source.notes.append(f"The file matches `predict`, including the model's {steps}.")
    return source


def _trace_subgraph(tracer: Callable[..., TracedSource], options: LoadOptions) -> TracedSource:
    """Call `tracer`; extract a subgraph if `options` names ops, not model inputs or outputs."""
    overrides = options.overrides
    if not overrides.inputs and not overrides.outputs:
        return tracer(options)
    full = tracer(replace(options, overrides=SignatureOptions()))
    inputs, outputs = ([spec.name for spec in specs] for specs in (full.inputs, full.outputs))
    if set(overrides.inputs) <= set(inputs) and set(overrides.outputs) <= set(outputs):
        return tracer(options)
    # Retrace, because the exported function may contain native nodes that TensorFlow cannot run.
    specs = [tf.TensorSpec(t.shape, t.dtype) for t in full.function.inputs[: len(inputs)]]
    function = tf.function(full.original).get_concrete_function(*specs)
    signature = GraphSignature(
        {name: TensorRef.parse(t.name) for name, t in zip(inputs, function.inputs, strict=False)},
        {name: TensorRef.parse(t.name) for name, t in zip(outputs, function.outputs, strict=True)},
    )
    subgraph = trace_function_subgraph(function, signature, options)
    subgraph.description = full.description
    return subgraph
