"""Replace values and eliminate dead code."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.origins import copy_origins
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.values import get_attributes, get_dims, get_subgraphs

type Replacements = Mapping[ir.Value, tuple[ir.Value, Builder]]


def replace_value(old: ir.Value, new: ir.Value, op: Builder) -> None:
    """Replace all uses of `old` with `new`."""
    if old.is_graph_output():
        # Each graph output needs a distinct producer in the same graph.
        producer = new.producer()
        if producer is None or producer.graph is not old.graph or new.is_graph_output():
            new = op.Identity(new)
    if new.const_value is None and not new.is_graph_input():
        refine_shape(new, get_dims(old))
    copy_origins(old, new)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def clone_node(op: Builder, node: ir.Node, value_map: Mapping[ir.Value, ir.Value]) -> ir.Value:
    """Copy `node`, and replace those of its inputs that are keys of `value_map`."""
    inputs = (x and value_map.get(x, x) for x in node.inputs)
    return op.call(node.op_type, *inputs, **get_attributes(node))


def remove_dead_nodes(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Remove the unused `nodes` and, transitively, their unused producers. Return all of them."""
    removed, pending = [], list(nodes)
    while pending:
        node = pending.pop()
        if node.graph is None or any(v.uses() or v.is_graph_output() for v in node.outputs):
            continue
        inner = [n for graph in get_subgraphs(node) for n in graph.all_nodes()]
        inputs = [value for n in (node, *inner) for value in n.inputs if value is not None]
        detach_inputs(inner)
        node.graph.remove(node, safe=True)
        removed.append(node)
        for value in inputs:
            if (producer := value.producer()) is not None:
                pending.append(producer)
            elif value.is_initializer() and not value.uses() and not value.is_graph_output():
                assert value.graph is not None and value.name is not None
                del value.graph.initializers[value.name]
    return removed


def remove_dead_code(model: ir.Model) -> None:
    remove_dead_nodes(model.graph.all_nodes())
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]


def detach_inputs(nodes: Iterable[ir.Node]) -> None:
    """Clear the inputs of `nodes`, so that a discarded subgraph no longer uses outer values."""
    for node in list(nodes):
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)


def apply_replacements(model: ir.Model, replacements: Replacements) -> None:
    """Replace values and remove dead code, and preserve the names of the graph outputs."""
    names = [value.name for value in model.graph.outputs]
    for old, (new, op) in replacements.items():
        replace_value(old, new, op)
    remove_dead_code(model)
    for value, name in zip(model.graph.outputs, names, strict=True):
        value.name = name
