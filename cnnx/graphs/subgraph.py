"""Represent a subgraph, and serialize it as a standalone model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from cnnx.tensor_spec import Arrays


@dataclass(frozen=True)
class Subgraph:
    """The `nodes`, in topological order, that compute `outputs` from `inputs`."""

    inputs: list[ir.Value]
    nodes: list[ir.Node]
    outputs: list[ir.Value]
    weights: Sequence[ir.Value] = ()


def serialize_subgraph(
    model: ir.Model, subgraph: Subgraph, inputs: Arrays, outputs: Arrays
) -> bytes:
    """Declare the types of the graph's inputs and outputs from the arrays of the same names."""
    graph = helper.make_graph(
        [ir.to_proto(node) for node in subgraph.nodes],
        "subgraph",
        [_make_value_info(name, array) for name, array in inputs.items()],
        [_make_value_info(str(y.name), outputs.get(str(y.name))) for y in subgraph.outputs],
    )
    for weight in subgraph.weights:
        if (tensor := weight.const_value) is not None:
            graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), weight.name))
    for node in graph.node:
        del node.metadata_props[:]
    proto = onnx.ModelProto(graph=graph, functions=map(ir.to_proto, model.functions.values()))
    proto.opset_import.extend(helper.make_opsetid(*opset) for opset in model.opset_imports.items())
    proto.ir_version = max(model.ir_version, 4)  # Earlier versions require weights to be inputs.
    return proto.SerializeToString()


def _make_value_info(name: str, array: np.ndarray | None) -> onnx.ValueInfoProto:
    if array is None:
        return onnx.ValueInfoProto(name=name)
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, dtype, array.shape)


def to_declared_dtype(value: ir.Value, array: np.ndarray) -> np.ndarray:
    """Cast a float `array` from the reference executor's dtype to the dtype of `value`."""
    if array.dtype.kind != "f":
        return array
    return array.astype(value.dtype.numpy() if value.dtype else "float32")
