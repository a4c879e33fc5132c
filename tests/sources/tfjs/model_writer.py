"""Write TensorFlow.js models in the format of its converter."""

import json

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict

SHARD_BYTES = 101  # Weights and their elements span shards.


def encode_weight(name, array, quantization=None):
    """Return the manifest entry of `array`, its bytes, and the value that they represent."""
    array = np.asarray(array)
    entry = {"name": name, "shape": list(array.shape)}
    if array.dtype.kind in "OS":
        data = b"".join(len(text).to_bytes(4, "little") + text for text in array.flat)
        return entry | {"dtype": "string"}, data, array
    stored = array = array.astype({"f": "float32", "i": "int32", "b": "bool"}[array.dtype.kind])
    entry["dtype"] = array.dtype.name
    if quantization == "float16" and array.dtype.kind == "f":
        entry["quantization"] = {"dtype": quantization}
        array = (stored := array.astype(quantization)).astype("float32")
    elif quantization and array.dtype.kind == "f":
        scale = float(np.ptp(array)) / (np.iinfo(quantization).max - 1) or 1.0
        minimum = float(array.min())
        minimum = np.floor(minimum / scale) * scale if minimum < 0 else minimum
        entry["quantization"] = {"dtype": quantization, "scale": scale, "min": minimum}
        stored = np.round((array.astype("float64") - minimum) / scale).astype(quantization)
        array = np.float32(stored * scale + minimum)
    return entry, stored.tobytes(), array


def write_model(directory, topology, weights, quantization=None, **fields):
    entries, chunks, _ = zip(
        *(encode_weight(*x, quantization) for x in weights.items()), strict=True
    )
    data, paths = b"".join(chunks), []
    for offset in range(0, len(data), SHARD_BYTES):
        paths.append(f"group1-shard{len(paths) + 1}.bin")
        (directory / paths[-1]).write_bytes(data[offset : offset + SHARD_BYTES])
    manifest = [{"paths": paths, "weights": entries}]
    document = {"modelTopology": topology, "weightsManifest": manifest, **fields}
    (directory / "model.json").write_text(json.dumps(document))
    return directory / "model.json"


def edit_model(path, edit_document):
    edit_document(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def extract_constants(graph_def, weights):
    """Move the constants of `graph_def` into `weights`, and return the topology."""
    functions = graph_def.library.function
    for function in functions:
        names = {node.name for node in function.node_def if node.op == "Const"}
        prefix = f"{function.signature.name}/"
        for node in function.node_def:
            node.name = prefix * (node.name in names) + node.name
            node.input[:] = [prefix * (x.split(":")[0] in names) + x for x in node.input]
    for node in (*graph_def.node, *(node for f in functions for node in f.node_def)):
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            weights[node.name] = tf.make_ndarray(tensor)
            for field, _ in tensor.ListFields():
                if field.name not in ("dtype", "tensor_shape"):
                    tensor.ClearField(field.name)
    return MessageToDict(graph_def)


def write_graph_model(directory, graph_def, quantization=None, initializer=None, **fields):
    weights = {}
    topology = extract_constants(graph_def, weights)
    if initializer is not None:
        fields["modelInitializer"] = extract_constants(initializer, weights)
    return write_model(directory, topology, weights, quantization, format="graph-model", **fields)


def create_layer(class_name, name, **arguments):
    return {"class_name": class_name, "config": {"name": name, **arguments}}


def write_tfjs_sequential(directory, layers, weights, quantization=None):
    """Write `layers` as TensorFlow.js itself does."""
    topology = create_layer("Sequential", "sequential_1", layers=layers)
    topology |= {"keras_version": "tfjs-layers 4.22.0", "backend": "tensor_flow.js"}
    return write_model(directory, topology, weights, quantization)
