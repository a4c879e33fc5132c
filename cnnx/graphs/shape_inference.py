"""Infer dtypes and shapes per node, so that every value has them when it is created."""

import itertools
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from cnnx.graphs import OPSET
from cnnx.graphs.symbolic_shapes import infer_output_shape
from cnnx.graphs.values import get_constant, get_dims, get_input, get_optional_input, get_subgraphs

_ANONYMOUS_PREFIX = "?"
_symbols = itertools.count()
type _Dims = tuple[int | str | None, ...] | None
type _Operand = tuple[int, _Dims, tuple[int | float, ...] | None]  # The dtype, shape and data.
type _Result = tuple[int, _Dims] | None


def is_anonymous_dim(dim: int | str) -> bool:
    """Return whether `dim` is unknown, as opposed to a static size or a named input axis."""
    return isinstance(dim, str) and (not dim or dim.startswith(_ANONYMOUS_PREFIX))


def refine_shape(value: ir.Value, known: _Dims) -> None:
    """Merge `known` into the shape of `value`, with a unique symbol for each unknown size."""
    if known is None:
        return
    current = get_dims(value)
    if current is None or len(current) != len(known):
        current = ("",) * len(known)
    pairs = zip(current, known, strict=True)
    merged = [old if new is None else max(new, old, key=_rank_specificity) for old, new in pairs]
    if value.shape is None or tuple(merged) != current or "" in merged:
        dims = [f"{_ANONYMOUS_PREFIX}{next(_symbols)}" if dim == "" else dim for dim in merged]
        value.shape = ir.Shape(dims)


def _rank_specificity(dim: int | str) -> tuple[bool, bool, bool]:
    return isinstance(dim, int), not is_anonymous_dim(dim), dim != ""


def infer_outputs(node: ir.Node) -> None:
    """Set the dtypes and shapes of the outputs. Raise onnx's error if `node` is invalid."""
    has_only_tensors = all(isinstance(v.type, ir.TensorType) for v in node.inputs if v)
    if node.domain or get_subgraphs(node) or not has_only_tensors:
        return
    attributes = tuple((attr.name, _to_hashable(attr)) for attr in node.attributes.values())
    operands = tuple(None if value is None else _describe_operand(value) for value in node.inputs)
    results = _infer_types(node.op_type, attributes, operands, len(node.outputs))
    for value, result in zip(node.outputs, results, strict=True):
        if result is not None:
            value.type = ir.TensorType(ir.DataType(result[0]))
            refine_shape(value, result[1])
    if node.op_type in ("Reshape", "Expand", "ConstantOfShape"):
        refine_shape(node.outputs[0], infer_output_shape(node))
    elif node.op_type == "Tile":
        _keep_unscaled_axes(node, get_constant(node.inputs[1]))
    elif node.op_type == "Resize" and "axes" not in node.attributes:
        _keep_unscaled_axes(node, get_constant(get_optional_input(node, 2)))


def _keep_unscaled_axes(node: ir.Node, factors: np.ndarray | None) -> None:
    """Restore the symbols that ONNX's inference drops, which onnxruntime's NCHWc layout needs."""
    shape = get_dims(get_input(node, 0))
    if shape is not None and factors is not None and len(shape) == factors.size:
        pairs = zip(shape, factors, strict=True)
        refine_shape(node.outputs[0], tuple(dim if factor == 1 else None for dim, factor in pairs))


def infer_from_arrays(
    node: ir.Node, arrays: list[Any], is_placeholder: list[bool], opset: int
) -> list[tuple[ir.DataType | None, tuple[int, ...] | None]]:
    """Return each output's dtype and static shape. A placeholder has only a dtype and a shape."""
    attributes = tuple((attr.name, _to_hashable(attr)) for attr in node.attributes.values())
    operands = tuple(
        None
        if x is None
        else (ir.DataType.from_numpy(x.dtype).value, x.shape, _get_elements(None if skip else x))
        for x, skip in zip(arrays, is_placeholder, strict=True)
    )
    results: list[Any] = []
    for result in _infer_types(node.op_type, attributes, operands, len(node.outputs), opset):
        dtype, shape = result or (0, None)
        is_static = shape is not None and all(isinstance(dim, int) for dim in shape)
        results.append((ir.DataType(dtype), shape if is_static else None))
    return results


def get_schema(op_type: str, *attributes: str) -> onnx.defs.OpSchema:
    """Return the schema at `OPSET`, or the latest if the op or one of `attributes` is newer."""
    if onnx.defs.has(op_type, OPSET):
        schema = onnx.defs.get_schema(op_type, OPSET)
        if schema.attributes.keys() >= set(attributes):
            return schema
    return onnx.defs.get_schema(op_type)


def _to_hashable(attr: ir.Attr) -> Any:
    if attr.type == ir.AttributeType.TENSOR:
        return None, ir.serde.serialize_attribute(attr).SerializeToString()
    return attr.type, tuple(attr.value) if isinstance(attr.value, list) else attr.value


def _describe_operand(value: ir.Value) -> _Operand:
    assert value.dtype is not None
    return value.dtype.value, get_dims(value), _get_elements(get_constant(value))


def _get_elements(array: np.ndarray | None) -> tuple[int | float, ...] | None:
    """Return the elements of a short vector. Only those (axes, pads, scales) determine shapes."""
    if array is None or array.ndim > 1 or array.size > (8 if array.dtype.kind == "f" else 64):
        return None
    return tuple(array.ravel().tolist())


@lru_cache(maxsize=8192)  # Networks contain many identical nodes.
def _infer_types(
    op_type: str,
    attributes: tuple[Any, ...],
    operands: tuple[_Operand | None, ...],
    count: int,
    opset: int | None = None,
) -> list[_Result]:
    """Infer `count` outputs. `attributes` has pairs of a name and a result of `_to_hashable`."""
    names = [f"x{index}" if operand else "" for index, operand in enumerate(operands)]
    proto = onnx.helper.make_node(op_type, names, [f"y{index}" for index in range(count)])
    for name, (kind, value) in attributes:
        if kind is None:
            proto.attribute.add().ParseFromString(value)
        else:
            proto.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind.value))
    types, data = {}, {}
    for name, operand in zip(names, operands, strict=True):
        if operand is None:
            continue
        dtype, shape, elements = operand
        sizes = None if shape is None else [None if dim == "" else dim for dim in shape]
        types[name] = onnx.helper.make_tensor_type_proto(dtype, sizes)
        if elements is not None:
            array = np.array(elements, ir.DataType(dtype).numpy())
            data[name] = onnx.numpy_helper.from_array(array if shape else array.reshape(()))
    names = [name for name, _ in attributes]
    schema = onnx.defs.get_schema(op_type, opset) if opset else get_schema(op_type, *names)
    inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    return [_parse_type(inferred[y].tensor_type) if y in inferred else None for y in proto.output]


def _parse_type(tensor: onnx.TypeProto.Tensor) -> _Result:
    if not tensor.elem_type:
        return None
    dims = tensor.shape.dim
    shape = tuple(d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in dims)
    return tensor.elem_type, shape if tensor.HasField("shape") else None
