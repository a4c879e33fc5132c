"""Convert a TensorFlow.js graph model to a GraphDef with its signature and lookup tables."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from google.protobuf import json_format
from tensorflow.python.framework import op_def_registry

from cnnx.sources.graphdef.graph import PLACEHOLDER_OPS, Graph, GraphNode, TensorRef
from cnnx.sources.graphdef.io_resolution import GraphSignature
from cnnx.sources.graphdef.tracing import SavedGraph, trace_graph
from cnnx.sources.load_options import LoadOptions
from cnnx.sources.tfjs.fused_ops import decompose_fused_ops
from cnnx.sources.tfjs.manifest import Weight
from cnnx.sources.traced_source import TracedSource

_INITIALIZER_SCOPE = "model_initializer/"
_TABLE_OPS = ("HashTableV2", "MutableHashTableV2")
_NON_OUTPUT_OPS = ("Const", "Switch", "Exit", *PLACEHOLDER_OPS, *_TABLE_OPS)


def load_graph_model(
    document: dict[str, Any], weights: Mapping[str, Weight], options: LoadOptions
) -> TracedSource:
    graph_def = _parse_graph(document["modelTopology"], weights)
    metadata = document.get("userDefinedMetadata") or {}
    signature = metadata.get("signature") or document.get("signature") or {}
    inputs = {key: x for key, x in signature.get("inputs", {}).items() if "resourceId" not in x}
    outputs = _parse_tensors(signature.get("outputs", {})) or _find_outputs(graph_def)
    if initializer := document.get("modelInitializer"):
        initializer_def = _parse_graph(initializer, weights)
        results = document.get("initializerSignature", {}).get("outputs", {})
        _merge_initializer(graph_def, signature.get("inputs", {}), initializer_def, results)
    is_tf1 = str(document.get("generatedBy", "1.")).startswith("1.")
    declared = GraphSignature(_parse_tensors(inputs), outputs)
    saved = SavedGraph(graph_def, "TensorFlow.js graph model", declared, is_tf1=is_tf1)
    return trace_graph(saved, options)


def _parse_graph(topology: dict[str, Any], weights: Mapping[str, Weight]) -> Any:
    graph_def = tf.compat.v1.GraphDef()
    json_format.ParseDict(_encode_bytes(topology), graph_def, ignore_unknown_fields=True)
    _restore_constants(graph_def.node, weights)
    decompose_fused_ops(graph_def.node)
    for function in graph_def.library.function:
        _restore_constants(function.node_def, weights)
        _repair_references(function, decompose_fused_ops(function.node_def))
    return graph_def


def _encode_bytes(item: Any, is_bytes: bool = False, parent: str = "") -> Any:
    """Use base64 for the bytes fields, which files upgraded from version 0.x hold as integers."""
    if isinstance(item, dict):
        return {
            key: [_encode_bytes(x, True) for x in value]
            if isinstance(value, list) and (key == "stringVal" or (key, parent) == ("s", "list"))
            else _encode_bytes(value, key in ("s", "tensorContent"), key)
            for key, value in item.items()
        }
    if isinstance(item, list):
        return (
            base64.b64encode(bytes(item)).decode() if is_bytes else list(map(_encode_bytes, item))
        )
    return item


def _restore_constants(nodes: Any, weights: Mapping[str, Weight]) -> None:
    for node in (node for node in nodes if node.op == "Const"):
        tensor = node.attr["value"].tensor
        if node.name in weights:
            # The converter stores int64 as int32, and float16 and float64 as float32.
            value = weights[node.name].dequantize()
            dtype = tf.as_dtype(node.attr["dtype"].type or value.dtype)
            tensor.CopyFrom(tf.make_tensor_proto(value.astype(dtype.as_numpy_dtype), dtype))
            node.attr["dtype"].type = tensor.dtype
        elif not _has_value(tensor):
            raise ValueError(f"its weights manifest has no value for the constant {node.name!r}")


def _has_value(tensor: Any) -> bool:
    """Return whether the converter left the value in the graph, as it does in unused functions."""
    fields = {field.name for field, _ in tensor.ListFields()} - {"dtype", "tensor_shape"}
    return bool(fields) or any(dim.size == 0 for dim in tensor.tensor_shape.dim)


def _repair_references(function: Any, decomposed_names: set[str]) -> None:
    """Refer to the nodes `decomposed_names` by the output names of their new ops.

    Also remove the prefix that the converter adds to constants, but not to all of their uses.
    """
    prefix = f"{function.signature.name}/"
    references = {
        node.name: f"{node.name}:{op_def_registry.get(node.op).output_arg[0].name}:0"
        for node in function.node_def
        if node.name in decomposed_names
    }

    def repair_reference(reference: str) -> str:
        reference = re.sub(rf"^(\^?){re.escape(prefix)}", r"\1", reference)
        return references.get(reference.partition(":")[0], reference)

    for node in function.node_def:
        node.name = node.name.removeprefix(prefix)
        node.input[:] = map(repair_reference, list(node.input))
    for key, reference in list(function.ret.items()):
        function.ret[key] = repair_reference(reference)


def _parse_tensors(tensors: dict[str, Any]) -> dict[str, TensorRef]:
    """Keep the order of `tensors`, which is that of TensorFlow.js's arguments and results."""
    return {
        key.removesuffix(":0").replace(":", "_"): TensorRef.parse(tensor.get("name", key))
        for key, tensor in tensors.items()
    }


