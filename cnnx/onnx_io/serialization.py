"""Serialize a model with one copy of its large weights, where protobuf would make four."""

import numpy as np
import onnx
import onnx_ir as ir

_LARGE_BYTES = 1 << 16
type _Chunks = list[bytes | memoryview]


def serialize_model(model: ir.Model) -> bytes:
    weights = model.graph.initializers
    all_weights = dict(weights)
    large = {name: weights.pop(name) for name, value in all_weights.items() if _is_large(value)}
    try:
        proto = ir.to_proto(model)
    finally:
        weights.clear()
        for value in all_weights.values():
            weights.add(value)
    _drop_annotations(proto.graph)
    graph: _Chunks = [proto.graph.SerializeToString(deterministic=True)]
    for name, value in large.items():
        assert value.const_value is not None
        array = np.ascontiguousarray(value.const_value.numpy(), "<f4")
        header = onnx.TensorProto(name=name, dims=array.shape, data_type=onnx.TensorProto.FLOAT)
        data = _encode_field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [array.data.cast("B")])
        tensor: _Chunks = [header.SerializeToString(), *data]
        graph += _encode_field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, tensor)
    proto.ClearField("graph")
    model_fields = proto.SerializeToString(deterministic=True)
    return b"".join([model_fields, *_encode_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)])


def _is_large(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or isinstance(tensor, ir.ExternalTensor):
        return False
    return tensor.dtype == ir.DataType.FLOAT and tensor.nbytes >= _LARGE_BYTES


def _encode_field(number: int, content: _Chunks) -> _Chunks:
    """Encode a length-delimited protobuf field: the tag, the varint length and `content`."""
    size, header = sum(map(len, content)), bytearray([number << 3 | 2])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*header, size]), *content]


def _drop_annotations(graph: onnx.GraphProto) -> None:
    """Remove node metadata, which IR version 8 lacks, and the redundant shapes of weights."""
    weights = {tensor.name for tensor in graph.initializer}
    value_infos = [info for info in graph.value_info if info.name not in weights]
    del graph.value_info[:]
    graph.value_info.extend(value_infos)
    for node in graph.node:
        del node.metadata_props[:]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _drop_annotations(attribute.g)
