"""Helpers for the guards: a forward data-flow analysis, and the replacement of a node."""

from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import replace_value
from cnnx.graphs.values import get_attributes, get_subgraphs
from cnnx.passes.rewriting import create_builder


def find_nodes(model: ir.Model, *op_types: str) -> list[ir.Node]:
    return [n for n in model.graph.all_nodes() if n.op_type in op_types and not n.domain]


def find_tainted_values(
    model: ir.Model, is_source: Callable[[ir.Value], bool], can_taint: Callable[[ir.Value], bool]
) -> set[ir.Value]:
    """Return the values that satisfy `can_taint` and are sources or depend on a source.

    Every value that enters or leaves a subgraph counts as a source.
    """
    inputs = (value for graph in model.graph.subgraphs() for value in graph.inputs)
    tainted = set(filter(can_taint, inputs))
    for graph in model.graphs():
        leaves = (*graph.inputs, *graph.initializers.values())
        tainted.update(value for value in leaves if can_taint(value) and is_source(value))
    for node in model.graph.all_nodes():
        is_tainted = bool(get_subgraphs(node)) or not tainted.isdisjoint(node.inputs)
        tainted.update(y for y in node.outputs if can_taint(y) and (is_tainted or is_source(y)))
    return tainted


def replace_nodes(nodes: Iterable[ir.Node], rewrite: Callable[[Builder, ir.Node], Any]) -> None:
    """Replace the outputs of each node with the value or list of values that `rewrite` returns."""
    for node in list(nodes):
        assert node.graph is not None
        op = create_builder(node)
        results = rewrite(op, node)
        results = results if isinstance(results, list) else [results]
        for old, new in zip(node.outputs, results, strict=True):
            replace_value(old, new, op)
        node.graph.remove(node, safe=True)


def rebuild_node(op: Builder, node: ir.Node, inputs: Iterable[Any] | None = None) -> list[ir.Value]:
    inputs = node.inputs if inputs is None else inputs
    return op.call(node.op_type, *inputs, outputs=len(node.outputs), **get_attributes(node))
