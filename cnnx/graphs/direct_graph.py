"""Keep, in a file's metadata, its graph from before the rewrites that decompose its layers.

Quantization and other targets need those layers. The stored graph refers to the file's own weights,
and is valid only for the exact graph that it was written with.
"""

import base64
import hashlib
import zlib

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from cnnx.errors import CnnxError
from cnnx.metadata_keys import DIRECT_GRAPH_KEY, REWRITE_NOISE_KEY, REWRITTEN_LAYERS_KEY
from cnnx.onnx_io.loading import load_model

_MAX_BYTES = 1 << 26
_MIN_SHARED_BYTES = 64


def store_direct_graph(model: ir.Model, direct: ir.Model) -> None:
    """Both models must have their final names. Each weight that both have is stored as its hash."""
    digests = _hash_weights(model)
    direct, shared = direct.clone(), set(digests.values())
    for value, digest in _hash_weights(direct).items():
        if digest in shared:
            value.const_value = ir.tensor(np.empty(0), name=value.name, doc_string=digest)
    content = _compute_fingerprint(model, digests) + ir.to_proto(direct.graph).SerializeToString()
    if len(content) <= _MAX_BYTES:
        model.metadata_props[DIRECT_GRAPH_KEY] = base64.b64encode(zlib.compress(content)).decode()


def restore_direct_graph(model: ir.Model) -> ir.Model:
    """Return a model with the stored graph, or `model` if it has no valid one."""
    if (text := model.metadata_props.pop(DIRECT_GRAPH_KEY, None)) is None:
        return model
    digests = _hash_weights(model)
    fingerprint = _compute_fingerprint(model, digests)
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_BYTES)
        if not content.startswith(fingerprint):
            return model
        proto = onnx.ModelProto(graph=onnx.GraphProto.FromString(content[len(fingerprint) :]))
        graph = load_model(proto).graph  # It rejects references to other files.
    except ValueError, zlib.error, DecodeError, CnnxError:
        return model
    tensors = {digest: value.const_value for value, digest in digests.items()}
    for value in graph.initializers.values():
        if value.const_value and (tensor := tensors.get(value.const_value.doc_string or "")):
            value.const_value = ir.Tensor(tensor.numpy(), name=value.name)
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
    for restored, output in zip(graph.outputs, model.graph.outputs, strict=False):
        restored.shape = output.shape
    graph.opset_imports.update(model.opset_imports)
    metadata = dict(model.metadata_props)
    for key in (REWRITE_NOISE_KEY, REWRITTEN_LAYERS_KEY):
        metadata.pop(key, None)
    return ir.Model(graph, ir_version=model.ir_version, metadata_props=metadata)


def _hash_weights(model: ir.Model) -> dict[ir.Value, str]:
    digests = {}
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if tensor and not tensor.dtype.is_string() and tensor.nbytes >= _MIN_SHARED_BYTES:
            digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape.numpy()}".encode())
            digest.update(tensor.tobytes())
            digests[value] = digest.hexdigest()[:32]
    return digests


def _compute_fingerprint(model: ir.Model, digests: dict[ir.Value, str]) -> bytes:
    """Hash the nodes and their constants, so that an edit of the file invalidates the record."""
    fingerprint = hashlib.sha256()
    for node in model.graph.all_nodes():
        names = [value and value.name for value in (*node.inputs, *node.outputs)]
        fingerprint.update(repr((node.op_type, names)).encode())
        for attribute in node.attributes.values():
            if attribute.type != ir.AttributeType.GRAPH:
                fingerprint.update(ir.to_proto(attribute).SerializeToString())
        for x in node.inputs:
            if x in digests:
                fingerprint.update(digests[x].encode())
            elif x is not None and x.const_value and not x.const_value.dtype.is_string():
                fingerprint.update(x.const_value.tobytes())
    fingerprint.update(repr([value.name for value in model.graph.outputs]).encode())
    return fingerprint.digest()
