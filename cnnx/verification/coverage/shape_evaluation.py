"""Evaluate a graph's shapes for given input sizes, without computing any activation."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.graphs.data_flow import find_dependent_values
from cnnx.graphs.io_specs import get_feed_inputs
from cnnx.graphs.shape_inference import infer_from_arrays
from cnnx.graphs.values import get_constant, get_dims, get_input
from cnnx.runtime.shape_propagation import SIZE_SENSITIVE_OPS, find_size_violation
from cnnx.tensor_spec import Arrays
from cnnx.verification.reference_graph import GraphUnderTest

_SIZE_COMPARISON_OPS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max"}
_MAX_ELEMENT_COUNT = 1 << 31


class Validity(Enum):
    VALID = auto()  # As far as the shapes are independent of the elements.
    TOO_SMALL = auto()
    INCONSISTENT = auto()


@dataclass
class ShapeEvaluation:
    validity: Validity | None = None  # None until the evaluation ends.
    node_count: int = 0
    element_count: int = 0
    # Each size that a Slice or a comparison relates to another number, and that number.
    comparisons: dict[tuple[ir.Node, Hashable], tuple[int, int]] = field(default_factory=dict)


class ShapeEvaluator:
    """Runs the shape arithmetic, and replaces each activation with an array that has no memory."""

    def __init__(self, graph: GraphUnderTest, state_feeds: Arrays):
        self._state_feeds = state_feeds
        self._graph, self._model = graph, graph.graph.model
        nodes, inputs = graph.graph.schedule.node_indices, get_feed_inputs(self._model)
        self._data = find_dependent_values(nodes, inputs)
        self._to_proto = cache(ir.to_proto)

    def may_compare_sizes(self) -> bool:
        def is_comparison(node: ir.Node) -> bool:
            if node.op_type == "Slice" and len(node.inputs) > 3 and node.inputs[0] in self._data:
                dims, axes = get_dims(get_input(node, 0)), get_constant(node.inputs[3])
                return dims is None or axes is None or any(isinstance(dims[a], str) for a in axes)
            return node.op_type in _SIZE_COMPARISON_OPS and node.outputs[0] not in self._data

        return any(map(is_comparison, self._model.graph.all_nodes()))

    def evaluate(self, shapes: Mapping[str, tuple[int, ...]]) -> ShapeEvaluation:
        """`shapes` is keyed by the source's input names."""
        result, graph = ShapeEvaluation(), self._graph
        feeds = {k: _create_placeholder(graph.get_input(k).dtype, s) for k, s in shapes.items()}

        def evaluate_node(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> Any:
            result.node_count += 1
            outputs = self._evaluate_node(node, inputs, compute, result)
            if isinstance(outputs, Validity):
                result.validity = outputs
                raise CnnxError("The evaluation has ended.")
            return outputs

        try:
            graph.graph.run(graph.get_feeds(feeds | self._state_feeds), np.float32, evaluate_node)
            result.validity = Validity.VALID
        except CnnxError:
            result.validity = result.validity or Validity.INCONSISTENT
        return result

    def _evaluate_node(
        self, node: ir.Node, inputs: list[Any], compute: Callable[..., Any], result: ShapeEvaluation
    ) -> list[Any] | Validity:
        is_data = [value in self._data for value in node.inputs]
        if node.op_type in ("Loop", "Scan") or (node.op_type == "If" and is_data[0]):
            return Validity.VALID
        if node.op_type == "If" or node.outputs[0] not in self._data:
            if node.op_type in _SIZE_COMPARISON_OPS and len(inputs) == 2:
                _record_comparison(node, inputs, result)
            return compute(inputs)
        if node.op_type == "Slice" and len(inputs) > 2 and not any(is_data[1:]):
            _record_slice(node, inputs, result)
        if node.domain or not all(x is None or isinstance(x, np.ndarray) for x in inputs):
            return Validity.VALID
        shapes = [None if x is None else list(x.shape) for x in inputs]
        if node.op_type in SIZE_SENSITIVE_OPS and find_size_violation(self._to_proto(node), shapes):
            return Validity.TOO_SMALL
        try:
            types = infer_from_arrays(node, inputs, is_data, self._model.opset_imports[""])
        except onnx.shape_inference.InferenceError:
            return Validity.INCONSISTENT
        except onnx.checker.ValidationError:
            return Validity.VALID
        outputs = []
        for dtype, shape in types:
            if shape is None:
                return Validity.VALID
            if min(shape, default=1) < 1:
                return Validity.TOO_SMALL
            result.element_count += (size := math.prod(shape))
            if size > _MAX_ELEMENT_COUNT or (node.op_type == "Reshape" and size != inputs[0].size):
                return Validity.INCONSISTENT
            outputs.append(_create_placeholder(dtype, shape))
        return outputs


@cache
def _get_zero(dtype: ir.DataType | None) -> np.ndarray:
    if dtype == ir.DataType.STRING:
        return np.array("", object)
    return np.zeros((), "float32" if dtype is None or dtype.is_floating_point() else dtype.numpy())


def _create_placeholder(dtype: ir.DataType | None, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(_get_zero(dtype), shape)


def _record_comparison(node: ir.Node, inputs: list[Any], result: ShapeEvaluation) -> None:
    if all(x.ndim < 2 and x.size <= 8 and x.dtype.kind == "i" for x in inputs):
        for index, (first, second) in enumerate(np.broadcast(*inputs)):
            result.comparisons[node, index] = int(first), int(second)


def _record_slice(node: ir.Node, inputs: list[Any], result: ShapeEvaluation) -> None:
    x, starts, ends, axes, *_ = *inputs, None
    for index, axis in enumerate(range(len(starts)) if axes is None else axes):
        result.comparisons[node, ("start", index)] = x.shape[axis], abs(int(starts[index]))
        result.comparisons[node, ("end", index)] = x.shape[axis], abs(int(ends[index]))
