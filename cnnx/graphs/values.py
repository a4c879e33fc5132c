"""Query the properties of a value or node."""

from typing import Any

import numpy as np
import onnx_ir as ir

type Dims = tuple[int | str, ...]


def get_constant(value: ir.Value | None) -> np.ndarray | None:
    """Return the data of `value` if it is a numeric or boolean constant."""
    if value is None or value.is_graph_input() or value.dtype == ir.DataType.STRING:
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def get_integers(value: ir.Value | None) -> list[int] | None:
    array = get_constant(value)
    return None if array is None else array.ravel().tolist()


def get_scalar(value: ir.Value | None) -> float | None:
    array = get_constant(value)
    return array.item() if array is not None and array.size == 1 else None


def is_close(value: ir.Value | None, number: float) -> bool:
    """Return whether `value` is a scalar constant within float32 rounding error of `number`."""
    scalar = get_scalar(value)
    return scalar is not None and abs(scalar - number) <= abs(number) * 2**-23


def get_dims(value: ir.Value) -> Dims | None:
    """Return the sizes and symbols ("" if unnamed), or None if the rank is unknown."""
    if value.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else dim.value or "" for dim in value.shape.dims)


def get_declared_dims(value: ir.Value) -> Dims | None:
    """Return `get_dims(value)`, with "" for the placeholders of unnamed dynamic axes."""
    shape = get_dims(value)
    return shape and tuple("" if dim in ("?", "None", "-1", -1) else dim for dim in shape)


def get_rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def is_float32(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT


def get_input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def get_optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    attribute = node.attributes.get(name)
    return default if attribute is None else attribute.value


def get_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def get_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the producer of `value` if it is one of `op_types` in the default domain."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and not node.domain else None


def sole_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return `get_producer`'s result if `value` has one consumer, in the same graph."""
    node = get_producer(value, *op_types)
    if node is None or value is None or value.is_graph_output() or len(value.uses()) != 1:
        return None
    return node if next(iter(value.uses())).node.graph is node.graph else None


def get_nonconstant_inputs(node: ir.Node) -> list[ir.Value]:
    return [x for x in node.inputs if x is not None and get_constant(x) is None]


def get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
