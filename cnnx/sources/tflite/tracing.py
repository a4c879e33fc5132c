"""Trace a TFLite file as a function, and run the file in LiteRT for verification."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from cnnx.errors import CnnxError
from cnnx.messages import format_count
from cnnx.source_protocol import LayerActivation, QuantizedActivation
from cnnx.sources.formats import make_corruption_error
from cnnx.sources.load_options import LoadOptions, resolve_input_names
from cnnx.sources.signature_overrides import to_tensor_shape
from cnnx.sources.tflite import activations, dynamic_range, importer
from cnnx.sources.tflite.detection import DETECTION_OPERATOR
from cnnx.sources.tflite.flatbuffer_model import (
    CUSTOM_PREFIX,
    TfliteModel,
    TfliteOperator,
    TfliteSubgraph,
    TfliteTensor,
    find_reachable_subgraphs,
)
from cnnx.sources.tflite.interpreter import TfliteInterpreter
from cnnx.sources.tflite.io_resolution import TfliteSignature, resolve_signature
from cnnx.sources.tflite.mediapipe_operators import MEDIAPIPE_IMPORTERS, remove_unpooling_padding
from cnnx.sources.tflite.rounding_error import RoundingErrorTracker
from cnnx.sources.tflite.variables import TfliteVariables, create_variables
from cnnx.sources.traced_source import TracedSource, trace_source
from cnnx.tensor_spec import Arrays

_FORMAT = "TFLite file"
_QUANTIZED_FORMAT = "quantised TFLite file"
_DYNAMIC_RANGE_FORMAT = "dynamic-range TFLite file"  # Only if the file reproduces the rounding.
type _Feeds = Mapping[str, np.ndarray]


@dataclass(kw_only=True)
class TfliteSource(TracedSource):
    """Captures activations from LiteRT, because the traced function is cnnx's own translation."""

    model: TfliteModel
    interpreter: TfliteInterpreter
    # The producer and the traced value of each tensor, by index and in execution order.
    activations: Mapping[int, tuple[TfliteOperator, tf.Tensor]]
    rounding_error: RoundingErrorTracker | None

    def collect_notes(self) -> list[str]:
        return self.notes + ([str(self.rounding_error)] if self.rounding_error else [])

    def capture_activations(self, feeds: _Feeds) -> tuple[Arrays, list[LayerActivation]]:
        tensors = self.model.subgraphs[0].tensors
        return self.run(feeds), [
            LayerActivation(tensors[index].name, traced.name, self.interpreter.get_tensor(index))
            for index, (_, traced) in self.activations.items()
            if tensors[index].dtype.kind == "f"
        ]


class QuantizedTfliteSource(TfliteSource):
    def capture_quantized_activations(self, feeds: _Feeds) -> list[QuantizedActivation]:
        self.run(feeds)
        model, graph, interpreter = self.model, self.model.subgraphs[0], self.interpreter
        captured = list(activations.capture_incoming_state(graph, interpreter))
        for index, (operator, _) in self.activations.items():
            captured += activations.capture_static_activations(model, operator, interpreter, index)
        if self.description == _DYNAMIC_RANGE_FORMAT:
            scratch = interpreter.list_int8_scratch_tensors(len(graph.tensors))
            for operator in graph.operators:
                captured += activations.capture_dynamic_activations(
                    graph, operator, interpreter, scratch
                )
        return captured


