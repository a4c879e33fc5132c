"""Load an ONNX model as an `ir.Model`, and read its tensors as arrays."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from cnnx.errors import CnnxError
from cnnx.strings import to_string_array

type ModelLike = str | os.PathLike[str] | onnx.ModelProto | ir.Model


def load_model(model: ModelLike) -> ir.Model:
    if isinstance(model, ir.Model):
        return model
    if isinstance(model, onnx.ModelProto):
        return _deserialize(model, model_path=None)
    path = Path(model)
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise CnnxError(f"Cannot read {path}: {error.strerror}.") from error
    except DecodeError as error:
        raise CnnxError(f"{path} is not an ONNX model.") from error
    if not proto.HasField("graph"):
        raise CnnxError(f"{path} is not an ONNX model: it has no graph.")
    return _deserialize(proto, path.absolute())


def to_array(tensor: ir.TensorProtocol) -> np.ndarray:
    """Return the data of `tensor` as a read-only array, without a copy if possible."""
    try:
        if isinstance(tensor, ir.ExternalTensor) and not isinstance(tensor, _ResolvedTensor):
            tensor = _resolve_tensor(tensor, Path(tensor.base_dir))
        array = tensor.numpy()
        return to_read_only(to_string_array(array) if tensor.dtype.is_string() else array)
    except (OSError, ValueError) as error:
        raise CnnxError(f"Cannot read the tensor {tensor.name!r}: {error}") from error


def to_read_only(array: np.ndarray) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _deserialize(proto: onnx.ModelProto, model_path: Path | None) -> ir.Model:
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise CnnxError(f"The model is not valid ONNX: {cause}") from error

    def resolve_location(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        if model_path is None:
            raise CnnxError(f"{_format_location(tensor)}. Pass the model's path to locate it.")
        return _resolve_tensor(tensor, model_path.parent, model_path.resolve().parent)

    for graph in _list_graphs(model):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = resolve_location(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, resolve_location(attribute.value))
    return model


def _list_graphs(model: ir.Model) -> list[ir.Graph]:
    roots = model.graph, *(function.graph for function in model.functions.values())
    return [graph for root in roots for graph in (root, *root.subgraphs())]


def list_external_files(model: ir.Model) -> set[Path]:
    tensors: list[object] = []
    for graph in _list_graphs(model):
        tensors += [value.const_value for value in graph.initializers.values()]
        tensors += [attribute.value for node in graph for attribute in node.attributes.values()]
    return {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


class _ResolvedTensor(ir.ExternalTensor):
    """A tensor with a validated absolute `location`. onnx-ir's validation rejects all links."""


def _resolve_tensor(tensor: ir.ExternalTensor, *directories: Path) -> _ResolvedTensor:
    """Resolve `location` as onnxruntime does: from `directories[0]`, to a path in any of them."""
    # In a Hugging Face cache, a model and its data are both symlinks into a directory of blobs.
    path = (directories[0] / tensor.location).resolve()
    if not any(path.is_relative_to(directory.resolve()) for directory in directories):
        raise CnnxError(f"{_format_location(tensor)}, which is outside the model's directory.")
    return _ResolvedTensor(
        path, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=str(tensor.name)
    )


def _format_location(tensor: ir.ExternalTensor) -> str:
    return f"The tensor {tensor.name!r} is stored in {os.fspath(tensor.location)!r}"
