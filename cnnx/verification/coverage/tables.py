"""Test every row of each constant table that a subgraph reads with Gather."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.data_flow import find_dependent_values
from cnnx.graphs.provenance import get_node_layer
from cnnx.graphs.values import get_attribute
from cnnx.verification.coverage.counter import CoverageCounter
from cnnx.verification.coverage.subgraph_pairs import Execution, SubgraphPair
from cnnx.verification.diagnostics.layer_fault import LayerFault
from cnnx.verification.reference_graph import Hook
from cnnx.verification.report.results import Feature

_MAX_RUN_COUNT = 1000


@dataclass(frozen=True, eq=False)
class _Lookup:
    node: ir.Node
    rows: np.ndarray  # The table, with the gathered axis first.
    indices: np.ndarray

    def has_same_indices(self, other: _Lookup) -> bool:
        is_same_length = len(self.rows) == len(other.rows)
        return is_same_length and np.array_equal(self.indices.ravel(), other.indices.ravel())


def find_table_fault(pair: SubgraphPair, counter: CoverageCounter) -> LayerFault | None:
    """A row that both graphs store identically is correct, since the sampled rows were."""
    if not (originals := _list_lookups(pair.original)):
        return None
    lookups = _list_lookups(pair.file)
    for original in originals:
        name, row_count = get_node_layer(original.node), len(original.rows)
        peers = [lookup for lookup in lookups if lookup.has_same_indices(original)]
        if not peers:
            counter.add(Feature.TABLE_ROW, name, len(np.unique(original.indices)), row_count)
            continue
        rows = min((_find_unequal_rows(original.rows, peer.rows) for peer in peers), key=len)
        tested = rows[: _MAX_RUN_COUNT * original.indices.size]
        nodes = {other.node for other in originals + peers if other.has_same_indices(original)}
        for start in range(0, len(tested), original.indices.size):
            indices = tested[start : start + original.indices.size]
            hook = _create_index_hook(nodes, indices)
            if pair.is_close(pair.file.run(np.float32, hook), pair.original.run(np.float32, hook)):
                continue
            note = f"The mismatch was found by reading every row of {name!r}; see row {indices[0]}."
            actual, expected = pair.file.run(hook=hook), pair.original.run(hook=hook)
            if fault := _replace_indices(pair, original, indices).find_fault(
                actual, expected, note
            ):
                return fault
        counter.add(Feature.TABLE_ROW, name, row_count - len(rows) + len(tested), row_count)
    return None


def _list_lookups(execution: Execution) -> list[_Lookup]:
    subgraph = execution.subgraph
    if not (gathers := [node for node in subgraph.nodes if node.op_type == "Gather"]):
        return []
    variables = find_dependent_values(subgraph.nodes, subgraph.inputs, lambda _: False)
    nodes = {n for n in gathers if n.inputs[0] not in variables and n.inputs[1] in variables}
    lookups = []

    def record_lookup(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> Any:
        if node in nodes and inputs[0].size and inputs[1].size:
            rows = np.moveaxis(inputs[0], get_attribute(node, "axis", 0), 0)
            lookups.append(_Lookup(node, rows, inputs[1]))
        return compute(inputs)

    if nodes:
        execution.run(np.float32, record_lookup)
    return lookups


def _find_unequal_rows(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    if expected.shape != actual.shape:
        return np.arange(len(expected))
    return np.flatnonzero((expected != actual).reshape(len(expected), -1).any(1))


def _create_index_hook(nodes: set[ir.Node], indices: np.ndarray) -> Hook:
    def replace_indices(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> Any:
        return compute(
            [inputs[0], np.resize(indices, inputs[1].shape)] if node in nodes else inputs
        )

    return replace_indices


def _replace_indices(pair: SubgraphPair, lookup: _Lookup, indices: np.ndarray) -> SubgraphPair:
    """Put `indices` into the input that holds those of `lookup`, so that a reproducer has them."""
    arrays = pair.input_arrays.items()
    holders = {v: x for v, x in arrays if np.array_equal(x.ravel(), lookup.indices.ravel())}
    return pair.replace_inputs(
        {v: np.resize(indices, x.shape).astype(x.dtype) for v, x in holders.items()}
    )
