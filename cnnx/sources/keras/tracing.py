"""Resolve the inputs and outputs of a Keras 2 or Keras 3 model, and trace its inference graph."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import tensorflow as tf

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources import signatures
from cnnx.sources.io_names import deduplicate_names, flatten_with_names
from cnnx.sources.keras.layer_hooks import Calls, copy_for_recording, instrument_layers
from cnnx.sources.keras.predict import PredictSteps
from cnnx.sources.keras.stateful_models import (
    get_built_batch_size,
    has_stateful_layer,
    preserve_variable_values,
)
from cnnx.sources.keras.submodel import extract_submodel, get_layer_outputs, get_producer_layer
from cnnx.sources.load_options import LoadOptions, SignatureOptions, resolve_input_names
from cnnx.sources.signature_overrides import to_tensor_shape
from cnnx.sources.signatures import flatten_specs, substitute_tensors
from cnnx.sources.state.stateless_source import expose_state
from cnnx.sources.traced_source import TracedSource, trace_source, wrap_tracing_errors
from cnnx.sources.variables import skip_identities

type _Arguments = dict[str, Any]  # The nested specs of each parameter.
type _Forward = Callable[[list[Any], list[Any]], dict[str, Any]]


def trace_keras_model(
    model: Any, keras: ModuleType, steps: PredictSteps, options: LoadOptions
) -> TracedSource:
    overrides = options.overrides

    def run_forward(models: list[Any], arguments: list[Any]) -> dict[str, Any]:
        if not steps:
            return _name_outputs(model, models[0](*arguments, training=False))
        inputs = arguments[0] if len(arguments) == 1 else arguments
        return _name_outputs(model, steps.predict(models[0], keras, inputs))

    is_declared = getattr(model, "inputs", None) and not _has_implicit_input(model, keras)
    arguments = _get_input_specs(model) if is_declared else _infer_specs(model, options)
    arguments = _apply_shapes(arguments, overrides) if steps else arguments
    trace = partial(_trace_layers, [model], keras, run_forward)
    if is_declared:
        return trace(arguments, overrides)
    if not overrides.shapes and has_stateful_layer(model):  # Its loop needs a static batch size.
        arguments = _set_batch_size(arguments, get_built_batch_size(model) or 1)
    first_overrides = SignatureOptions() if options.samples is None else overrides
    source = trace(arguments, first_overrides)
    refined = _infer_integer_inputs(arguments, source) if options.samples is None else arguments
    if not overrides.shapes and expose_state(source).state:
        refined = _set_batch_size(refined, get_built_batch_size(model))
    is_final = refined == arguments and first_overrides == overrides
    return source if is_final else trace(refined, overrides)


def trace_keras_submodel(
    model: Any, keras: ModuleType, steps: PredictSteps, overrides: SignatureOptions
) -> TracedSource | None:
    """Trace `model` with other input layers, output layers or shapes; None if not applicable."""
    is_requested = overrides.inputs or overrides.outputs or (overrides.shapes and not steps)
    if not is_requested or not getattr(model, "inputs", None):
        return None
    outputs = _name_outputs(model, model.outputs if _is_sequential(model) else model.output)
    declared = _get_input_specs(model)
    input_names = [spec.name for spec in flatten_specs(declared)]
    is_input_cut = not set(overrides.inputs) <= set(input_names)
    if steps.has_predict_step:
        layer_names = get_layer_outputs(model).keys() - outputs.keys() - set(input_names)
        if inner_names := sorted(layer_names & {*overrides.inputs, *overrides.outputs}):
            raise CnnxError(f"The layer {inner_names[0]!r} is inside the model's predict_step.")
        return None
    is_preprocessed = steps.has_preprocessor and not is_input_cut
    cuts = SignatureOptions(outputs=overrides.outputs) if is_preprocessed else overrides
    if (submodel := extract_submodel(model, keras, outputs, cuts)) is None:
        return None

    def run_forward(models: list[Any], arguments: list[Any]) -> dict[str, Any]:
        (inputs,) = arguments
        if is_preprocessed:
            tensors = tf.nest.flatten(steps.preprocess(models[1], keras, inputs))
            inputs = [tensors[input_names.index(name)] for name in submodel.input_names]
        results = tf.nest.flatten(models[0](inputs, training=False))
        return dict(zip(submodel.output_names, results, strict=True))

    if is_preprocessed:
        arguments, overrides = _apply_shapes(declared, overrides), replace(overrides, outputs=())
        return _trace_layers([submodel.model, model], keras, run_forward, arguments, overrides)
    pairs = zip(submodel.input_names, submodel.model.inputs, strict=True)
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype, name) for name, tensor in pairs]
    arguments = {"inputs": specs}
    return _trace_layers([submodel.model], keras, run_forward, arguments, submodel.overrides)


def _apply_shapes(arguments: _Arguments, overrides: SignatureOptions) -> _Arguments:
    """Apply `overrides.shapes` unchecked, because `predict` may take other shapes than layers."""
    specs = flatten_specs(arguments)
    names = [spec.name for spec in specs if spec.name not in overrides.values]
    shapes = resolve_input_names(overrides.shapes, names)
    for index, spec in enumerate(specs):
        if spec.name in shapes:
            specs[index] = tf.TensorSpec(to_tensor_shape(shapes[spec.name]), spec.dtype, spec.name)
    return dict(zip(arguments, substitute_tensors(list(arguments.values()), specs), strict=True))


def _set_batch_size(arguments: _Arguments, size: int | None) -> _Arguments:
    def set_first_axis(spec: tf.TensorSpec) -> tf.TensorSpec:
        shape = [size, *spec.shape[1:]][: spec.shape.rank]
        return tf.TensorSpec(shape, spec.dtype, spec.name)

    return {name: tf.nest.map_structure(set_first_axis, item) for name, item in arguments.items()}


def _trace_layers(
    models: list[Any], keras: ModuleType, forward: _Forward, specs: Any, overrides: SignatureOptions
) -> TracedSource:
    """Trace `forward(models, arguments)` on instrumented copies; `specs` types the arguments."""
    eager_models = list(models)

    def call_models(called_models: list[Any], *tensors: tf.Tensor) -> dict[str, Any]:
        return forward(called_models, substitute_tensors(list(specs.values()), tensors))

    @contextmanager
    def record_layer_outputs() -> Iterator[Calls]:
        eager_models[:], calls = copy_for_recording(models, keras)
        try:
            yield calls
        finally:
            eager_models[:] = models

    signature = flatten_specs(specs)
    if not models[0].built:
        # Build eagerly: weights created inside a trace would not belong to the model afterward.
        with wrap_tracing_errors(signature), preserve_variable_values(models[0]):
            shapes = [[1 if size is None else size for size in spec.shape] for spec in signature]
            call_models(models, *map(tf.zeros, shapes, [s.dtype for s in signature], strict=True))
    kind = "Keras 3 model" if keras.__name__ == "keras" else "Keras 2 model"
    with instrument_layers(models, keras) as (copies, layers):
        traced, original = partial(call_models, copies), partial(call_models, eager_models)
        source = trace_source(
            traced, signature, overrides, description=kind, shared_batch=True, original=original
        )
    source.layers, source.keras_model = layers, models[0]
    source.record_layer_outputs = record_layer_outputs
    return source


def _has_implicit_input(model: Any, keras: ModuleType) -> bool:
    """Return whether a Sequential inferred its Input, and batch size, from its first call."""
    if not isinstance(model, keras.Sequential):
        return False
    first = model.inputs[0]
    is_auto_named = re.fullmatch(r"input_layer(_\d+)?|.+_input", get_producer_layer(first).name)
    return bool(is_auto_named) and first.shape[0] is not None and not has_stateful_layer(model)


def _get_input_specs(model: Any) -> _Arguments:
    def make_spec(tensor: Any) -> tf.TensorSpec:
        if getattr(tensor, "sparse", False) or getattr(tensor, "ragged", False):
            raise CnnxError(f"Input {tensor.name!r} is sparse or ragged. Use a dense tensor.")
        return tf.TensorSpec(tensor.shape, tensor.dtype, get_producer_layer(tensor).name)

    structure = model.inputs[0] if _is_sequential(model) else model.input
    return {"inputs": tf.nest.map_structure(make_spec, structure)}


def _is_sequential(model: Any) -> bool:
    return any(base.__name__ == "Sequential" for base in type(model).__mro__)


def _infer_specs(model: Any, options: LoadOptions) -> _Arguments:
    if getattr(model, "inputs", None):
        declared = _get_input_specs(model)["inputs"]
        return {"inputs": tf.TensorSpec((None, *declared.shape[1:]), declared.dtype, declared.name)}
    if options.samples is not None:
        return signatures.infer_argument_specs(model.call, options.samples)
    names = signatures.list_required_parameters(model.call)
    if len(user_shapes := resolve_input_names(options.overrides.shapes, names)) == len(names):
        return {name: tf.TensorSpec(to_tensor_shape(user_shapes[name])) for name in names}
    if hasattr(model, "save_spec") and (saved := model.save_spec()) is not None:
        unnamed = tf.nest.map_structure(lambda s: tf.TensorSpec(s.shape, s.dtype), saved[0])
        return dict(zip(names, unnamed, strict=False))
    shapes = list((getattr(model, "_build_shapes_dict", None) or {}).values())
    if len(shapes) < len(names):
        raise CnnxError(
            "The model was never built, so its input shapes are unknown. Add a keras.Input, "
            f"call the model once, or pass {format_option('shape')} or {format_option('data')}."
        )
    return {name: _shapes_to_specs(shape) for name, shape in zip(names, shapes, strict=False)}


def _shapes_to_specs(shapes: Any) -> Any:
    if isinstance(shapes, dict):
        return {key: _shapes_to_specs(shape) for key, shape in shapes.items()}
    if all(size is None or isinstance(size, int) for size in shapes):
        return tf.TensorSpec((None, *shapes[1:]), tf.float32)
    return [_shapes_to_specs(shape) for shape in shapes]


def _infer_integer_inputs(arguments: _Arguments, source: TracedSource) -> _Arguments:
    """Retype each input that is only cast to an integer dtype; Keras records no input dtypes."""
    placeholders = iter(source.function.inputs)
    cast_ops = [op for op in source.function.graph.get_operations() if op.type == "Cast"]
    casts = {id(skip_identities(op.inputs[0])): op.outputs[0].dtype for op in cast_ops}

    def retype_input(spec: tf.TensorSpec) -> tf.TensorSpec:
        tensor = next(placeholders)
        # A mask only compares the IDs with zero, and Shape does not read their values.
        consumer_types = {op.type for op in tensor.consumers()} - {"NotEqual", "Shape"}
        if consumer_types == {"Cast"} and casts[id(tensor)].is_integer:
            return tf.TensorSpec(spec.shape, casts[id(tensor)], spec.name)
        return spec

    return {name: tf.nest.map_structure(retype_input, item) for name, item in arguments.items()}


def _name_outputs(model: Any, result: Any) -> dict[str, Any]:
    """Name the tensors in `result` by their dictionary keys, or else by their producer layers."""
    named = flatten_with_names(result, "output")
    declared = getattr(model, "outputs", None) or []
    if isinstance(result, dict) or len(declared) != len(named):
        return dict(named)
    names = deduplicate_names(get_producer_layer(tensor).name for tensor in declared)
    return dict(zip(names, tf.nest.flatten(result), strict=True))
