"""Handlers for function calls, conditionals and loops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import tensorflow as tf

from cnnx.graphs.builder import Builder, generate_name
from cnnx.graphs.editing import detach_inputs
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.graphs.shape_inference import is_anonymous_dim, refine_shape
from cnnx.graphs.values import Dims, get_dims, get_rank, get_scalar
from cnnx.sources.variables import get_called_graph, skip_identities
from cnnx.translate.dtype_mapping import COMPLEX_AWARE_OPS
from cnnx.translate.handlers.shapes import INT64
from cnnx.translate.handlers.tensor_lists import scatter_list_items
from cnnx.translate.registry import TfNode, register_handler

type _Shape = tuple[int | str | None, ...] | None
type _Values = Sequence[ir.Value]
_BOOL = ir.DataType.BOOL
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
COMPLEX_AWARE_OPS.update(_CALLS)


def _translate_call(node: TfNode, name: str, inputs: _Values, target: Any = None) -> _Values:
    graph = get_called_graph(node.operation, name)
    return node.translator.create_child(node.operation, target).translate(graph, inputs)


@register_handler(*_CALLS)
def translate_partitioned_call(op: Builder, node: TfNode, *inputs: ir.Value) -> list[ir.Value]:
    """Inline the call. Keras wraps grouped, channels-first and 16-bit ops in XLA functions."""
    inner = node.translator.create_child(node.operation)
    results = inner.translate(get_called_graph(node.operation, "f"), inputs)
    # Expose the function's tensors, so that layerwise verification checks them individually.
    node.translator.values |= {f"{node.operation.name}/{k}": v for k, v in inner.values.items()}
    return results


def _create_subgraph(inputs: _Values = ()) -> ir.Graph:
    return ir.Graph(inputs, [], nodes=[], name="body")


def _set_outputs(graph: ir.Graph, op: Builder, outputs: _Values) -> None:
    """Add `outputs` through Identity nodes, since a subgraph must produce its own outputs."""
    graph.outputs.extend(Builder(graph, op.layers).Identity(value) for value in outputs)


def _to_condition(op: Builder, value: ir.Value) -> ir.Value:
    value = op.cast(value, _BOOL)
    return value if get_rank(value) == 0 else op.Reshape(value, [])


def _create_input(dtype: ir.DataType | None, shape: _Shape) -> ir.Value:
    value = ir.Value(name=generate_name(), type=None if dtype is None else ir.TensorType(dtype))
    refine_shape(value, shape)
    return value


def _set_type(value: ir.Value, template: ir.Value, shape: _Shape) -> None:
    value.type = template.type
    refine_shape(value, shape)


def _merge_shapes(first: _Shape, second: _Shape) -> _Shape:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


@register_handler("If", "StatelessIf")
def translate_if(op: Builder, node: TfNode, condition: ir.Value, *inputs: ir.Value) -> _Values:
    branches = [partial(_translate_call, node, f"{key}_branch", inputs) for key in ("then", "else")]
    if (constant := get_scalar(condition)) is not None:
        return branches[0 if constant else 1](op.graph)
    return _emit_if(op, _to_condition(op, condition), *branches)


@register_handler("Case", "StatelessCase")
def translate_case(op: Builder, node: TfNode, index: ir.Value, *inputs: ir.Value) -> _Values:
    """Emit a chain of If nodes. An `index` that is out of range selects the last branch."""
    functions = [node.operation.graph._get_function(f.name).graph for f in node.attr("branches")]

    def emit_branch(i: int, target: ir.Graph) -> _Values:
        translator = node.translator.create_child(node.operation, target)
        return translator.translate(functions[i], inputs)

    def emit_chain(i: int, target: ir.Graph) -> _Values:
        if i == len(functions) - 1:
            return emit_branch(i, target)
        inner = Builder(target, op.layers)
        matches = _to_condition(inner, inner.Equal(index, i))
        return _emit_if(inner, matches, partial(emit_branch, i), partial(emit_chain, i + 1))

    return emit_chain(0, op.graph)


def _emit_if(op: Builder, condition: ir.Value, *emitters: Callable[[ir.Graph], _Values]) -> _Values:
    then, otherwise = _create_subgraph(), _create_subgraph()
    for graph, emit_branch in zip((then, otherwise), emitters, strict=True):
        _set_outputs(graph, op, emit_branch(graph))
    results = op.If(condition, outputs=len(then.outputs), then_branch=then, else_branch=otherwise)
    for result, a, b in zip(results, then.outputs, otherwise.outputs, strict=True):
        _set_type(result, a, _merge_shapes(get_dims(a), get_dims(b)))
    return results


@register_handler("While", "StatelessWhile")
def translate_while(op: Builder, node: TfNode, *initial: ir.Value) -> list[ir.Value]:
    function = get_called_graph(node.operation, "body")
    pairs = enumerate(zip(function.inputs, function.outputs, strict=False))
    modified = [i for i, (before, after) in pairs if skip_identities(after) is not before]
    writes = {i: write for i in modified if (write := _find_scan_write(function, i)) is not None}
    carried = [i for i in modified if i not in writes]
    # Assume that carried shapes are invariant, which preserves dimension names; relax until true.
    shapes: dict[int, _Shape] = {i: get_dims(initial[i]) for i in carried}
    while True:
        body = _build_body(op, node, initial, shapes, list(writes.values()))
        actual = dict(zip(carried, map(get_dims, body.outputs[1:]), strict=False))
        relaxed = {i: _relax_shape(shapes[i], actual[i], function.inputs[i]) for i in carried}
        if relaxed == shapes:
            break
        shapes = relaxed
        detach_inputs(body.all_nodes())
    condition = _to_condition(op, *_translate_call(node, "cond", initial))
    states = [initial[i] for i in carried]
    outputs = op.Loop(None, condition, *states, body=body, outputs=len(body.outputs) - 1)
    results = list(initial)
    for i, output in zip(carried, outputs, strict=False):
        _set_type(output, initial[i], shapes[i])
        results[i] = output
    scans = outputs[len(carried) :]
    for output, step in zip(scans, body.outputs[1 + len(carried) :], strict=True):
        dims = get_dims(step)
        _set_type(output, step, None if dims is None else (None, *_clear_anonymous_dims(dims)))
    for (i, write), indices, items in zip(writes.items(), scans[::2], scans[1::2], strict=True):
        if tf.get_static_value(write.inputs[1]) is not None:  # Only the last write takes effect.
            indices, items = (op.Slice(value, [-1], [INT64_MAX], [0]) for value in (indices, items))
        write_node = TfNode(write, node.translator)
        results[i] = scatter_list_items(op, write_node, initial[i], indices, items)
    return results


def _clear_anonymous_dims(shape: Dims) -> list[int | str | None]:
    return [None if is_anonymous_dim(dim) else dim for dim in shape]


def _relax_shape(assumed: _Shape, actual: _Shape, tensor: tf.Tensor) -> _Shape:
    """Return the shape that is valid for the loop-carried `tensor` in every iteration."""
    if (merged := _merge_shapes(assumed, actual)) is not None:
        return merged
    return None if tensor.dtype == tf.variant or tensor.shape.rank is None else tuple(tensor.shape)


def _find_scan_write(function: Any, index: int) -> tf.Operation | None:
    """Return the write to list `index` if it is the only access, so the list is a scan output."""
    write = skip_identities(function.outputs[index]).op
    if write.type != "TensorListSetItem" or write.inputs[0] is not function.inputs[index]:
        return None
    is_only_access = len(write.inputs[0].consumers()) == len(write.outputs[0].consumers()) == 1
    return write if is_only_access else None


def _build_body(
    op: Builder, node: TfNode, initial: _Values, shapes: dict[int, _Shape], writes: list[Any]
) -> ir.Graph:
    """Build the Loop body. It captures loop invariants, so that weights remain constants."""
    function = get_called_graph(node.operation, "body")
    carried = {i: _create_input(initial[i].dtype, shape) for i, shape in shapes.items()}
    body = _create_subgraph([_create_input(INT64, ()), _create_input(_BOOL, ()), *carried.values()])
    state = [carried.get(i, value) for i, value in enumerate(initial)]
    outputs = [function.outputs[i] for i in carried] + [t for w in writes for t in w.inputs[1:]]
    results = node.translator.create_child(node.operation, body).translate(function, state, outputs)
    for i, result in zip(carried, results, strict=False):
        state[i] = result
    (condition,) = _translate_call(node, "cond", state, body)
    _set_outputs(body, op, [_to_condition(Builder(body, op.layers), condition), *results])
    return body
