"""Translate a traced source, and reject it if it has unsupported ops."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from cnnx.errors import HandlerError, UnsupportedOpsError, summarize_error
from cnnx.graphs import IR_VERSION, OPSET, SOURCE_DTYPE_KEY
from cnnx.graphs.builder import Builder, generate_name
from cnnx.graphs.editing import remove_dead_code
from cnnx.graphs.lookup_tables import import_table_opset
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.shape_inference import refine_shape
from cnnx.passes.legalize_dtypes import legalize_dtypes
from cnnx.sources.traced_source import TracedSource
from cnnx.state import serialize_state
from cnnx.tensor_spec import TensorSpec
from cnnx.translate.constant_evaluation import VARIABLE_KEY
from cnnx.translate.dtype_mapping import to_onnx_dtype
from cnnx.translate.graph_translator import HANDLER_EXCEPTION, UNTRANSLATED_DOMAIN, GraphTranslator
from cnnx.translate.narrow_weights import restore_narrow_weights
from cnnx.translate.registry import HANDLERS
from cnnx.translate.subgraph_suggestion import list_cuts


@dataclass(frozen=True)
class Translation:
    model: ir.Model
    notes: list[str]


def translate_source(source: TracedSource) -> Translation:
    """Return the unoptimized ONNX model, with the source's layouts and no fused ops."""
    graph_inputs = list(map(_create_input, source.inputs))
    graph = ir.Graph(graph_inputs, [], nodes=[], opset_imports={"": OPSET})
    function = source.function
    inputs = [
        Builder(graph, [spec.name]).cast(value, to_onnx_dtype(tensor.dtype))
        for spec, value, tensor in zip(source.inputs, graph_inputs, function.inputs, strict=False)
    ]
    captures = [_emit_capture(Builder(graph, []), capture) for capture in source.captures]
    results = GraphTranslator(graph, source.layers).translate(function.graph, inputs + captures)
    for spec, value in zip(source.outputs, results, strict=True):
        graph.outputs.append(_emit_output(graph, spec, value))
    model = ir.Model(graph, ir_version=IR_VERSION, metadata_props=serialize_state(source.state))
    remove_dead_code(model)
    _reject_untranslated(model, source)
    import_table_opset(model)
    notes = _describe_precision(model, source, legalize_dtypes(model))
    restore_narrow_weights(model, source.narrow_weights)
    remove_dead_code(model)
    return Translation(model, notes)


def _create_input(spec: TensorSpec) -> ir.Value:
    dtype = ir.DataType.from_numpy(spec.dtype)
    return ir.Value(name=spec.name, type=ir.TensorType(dtype), shape=ir.Shape(spec.shape or ()))


def _emit_output(graph: ir.Graph, spec: TensorSpec, value: ir.Value) -> ir.Value:
    producer = value.producer()
    op = Builder(graph, get_layers(producer) if producer else [spec.name])
    result = op.Identity(op.cast(value, ir.DataType.from_numpy(spec.dtype)))
    result.name = spec.name
    if spec.shape is not None:
        refine_shape(result, tuple(n if isinstance(n, int) else None for n in spec.shape))
    return result


def _emit_capture(op: Builder, capture: tf.Variable | tf.Tensor) -> ir.Value:
    """Return a constant that shares the memory of `capture`, a variable or a captured tensor."""
    is_variable = isinstance(capture, tf.Variable)
    tensor = capture.read_value() if is_variable else capture
    if tensor.dtype in (tf.resource, tf.variant):  # Such a tensor has no constant form.
        return ir.Value(name=generate_name(), type=ir.TensorType(to_onnx_dtype(tensor.dtype)))
    array = np.asarray(tensor, object if tensor.dtype == tf.string else None)
    if tensor.dtype.is_complex:
        array = np.stack([array.real, array.imag], -1)
    value = op.constant(array, to_onnx_dtype(tensor.dtype))
    if is_variable and tensor.dtype.is_floating:
        value.meta[VARIABLE_KEY] = True
    return value


def _reject_untranslated(model: ir.Model, source: TracedSource) -> None:
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    reasons: dict[str, str] = {}
    nodes = [node for node in model.graph.all_nodes() if node.domain == UNTRANSLATED_DOMAIN]
    # A later handler can crash on the placeholder of an earlier op.
    if nodes and (error := nodes[0].meta.get(HANDLER_EXCEPTION)):
        _raise_handler_error(nodes[0], error)
    for node in (node for node in nodes if HANDLER_EXCEPTION not in node.meta):
        layers[node.op_type].update(dict.fromkeys(get_layers(node)))
        reasons.setdefault(node.op_type, node.doc_string or "")
    if layers:
        layers_by_op = {op_type: list(names) for op_type, names in layers.items()}
        raise UnsupportedOpsError(layers_by_op, reasons, candidates=list_cuts(model.graph, source))


def _raise_handler_error(node: ir.Node, error: Exception) -> None:
    if isinstance(error, MemoryError):
        raise error
    is_builtin = str(getattr(HANDLERS[node.op_type], "__module__", "")).startswith("cnnx.")
    advice = "This is a bug in cnnx: please report it." if is_builtin else "Fix your handler."
    raise HandlerError(
        f"The handler for {node.op_type} raised {type(error).__name__} in layer "
        f"{get_layers(node)[0]!r}: {summarize_error(error)}\nNo file was written. {advice}"
    ) from error


def _describe_precision(model: ir.Model, source: TracedSource, narrowed: set[str]) -> list[str]:
    values = [value for node in model.graph.all_nodes() for value in node.outputs]
    dtypes = {v.meta[SOURCE_DTYPE_KEY].name for v in values if SOURCE_DTYPE_KEY in v.meta}
    notes = []
    if half_dtypes := " and ".join(sorted(dtypes)):
        notes.append(f"The source computes in {half_dtypes}; the file computes in float32.")
    if any(t.dtype == tf.bfloat16 for t in (*source.function.inputs, *source.function.outputs)):
        notes.append("bfloat16 inputs and outputs are float32 in the file: NumPy has no bfloat16.")
    if narrowed:
        notes.append(
            f"The file computes in float64, except for {', '.join(sorted(narrowed))} in float32: "
            "onnxruntime has no float64 kernel for these ops."
        )
    elif any(value.dtype == ir.DataType.DOUBLE for value in values):
        notes.append("The file computes in float64 where the source does.")
    return notes
