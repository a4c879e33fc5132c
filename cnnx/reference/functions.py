"""Build the function bodies of ops that ONNX defines in terms of other ops."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir


def list_function_ops() -> set[str]:
    """Return the names of the standard ops whose schemas have a function body."""
    schemas: Sequence[Any] = onnx.defs.get_all_schemas()  # The type stubs omit `has_function`.
    return {
        schema.name
        for schema in schemas
        if not schema.domain and (schema.has_function or schema.has_context_dependent_function)
    }


def build_schema_function(
    node: ir.Node, attributes: Mapping[str, ir.Attr], opset: int, inputs: Sequence[Any]
) -> ir.Function:
    """Return the schema's function body for `node`, specialized to `attributes` and `inputs`."""
    try:
        schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    except onnx.defs.SchemaError:
        raise NotImplementedError(f"there is no such standard op at opset {opset}") from None

    defaults = {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    if schema.has_context_dependent_function:
        body = schema.get_context_dependent_function_with_opset_version(
            _select_version(schema.context_dependent_function_opset_versions, opset),
            _build_call_node(node, {**defaults, **attributes}).SerializeToString(),
            [_infer_type(value).SerializeToString() for value in inputs],
        )
    elif schema.has_function:
        version = _select_version(schema.function_opset_versions, opset)
        body = schema.get_function_with_opset_version(version)
    else:
        body = b""
    if not body:
        raise NotImplementedError(f"the op is unsupported at opset {opset}")
    proto = onnx.FunctionProto.FromString(body)
    for inner in proto.node:
        if inner.op_type.startswith("Random"):  # Verification fixes only the draws of graph nodes.
            raise NotImplementedError(f"its function body needs {inner.op_type}")
    # A body declares the optional outputs that the node omits, but may not compute those outputs.
    used_indices = {index for index, value in enumerate(node.outputs) if value.name}
    for index in set(range(len(proto.output))) - used_indices:
        proto.output[index] = proto.output[0]
    function = ir.serde.deserialize_function(proto)
    function.attributes.update(defaults)
    return function


def _select_version(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _build_call_node(node: ir.Node, attributes: Mapping[str, ir.Attr]) -> onnx.NodeProto:
    inputs = ["" if value is None else f"input_{index}" for index, value in enumerate(node.inputs)]
    call = onnx.helper.make_node(node.op_type, inputs, [value.name or "" for value in node.outputs])
    call.attribute.extend(map(ir.serde.serialize_attribute, attributes.values()))
    return call


def _infer_type(value: Any) -> onnx.TypeProto:
    if isinstance(value, np.ndarray):
        return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(value.dtype), value.shape)
    if value is None:
        return onnx.TypeProto()
    return onnx.helper.make_sequence_type_proto(_infer_type(value[0] if value else None))