def load_tflite_file(path: Path, options: LoadOptions) -> TracedSource:
    model = _read_model(path)
    signature = resolve_signature(model, options)
    inputs, outputs = list(signature.inputs.values()), list(signature.outputs.values())
    model.extract_subgraph(signature.subgraph_index, inputs, outputs)
    model.clear_subgraphs_except(find_reachable_subgraphs(model.subgraphs, [0]))
    importer.reject_unknown_operators(model, options)
    dynamic_range.retype_legacy_weights(model)
    hybrid_layers = [
        [graph.tensors[index] for index in weights]
        for graph in model.subgraphs
        for operator in graph.operators
        if (weights := dynamic_range.list_hybrid_weights(graph, operator))
    ]
    variables = create_variables(model)
    if not hybrid_layers:
        return _trace_model(model, variables, signature, options)
    # LiteRT's DEQUANTIZE reads neither sparse nor packed weights.
    can_dequantize = all(weights.is_plain_int8 for layer in hybrid_layers for weights in layer)
    if can_dequantize and options.description != _DYNAMIC_RANGE_FORMAT:
        original = _create_interpreter(model, variables, model.to_bytes())
        tracker = RoundingErrorTracker(original, len(hybrid_layers))
        source = _trace_model(model, variables, signature, options, tracker)
        # A file that is being verified must be compared in the way in which it was exported.
        if options.description or tracker.is_error_negligible(source, options.samples):
            return source
    source = _trace_model(model, variables, signature, options, rounds_inputs=True)
    source.notes.append(
        f"The file rounds the inputs of {format_count(len(hybrid_layers), 'layer')} to 8 bits, as "
        "LiteRT does for integer weights."
    )
    return source


def _trace_model(
    model: TfliteModel,
    variables: TfliteVariables,
    signature: TfliteSignature,
    options: LoadOptions,
    tracker: RoundingErrorTracker | None = None,
    rounds_inputs: bool = False,
) -> TfliteSource:
    """Trace `model`. With `tracker`, LiteRT runs it on dequantized weights."""
    graph, content = model.subgraphs[0], model.to_bytes()
    content = dynamic_range.dequantize_weights(content) if tracker else content
    interpreter = _create_interpreter(model, variables, content)
    context = importer.ImportContext(model, variables, rounds_inputs)
    values: dict[int, Any] = {}

    def call_model(*tensors: tf.Tensor) -> dict[str, Any]:
        results, imported = importer.import_subgraph(context, graph, tensors)
        values.update(imported)
        return dict(zip(signature.outputs, results, strict=True))

    def run_original(*tensors: tf.Tensor) -> dict[str, Any]:
        arrays = [*map(np.asarray, tensors), *variables.read_exchanged()]
        results = interpreter.run(arrays)
        results, state = results[: len(graph.outputs)], results[len(graph.outputs) :]
        for variable, value in zip(variables.list_exchanged(), state, strict=True):
            variable.assign(value)
        if tracker is not None:
            tracker.measure_error(arrays, results)
        return dict(zip(signature.outputs, results, strict=True))

    overrides = replace(options.overrides, outputs=())
    # LiteRT can resize an input to any shape that the operators accept.
    shapes = resolve_input_names(overrides.shapes, list(signature.inputs))
    specs = [_make_spec(graph.tensors[i], name, shapes) for name, i in signature.inputs.items()]
    traced = trace_source(call_model, specs, overrides, description=_FORMAT, original=run_original)
    # The verifier would take a crash for a rejection of its inputs.
    zeros = [np.zeros([size or 1 for size in spec.shape], spec.dtype.name) for spec in specs]
    interpreter.check_for_crash(zeros + variables.read_exchanged())
    scopes = {importer.get_name_scope(i): tensor.name for i, tensor in enumerate(graph.tensors)}
    traced.layers = {
        operation: scopes[scope]
        for operation in traced.function.graph.get_operations()
        if (scope := re.split("[/_]", operation.name)[0]) in scopes
    }
    produced = {i: (operator, values[i]) for i, operator in _find_activations(graph).items()}
    is_quantized = any(graph.tensors[index].quantization for index in (*graph.inputs, *produced))
    if is_quantized or rounds_inputs:
        traced.description = _DYNAMIC_RANGE_FORMAT if rounds_inputs else _QUANTIZED_FORMAT
    elif overrides.nchw:  # The transposed outputs replace these activations.
        produced = {index: pair for index, pair in produced.items() if index not in graph.outputs}
    traced.notes += signature.notes + _format_notes(graph, signature)
    cls = QuantizedTfliteSource if is_quantized or rounds_inputs else TfliteSource
    fields: dict[str, Any] = {"model": model, "interpreter": interpreter, "activations": produced}
    return cls(**vars(traced) | fields, rounding_error=tracker)


