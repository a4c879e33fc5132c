"""Compare every entry of a file's lookup tables and string constants with the unoptimized graph."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from cnnx.graphs.lookup_tables import read_table
from cnnx.graphs.provenance import get_node_layer
from cnnx.onnx_io.loading import to_array
from cnnx.verification.coverage.counter import CoverageCounter
from cnnx.verification.report.results import Check, Feature, Stage

type _Table = dict[Any, Any]


def check_tables(model: ir.Model, baseline: ir.Model, counter: CoverageCounter) -> list[Check]:
    """Return a failed check for each table of `model` that `baseline` does not have.

    Test inputs reach few entries of a large table. No pass of cnnx rewrites one.
    """
    baseline_tables = [table for _, table in _iterate_tables(baseline)]
    checks = []
    for node, table in _iterate_tables(model):
        if node.domain and baseline_tables:
            counter.add(Feature.TABLE_ROW, get_node_layer(node), len(table), len(table))
        if baseline_tables and table not in baseline_tables:
            nearest = min(baseline_tables, key=lambda other: len(other.items() ^ table.items()))
            key = next(key for key in table | nearest if table.get(key) != nearest.get(key))
            layer, entry = get_node_layer(node), "other keys" if key is None else repr(key)
            problem = (
                f"the table of layer {layer!r} maps {entry} to {table.get(key, 'nothing')!r}, "
                f"expected {nearest.get(key, 'nothing')!r}"
            )
            checks.append(
                Check(Stage.CONVERSION, str(node.outputs[0].name), layer, problem=problem)
            )
    return checks


def _iterate_tables(model: ir.Model) -> Iterator[tuple[ir.Node, _Table]]:
    for node in model.graph.all_nodes():
        if table := read_table(node):
            yield node, table
        for value in node.inputs:
            if value and value.const_value is not None and value.dtype == ir.DataType.STRING:
                yield node, dict(enumerate(to_array(value.const_value).flat))
