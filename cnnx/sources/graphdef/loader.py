"""Read frozen graphs, checkpoints and SavedModels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.format_detection import DetectedModel, ModelFormat
from cnnx.sources.graphdef.graph import TensorRef
from cnnx.sources.graphdef.io_resolution import GraphSignature
from cnnx.sources.graphdef.saved_objects import CALL_KEY, SavedFunctions, redirect_restored_copies
from cnnx.sources.graphdef.tracing import CheckpointSpec, SavedGraph, trace_graph
from cnnx.sources.load_options import LoadOptions, select_signature
from cnnx.sources.traced_source import TracedSource


def load_graph_file(model: DetectedModel, options: LoadOptions) -> TracedSource:
    directory = model.path.parent
    if model.format is ModelFormat.FROZEN_GRAPH:
        graph_def = _read_proto(model, tf.compat.v1.GraphDef())
        return trace_graph(SavedGraph(graph_def, "frozen graph", directory=directory), options)
    if model.format is ModelFormat.CHECKPOINT:
        meta = _read_proto(model, meta_graph_pb2.MetaGraphDef())
        checkpoint = _get_checkpoint_spec(meta, model.weights)
        saved = SavedGraph(meta.graph_def, "TensorFlow 1 checkpoint", checkpoint=checkpoint)
        return trace_graph(replace(saved, directory=directory), options)
    metas = _read_proto(model, saved_model_pb2.SavedModel()).meta_graphs
    meta = min(metas, key=lambda m: ("serve" not in (tags := m.meta_info_def.tags), len(tags)))
    is_tf1 = not meta.HasField("object_graph_def")
    public = {key: _format_signature(s) for key, s in meta.signature_def.items() if key[:2] != "__"}
    if not is_tf1:
        redirect_restored_copies(meta)
    if public or is_tf1:
        key, notes = select_signature(public, options)
        signature = GraphSignature() if key is None else _parse_signature(meta.signature_def[key])
    else:
        signature, notes = _select_function(SavedFunctions(meta, model.weights), options)
    description = f"TensorFlow {1 if is_tf1 else 2} SavedModel"
    checkpoint = _get_checkpoint_spec(meta, model.weights)
    assets = {TensorRef.parse(a.tensor_info.name).node: a.filename for a in meta.asset_file_def}
    saved = SavedGraph(
        meta.graph_def, description, signature, checkpoint, is_tf1, directory, assets
    )
    source = trace_graph(saved, options)
    source.notes += notes
    return source


def _select_function(
    functions: SavedFunctions, options: LoadOptions
) -> tuple[GraphSignature, list[str]]:
    labels = functions.format_labels()
    is_default = CALL_KEY in labels and options.overrides.signature is None
    if (key := CALL_KEY if is_default else select_signature(labels, options)[0]) is None:
        raise CnnxError(
            "The SavedModel has neither a signature nor a traced tf.function. "
            "Save it with signatures=..."
        )
    note = f"The SavedModel has no signature. Exported its function {key}."
    if others := ", ".join(other for other in labels if other != key):
        note += f" Select another ({others}) with {format_option('signature')}."
    return functions.add_call(key), [note]


def _read_proto(model: DetectedModel, message: Any) -> Any:
    if model.is_text:
        text = model.path.read_text("utf-8-sig")
        return text_format.Parse(text, message, allow_unknown_field=True)
    message.ParseFromString(model.path.read_bytes())
    return message


def _get_checkpoint_spec(meta: Any, prefix: Path | None) -> CheckpointSpec | None:
    saver = meta.saver_def
    if prefix is None or not saver.restore_op_name:
        return None
    restore = TensorRef.parse(saver.restore_op_name).node
    return CheckpointSpec(prefix, TensorRef.parse(saver.filename_tensor_name), restore)


def _format_signature(signature: Any) -> str:
    def format_tensors(tensors: Any) -> str:
        shapes = {key: tf.TensorShape(tensors[key].tensor_shape) for key in sorted(tensors)}
        return ", ".join(f"{key} {shape}" for key, shape in shapes.items())

    return f"{format_tensors(signature.inputs)} -> {format_tensors(signature.outputs)}"


def _parse_signature(signature: Any) -> GraphSignature:
    """Sort the keys of `signature`, an unordered map, in the same order as TensorFlow."""

    def parse_tensors(tensors: Any) -> dict[str, TensorRef]:
        if composite := [key for key in sorted(tensors) if not tensors[key].name]:
            raise CnnxError(f"{composite[0]!r} is sparse or ragged. Use a dense tensor.")
        return {key: TensorRef.parse(tensors[key].name) for key in sorted(tensors)}

    return GraphSignature(parse_tensors(signature.inputs), parse_tensors(signature.outputs))
