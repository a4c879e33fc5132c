"""Translate one TensorFlow graph, op by op."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from cnnx.errors import summarize_error
from cnnx.graphs import SOURCE_DTYPE_KEY
from cnnx.graphs.builder import Builder, generate_name
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.symbolic_shapes import get_static_value
from cnnx.source_protocol import TENSOR_MAP_KEY
from cnnx.translate.constant_evaluation import evaluate_constant_op, tabulate_bit_op
from cnnx.translate.dtype_mapping import COMPLEX_AWARE_OPS, HALF_PRECISION, to_onnx_dtype
from cnnx.translate.registry import HANDLERS, RESOURCE_KEY, TfNode, Untranslatable
from cnnx.translate.tf2onnx_fallback import translate_with_tf2onnx

# An untranslated op becomes a placeholder node of this domain, since it may be dead code.
UNTRANSLATED_DOMAIN = "tensorflow"
HANDLER_EXCEPTION = "cnnx.handler_exception"  # A placeholder's `meta` key for a handler's crash.


class GraphTranslator:
    def __init__(self, target: ir.Graph, layers: Mapping[tf.Operation, str], caller: str = ""):
        self.target = target
        self.values: dict[str, ir.Value] = {}
        self._layers = layers
        self._caller = caller

    def translate(
        self, graph: Any, inputs: Sequence[ir.Value], outputs: Sequence[tf.Tensor] | None = None
    ) -> list[ir.Value]:
        """Translate the ops that `outputs` (default: `graph.outputs`) need; return their values."""
        outputs = graph.outputs if outputs is None else outputs
        self.values = {t.name: value for t, value in zip(graph.inputs, inputs, strict=True)}
        for outer, inner in graph.captures:
            if outer.dtype == tf.resource and not tf.is_symbolic_tensor(outer):
                self.values[inner.name].meta[RESOURCE_KEY] = outer
        # Control edges are not followed, which excludes assertions and variable updates.
        live_ops = find_closure([t.op for t in outputs], lambda op: (t.op for t in op.inputs))
        for operation in graph.get_operations():
            if operation in live_ops and operation.outputs[0].name not in self.values:
                self._translate_op(operation)
        if not self._caller:
            self.target.meta[TENSOR_MAP_KEY] = self.values
        return [self.values[tensor.name] for tensor in outputs]

    def create_child(self, caller: tf.Operation, target: ir.Graph | None = None) -> GraphTranslator:
        """Return a translator for a function that the op `caller` calls."""
        target = self.target if target is None else target
        return GraphTranslator(target, self._layers, self._get_layer_name(caller))

    def _get_layer_name(self, operation: tf.Operation) -> str:
        """Return the name of the Keras layer that created `operation`, or else the op's name."""
        if layer := self._layers.get(operation):
            return layer
        return self._caller if self._layers and self._caller else operation.name

    def _translate_op(self, operation: tf.Operation) -> None:
        op = Builder(self.target, [self._get_layer_name(operation)])
        inputs = [self.values[tensor.name] for tensor in operation.inputs]
        try:
            results = self._emit_op(op, operation, inputs)
        except Exception as error:  # The error is reported later, unless the op is dead code.
            reason = summarize_error(error) if error.args else ""
            results = _add_placeholder(op, operation, inputs, reason, len(operation.outputs))
            if not _is_unsupported(operation, error):
                op.nodes[-1].meta[HANDLER_EXCEPTION] = error
        for tensor, value in zip(operation.outputs, results, strict=True):
            if value is None:
                reason = f"its output {tensor.name} is unsupported"
                (value,) = _add_placeholder(op, operation, inputs, reason, 1)
            self.values[tensor.name] = _annotate_value(op, tensor, value)

    def _emit_op(self, op: Builder, operation: tf.Operation, inputs: list[ir.Value]) -> list[Any]:
        if (arrays := evaluate_constant_op(operation, inputs)) is not None:
            dtypes = [to_onnx_dtype(tensor.dtype) for tensor in operation.outputs]
            return list(map(op.constant, arrays, dtypes, strict=True))
        if (table_lookup := tabulate_bit_op(op, operation, inputs)) is not None:
            return [table_lookup]
        tensors = [*operation.inputs, *operation.outputs]
        if any(t.dtype.is_complex for t in tensors) and operation.type not in COMPLEX_AWARE_OPS:
            raise Untranslatable("complex dtypes are unsupported for this op")
        handler = HANDLERS.get(operation.type, translate_with_tf2onnx)
        results = handler(op, TfNode(operation, self), *inputs)
        results = list(results) if isinstance(results, (list, tuple)) else [results]
        are_values = all(isinstance(result, ir.Value | None) for result in results)
        if not are_values or len(results) > len(operation.outputs):
            raise TypeError("a handler must return one ONNX value for each output")
        return results + [None] * (len(operation.outputs) - len(results))


def _is_unsupported(operation: tf.Operation, error: Exception) -> bool:
    """Return whether `error` means that the op is unsupported, as opposed to a handler bug."""
    # tf2onnx rejects an op with any exception, and ONNX's schemas reject a dtype.
    is_rejected = operation.type not in HANDLERS or "has unsupported type" in str(error)
    has_strings = any(t.dtype == tf.string for t in (*operation.inputs, *operation.outputs))
    return isinstance(error, Untranslatable) or is_rejected or has_strings


def find_closure[T](roots: Iterable[T], get_neighbors: Callable[[T], Iterable[T]]) -> set[T]:
    """Return `roots` and every node that is reachable from them through `get_neighbors`."""
    visited, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += get_neighbors(node)
    return visited


def _annotate_value(op: Builder, tensor: tf.Tensor, value: ir.Value) -> ir.Value:
    """Return `value` with the dtype and shape of `tensor`, or a constant if it is static."""
    if tensor.dtype in (tf.resource, tf.variant):
        return value
    if value.type is None:
        value.type = ir.TensorType(to_onnx_dtype(tensor.dtype))
    if tensor.shape.rank is not None and value.const_value is None:
        refine_shape(value, (*tensor.shape.as_list(), *([2] if tensor.dtype.is_complex else [])))
    if tensor.dtype.name in HALF_PRECISION and tensor.op.type != "Const":  # That is not rounded.
        if value.producer() not in op.nodes:
            value = op.Identity(value)
        value.meta[SOURCE_DTYPE_KEY] = np.dtype(tensor.dtype.as_numpy_dtype)
    if value.const_value is None and (array := get_static_value(value)) is not None:
        return op.constant(array)
    return value


def _add_placeholder(
    op: Builder, operation: tf.Operation, inputs: list[ir.Value], reason: str, output_count: int
) -> list[Any]:
    outputs = [ir.Value(name=generate_name()) for _ in range(output_count)]
    node = ir.Node(UNTRANSLATED_DOMAIN, operation.type, inputs, outputs=outputs, doc_string=reason)
    op.add_node(node)
    return outputs
