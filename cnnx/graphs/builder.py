"""Build ONNX nodes with call syntax: `op.Add(op.Relu(x), 1)`."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.provenance import set_layers
from cnnx.graphs.shape_inference import get_schema, infer_outputs
from cnnx.graphs.weight_encoding import (
    Step,
    WeightEncoding,
    get_encoding,
    is_narrow_weight,
    set_encoding,
)
from cnnx.strings import to_string_array

_names = itertools.count()


def generate_name() -> str:
    """Return a name that is unique in this process. `finalize_model` assigns the final names."""
    return f"_{next(_names)}"


class Builder:
    """A builder that appends nodes to `graph`, or inserts them before `before`, and infers shapes.

    An input may be a number, a list or an array. It becomes a constant of the dtype that the op's
    type constraints require, and otherwise int64 or float32.
    """

    def __init__(self, graph: ir.Graph, layers: Sequence[str], before: ir.Node | None = None):
        self.graph, self.layers, self._before = graph, layers, before
        self.nodes: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.call, op_type)

    def call(self, op_type: str, *inputs: Any, outputs: int | None = None, **attrs: Any) -> Any:
        """Add a node and return its output, or a list of outputs if `outputs` is their count."""
        native = {name: _to_python(value) for name, value in attrs.items() if value is not None}
        # Some onnxruntime kernels fail if an omitted trailing input is listed with an empty name.
        while inputs and inputs[-1] is None and len(inputs) > get_schema(op_type).min_input:
            inputs = inputs[:-1]
        operands = self._convert_inputs(op_type, inputs)
        results = [ir.Value(name=generate_name()) for _ in range(outputs or 1)]
        attributes = ir.convenience.convert_attributes(native)
        node = ir.Node("", op_type, operands, attributes, outputs=results)
        self.add_node(node)
        return node.outputs[0] if outputs is None else list(node.outputs)

    def add_node(self, node: ir.Node) -> None:
        node.name = generate_name()
        set_layers(node, self.layers)
        if self._before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._before, node)
        self.nodes.append(node)
        infer_outputs(node)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        array = np.asarray(data, dtype=None if dtype is None else dtype.numpy())
        if dtype is None and not isinstance(data, (np.ndarray, np.generic)) and array.dtype != bool:
            array = array.astype("float32" if array.dtype.kind == "f" and array.size else "int64")
        tensor: ir.TensorProtocol
        if array.dtype.hasobject:
            encoded = [text.encode() for text in to_string_array(array).flat]
            tensor = ir.StringTensor(encoded, shape=ir.Shape(array.shape), name=generate_name())
        else:
            tensor = ir.Tensor(array, name=generate_name())
        value_type, shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
        value = ir.Value(name=tensor.name, type=value_type, shape=shape, const_value=tensor)
        self.graph.register_initializer(value)
        if (
            isinstance(data, np.ndarray)
            and data.itemsize < array.itemsize
            and is_narrow_weight(data)
        ):
            set_encoding(value, WeightEncoding(data, (Step("Cast", array.dtype),)))
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        """Convert `value` to `dtype`. A constant is converted without a Cast node."""
        if value.dtype == dtype:
            return value
        if value.const_value is not None and get_encoding(value) is None:
            return self.constant(value.const_value.numpy(), dtype)
        return self.Cast(value, to=dtype)

    def _convert_inputs(self, op_type: str, inputs: Sequence[Any]) -> list[ir.Value | None]:
        formal = _get_input_types(op_type)
        kinds = [formal[min(index, len(formal) - 1)] for index in range(len(inputs))]
        bound = {k: x.dtype for k, x in zip(kinds, inputs, strict=True) if isinstance(x, ir.Value)}
        return [
            x if x is None or isinstance(x, ir.Value) else self.constant(x, bound.get(kind))
            for kind, x in zip(kinds, inputs, strict=True)
        ]


@cache
def _get_input_types(op_type: str) -> list[str]:
    return [formal.type_str for formal in get_schema(op_type).inputs]


def _to_python(attribute: Any) -> Any:
    """Convert an attribute value to the Python types that onnx-ir accepts."""
    if isinstance(attribute, (np.ndarray, np.generic)):
        return attribute.tolist()
    if isinstance(attribute, (list, tuple)):
        return [_to_python(item) for item in attribute]
    return int(attribute) if isinstance(attribute, int) else attribute
