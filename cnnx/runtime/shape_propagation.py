"""Propagate concrete input shapes through a graph, to find a node whose input is too small.

onnxruntime crashes with SIGFPE or SIGABRT, without an exception, if a pooling node has an empty
output or if an Einsum, LSTM or GRU node has an empty input.
"""

import math
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

type _Types = ChainMap[str, onnx.TypeProto]
type _Constants = ChainMap[str, onnx.TensorProto]

_WINDOW_OPS = ("Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool")
SIZE_SENSITIVE_OPS = frozenset({*_WINDOW_OPS, "GRU", "LSTM", "Einsum"})
_WEIGHT_INDEX = {"QLinearConv": 3}
_MAX_EVALUATED_ELEMENTS = 64  # Shapes, pads and scales are smaller.
# In shape arithmetic, these ops can map a larger input to a smaller tensor.
_NON_MONOTONIC_OPS = {"Div", "Mod", "Sub", "Neg", "Reciprocal", "Where"}


class ShapePropagator:
    def __init__(self, model: onnx.ModelProto):
        """Take ownership of `model` and discard its weights."""
        for tensor in model.graph.initializer:
            if not _is_small(tensor):
                tensor.ClearField("raw_data")
                tensor.ClearField("float_data")
        # Only a new message releases the memory of the cleared fields.
        self._model = onnx.load_model_from_string(model.SerializeToString())
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self.is_monotonic = True  # Whether every input larger than a valid input is valid.

    def find_violation(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """Describe the first node that cannot run on inputs of `shapes`, if there is one."""
        types: _Types = ChainMap()
        for value in self._model.graph.input:
            if (shape := shapes.get(value.name)) is not None:
                dtype = value.type.tensor_type.elem_type
                types[value.name] = helper.make_tensor_type_proto(dtype, shape)
        return self._check_graph(self._model.graph, types, ChainMap())

    def _check_graph(self, graph: onnx.GraphProto, types: _Types, values: _Constants) -> str | None:
        for tensor in graph.initializer:
            types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            if _is_small(tensor):
                values[tensor.name] = tensor
        for node in graph.node:
            if node.op_type in ("If", "Loop"):
                violation = self._check_body(node, types, values)
            else:
                violation = find_size_violation(
                    node, [_get_shape(types.get(name)) for name in node.input]
                )
                # onnxruntime has accepted the model, so a failure here only leaves shapes unknown.
                with suppress(Exception):
                    self._infer_outputs(node, types, values)
            if violation:
                return violation
        return None

    def _check_body(self, node: onnx.NodeProto, types: _Types, values: _Constants) -> str | None:
        """Check the first iteration of a Loop, or the branch that an If is known to take."""
        graphs = {attribute.name: attribute.g for attribute in node.attribute}
        if node.op_type == "Loop":
            pairs = zip(graphs["body"].input[2:], node.input[2:], strict=True)
            carried = {inner.name: types[outer] for inner, outer in pairs if outer in types}
            return self._check_graph(graphs["body"], types.new_child(carried), values.new_child())
        self.is_monotonic = False
        if node.input[0] not in values:
            return None
        is_true = numpy_helper.to_array(values[node.input[0]]).all()
        branch, inner_types = graphs["then_branch" if is_true else "else_branch"], types.new_child()
        violation = self._check_graph(branch, inner_types, values.new_child())
        for name, result in zip(node.output, branch.output, strict=True):
            types[name] = inner_types.get(result.name, result.type)
        return violation

    def _infer_outputs(self, node: onnx.NodeProto, types: _Types, values: _Constants) -> None:
        names = [name for name in node.input if name]
        data = {name: values[name] for name in names if name in values}
        schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
        input_types = {name: types[name] for name in names}
        types.update(onnx.shape_inference.infer_node_outputs(schema, node, input_types, data))
        output_shapes = [_get_shape(types.get(name)) for name in node.output]
        if any(shape and math.prod(shape) > _MAX_EVALUATED_ELEMENTS for shape in output_shapes):
            return
        feeds = {name: numpy_helper.to_array(tensor) for name, tensor in data.items()}
        if node.op_type in ("Shape", "Size") and (dims := _get_shape(types[names[0]])) is not None:
            feeds[names[0]] = np.broadcast_to(0, dims)
        if feeds.keys() == set(names):
            from onnx.reference import ReferenceEvaluator  # Only shape arithmetic needs it.

            self.is_monotonic &= node.op_type not in _NON_MONOTONIC_OPS
            results = ReferenceEvaluator(node, opsets=self._opsets).run(None, feeds)
            for name, result in zip(node.output, results, strict=True):
                values[name] = numpy_helper.from_array(np.asarray(result))


def find_size_violation(node: onnx.NodeProto, input_shapes: list[list[int] | None]) -> str | None:
    if node.domain or not input_shapes or (shape := input_shapes[0]) is None:
        return None
    description = f"{node.op_type} node {node.name or node.output[0]!r}"
    if (node.op_type == "GRU" and 0 in shape) or (node.op_type == "LSTM" and shape[1] == 0):
        return f"the {description} would receive an empty batch or sequence"
    if node.op_type == "Einsum" and any(0 in (shape or ()) for shape in input_shapes):
        return f"the {description} would receive an empty tensor"
    if node.op_type not in _WINDOW_OPS:
        return None
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    sizes = np.array(shape[2:])
    kernel = attributes.get("kernel_shape")
    if kernel is None and (weight_shape := input_shapes[_WEIGHT_INDEX.get(node.op_type, 1)]):
        kernel = weight_shape[2:]
    if kernel is None or attributes.get("auto_pad", b"").startswith(b"SAME"):
        return None
    min_sizes = np.subtract(kernel, 1) * attributes.get("dilations", 1) + 1
    min_sizes -= np.reshape(attributes.get("pads", [0, 0]), (2, -1)).sum(0)
    if attributes.get("ceil_mode"):
        min_sizes -= np.subtract(attributes.get("strides", 1), 1)
    if (sizes >= min_sizes).all():
        return None
    actual, minimum = ("x".join(map(str, s)) for s in (sizes, np.maximum(min_sizes, 1)))
    return f"the {description} would receive a size of {actual}, and requires at least {minimum}"


def _is_small(tensor: onnx.TensorProto) -> bool:
    is_inline = tensor.data_location != onnx.TensorProto.EXTERNAL
    return is_inline and math.prod(tensor.dims) <= _MAX_EVALUATED_ELEMENTS


def _get_shape(value_type: onnx.TypeProto | None) -> list[int] | None:
    """Return the shape if every size is known."""
    if value_type is None or not value_type.tensor_type.HasField("shape"):
        return None
    dimensions = value_type.tensor_type.shape.dim
    is_static = all(dimension.HasField("dim_value") for dimension in dimensions)
    return [dimension.dim_value for dimension in dimensions] if is_static else None


def load_propagator(model: Path | bytes) -> ShapePropagator | None:
    try:
        content = model if isinstance(model, bytes) else model.read_bytes()
        return ShapePropagator(onnx.load_model_from_string(content))
    except OSError, DecodeError:
        return None