def _find_activations(graph: TfliteSubgraph) -> dict[int, TfliteOperator]:
    """Return the producer of each tensor that depends on inputs or state and is observable."""
    dependent = set(graph.inputs)
    producers: dict[int, TfliteOperator] = {}
    # LiteRT does not allocate the unused outputs of a loop.
    used = {*graph.outputs, *(index for operator in graph.operators for index in operator.inputs)}
    for operator in graph.find_operators(graph.inputs, graph.outputs):
        if dependent.intersection(operator.inputs) or _reads_state(graph, operator):
            dependent.update(operator.outputs)
            # XNNPACK stores the indices of a MaxPoolingWithArgmax2D in a private format.
            outputs = operator.outputs[:1] if _needs_xnnpack(operator) else operator.outputs
            producers |= {
                i: operator for i in outputs if i in used and not graph.tensors[i].is_resource
            }
    return producers


def _reads_state(graph: TfliteSubgraph, operator: TfliteOperator) -> bool:
    return operator.op_type == "READ_VARIABLE" or operator in graph.stateful_calls


def _needs_xnnpack(operator: TfliteOperator) -> bool:
    return operator.op_type.removeprefix(CUSTOM_PREFIX) in MEDIAPIPE_IMPORTERS


def _create_interpreter(
    model: TfliteModel, variables: TfliteVariables, content: bytes
) -> TfliteInterpreter:
    """Return an interpreter for `content`, which has the tensors of `model`."""
    graph = model.subgraphs[0]
    # The fast suppression does not write the rows after the last detection.
    detectors = [op for op in graph.operators if op.op_type == CUSTOM_PREFIX + DETECTION_OPERATOR]
    zeroed = [index for operator in detectors for index in operator.outputs]
    if uses_xnnpack := any(map(_needs_xnnpack, graph.operators)):
        exposed = TfliteModel(content)
        outputs = dict.fromkeys([*graph.outputs, *_find_activations(graph)])
        exposed.extract_subgraph(0, graph.inputs, list(outputs))
        for operator in exposed.subgraphs[0].operators:
            remove_unpooling_padding(operator)
        exposed.reload_subgraphs()
        content = exposed.to_bytes()
    content, state_tensors = variables.add_state_access(content)
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    may_crash = any(tensor.quantization and not tensor.is_constant for tensor in tensors)
    return TfliteInterpreter(content, graph.outputs, zeroed, uses_xnnpack, state_tensors, may_crash)


def _read_model(path: Path) -> TfliteModel:
    model = TfliteModel(path.read_bytes())
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    if external := [tensor.name for tensor in tensors if tensor.raw.externalBuffer]:
        raise CnnxError(
            f"{path} was not loaded: its tensor {external[0]!r} is stored in another file. "
            "Convert the model again with embedded weights."
        )
    for tensor in tensors:
        if tensor.is_constant and tensor.raw.sparsity is not None:
            _ = tensor.constant  # Decoding validates the indices, which LiteRT trusts.
        # An all-zero channel of a kernel may have a scale of zero.
        scale = np.ones(1) if tensor.quantization is None else tensor.quantization.scale
        if not (np.isfinite(scale) & (scale >= 0 if tensor.is_constant else scale > 0)).all():
            raise make_corruption_error(path, _FORMAT, f"tensor {tensor.name!r} has no valid scale")
    return model


def _make_spec(tensor: TfliteTensor, name: str, shapes: Mapping[str, Any]) -> tf.TensorSpec:
    shape = to_tensor_shape(shapes[name]) if name in shapes else tensor.shape
    return tf.TensorSpec(shape, tensor.dtype, name)


def _format_notes(graph: TfliteSubgraph, signature: TfliteSignature) -> list[str]:
    notes = [
        f"{name!r} is {graph.tensors[i].dtype}, as in the source: a quantized value q represents "
        f"{params.scale:.6g} * (q - {params.zero_point}).".replace("- -", "+ ")
        for name, i in (*signature.inputs.items(), *signature.outputs.items())
        if (params := graph.tensors[i].quantization) is not None and not params.scale.ndim
    ]
    if any(operator.op_type in dynamic_range.RECURRENT_OPERATORS for operator in graph.operators):
        notes.append("Each sequence starts from a zero state, as in LiteRT after a reset.")
    return notes
