"""Translate one op with tf2onnx's handler for it.

Each op has a separate tf2onnx graph, so tf2onnx's graph rewriters, some of which change results,
never run; a failure is attributed to one op; and tf2onnx's process-wide registry is not modified.
"""

from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
import tensorflow as tf

from cnnx.graphs import OPSET
from cnnx.graphs.builder import Builder, generate_name
from cnnx.graphs.values import get_constant, get_dims, get_subgraphs
from cnnx.translate.dtype_mapping import to_onnx_dtype
from cnnx.translate.registry import TfNode, Untranslatable

# tf2onnx's handlers for ops with these prefixes need the full graph, or are approximate.
_EXCLUDED = ("Ragged", "TensorList", "Queue", "Iterator", "Placeholder", "CudnnRNN", "FIFOQueue")


@cache
def load_tf2onnx_handlers() -> dict[str, tuple[Any, dict[str, Any]]]:
    from tf2onnx import handler, onnx_opset  # noqa: F401  The import registers the handlers.

    mapping = handler.tf_op.create_mapping(OPSET, None)
    return {name: entry for name, entry in mapping.items() if not name.startswith(_EXCLUDED)}


def translate_with_tf2onnx(op: Builder, node: TfNode, *inputs: ir.Value) -> list[Any]:
    """Return a value for each output that has a consumer, and None for the others."""
    if "Random" in node.type:
        raise Untranslatable("only normal, uniform and categorical random numbers are supported")
    if node.type not in load_tf2onnx_handlers() or node.operation.op_def.is_stateful:
        raise Untranslatable
    if is_string_op(node.operation.op_def):  # tf2onnx's handlers only approximate these.
        raise Untranslatable
    graph, tf_node = _build_single_op_graph(node, inputs)
    handler, options = load_tf2onnx_handlers()[node.type]
    if options.get("onnx_op"):
        tf_node.type, options = options["onnx_op"], options | {"tf_op": node.type}
    handler(graph, tf_node, **options, initialized_tables={}, dequantize=False)
    results = _inline_graph(op, ir.serde.deserialize_graph(graph.make_graph("")), inputs)
    by_index = dict(zip(_list_consumed_outputs(node), results, strict=True))
    return list(map(by_index.get, range(len(node.operation.outputs))))


def is_string_op(op_def: Any) -> bool:
    arguments = (*op_def.input_arg, *op_def.output_arg)
    return any(argument.type == tf.string.as_datatype_enum for argument in arguments)


def _list_consumed_outputs(node: TfNode) -> list[int]:
    """Return the indices of consumed outputs; some tf2onnx handlers fail if given the others."""
    return [index for index, tensor in enumerate(node.operation.outputs) if tensor.consumers()]


def _build_single_op_graph(node: TfNode, inputs: tuple[ir.Value, ...]) -> tuple[Any, Any]:
    from tf2onnx.graph import Graph
    from tf2onnx.tf_utils import read_tf_node_attrs

    graph = Graph([], {}, {}, opset=OPSET)
    names = [f"input_{index}" for index in range(len(inputs))]
    for name, value in zip(names, inputs, strict=True):
        if (array := get_constant(value)) is not None:
            graph.make_const(name, array)
        else:
            graph.add_graph_input(name, value.dtype, _convert_shape(get_dims(value)))
    results = node.operation.outputs
    attributes = read_tf_node_attrs(node.operation)[0]
    tf_node = graph.make_node(
        node.type,
        names,
        attr={name: value for name, value in attributes.items() if name[0] != "_" and value != []},
        name="op",
        output_count=len(results),
        dtypes=[int(to_onnx_dtype(tensor.dtype)) for tensor in results],
        shapes=[_convert_shape(None if t.shape.rank is None else tuple(t.shape)) for t in results],
        skip_conversion=False,
        infer_shape_dtype=False,
    )
    for index in _list_consumed_outputs(node):
        dtype, shape = tf_node.output_dtypes[index], tf_node.output_shapes[index]
        result = graph.make_node(
            "Identity", [tf_node.output[index]], dtypes=[dtype], shapes=[shape]
        )
        graph.outputs.append(result.output[0])
    return graph, tf_node


def _convert_shape(shape: tuple[Any, ...] | None) -> list[int] | None:
    return None if shape is None else [size if isinstance(size, int) else -1 for size in shape]


def _inline_graph(op: Builder, graph: ir.Graph, inputs: tuple[ir.Value, ...]) -> list[ir.Value]:
    for node in graph.all_nodes():
        if node.domain or not onnx.defs.has(node.op_type, OPSET):
            raise Untranslatable(f"tf2onnx converts it to {node.op_type}, which is not an ONNX op")
    for value in graph.inputs:
        value.replace_all_uses_with(inputs[int(str(value.name).removeprefix("input_"))])
    for value in graph.initializers.values():
        value.replace_all_uses_with(op.constant(get_constant(value)))
    outputs = list(graph.outputs)
    graph.outputs.clear()
    for node in list(graph):
        for inner in (g for body in get_subgraphs(node) for g in (body, *body.subgraphs())):
            _reset_names(*inner.inputs, *inner.initializers.values())
            _reset_names(*(value for nested in inner for value in nested.outputs))
        _reset_names(*node.outputs)
        for value in node.outputs:
            value.shape = None  # tf2onnx's shapes can be stale.
        graph.remove(node)
        op.add_node(node)
    return outputs


def _reset_names(*values: ir.Value) -> None:
    for value in values:
        value.name = generate_name()
        if shape := get_dims(value):  # tf2onnx's generated dimension names differ between runs.
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])