def _find_outputs(graph_def: Any) -> dict[str, TensorRef]:
    """Return the nodes without consumers, which TensorFlow.js returns if there is no signature."""
    graph = Graph.from_proto(graph_def)
    predecessors = {name for node in graph for name in node.predecessors}
    return {
        node.name: TensorRef(node.name)
        for node in graph
        if node.name not in predecessors
        and node.op not in _NON_OUTPUT_OPS
        and getattr(op_def_registry.get(node.op), "output_arg", True)
    }


def _merge_initializer(
    graph_def: Any, inputs: dict[str, Any], initializer_def: Any, results: dict[str, Any]
) -> None:
    """Add `initializer_def` to `graph_def`, and make each table an alias of its initialized one.

    The graphs share a table by its node name (TensorFlow 1), or by the `resourceId` of one of
    `inputs` and one of `results`.
    """
    initializer = Graph.from_proto(initializer_def).inline_calls()
    tables = {node.name: node.name for node in initializer if node.op in _TABLE_OPS}
    result_tensors = _index_resources(results)
    for resource_id, tensor in _index_resources(inputs).items():
        # Skip the result's control dependencies, which would run the initializer at inference.
        tables[tensor.node] = initializer.find_origin(result_tensors[resource_id]).node
    for node in graph_def.node:
        if node.name in tables and node.op in (*_TABLE_OPS, *PLACEHOLDER_OPS):
            table = _INITIALIZER_SCOPE + tables[node.name]
            attributes = {"T": tf.compat.v1.AttrValue(type=tf.resource.as_datatype_enum)}
            node.CopyFrom(type(node)(name=node.name, op="Identity", input=[table], attr=attributes))
    for node in map(GraphNode.to_proto, initializer):
        node.name = _INITIALIZER_SCOPE + node.name
        node.input[:] = [re.sub(r"^\^?", rf"\g<0>{_INITIALIZER_SCOPE}", x) for x in node.input]
        graph_def.node.append(node)
    names = {function.signature.name for function in graph_def.library.function}
    functions = initializer_def.library.function
    graph_def.library.function.extend(f for f in functions if f.signature.name not in names)


def _index_resources(tensors: dict[str, Any]) -> dict[int, TensorRef]:
    resources = (tensor for tensor in tensors.values() if "resourceId" in tensor)
    return {tensor["resourceId"]: TensorRef.parse(tensor["name"]) for tensor in resources}
