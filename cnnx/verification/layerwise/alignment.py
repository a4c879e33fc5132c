"""Partition a file into subgraphs, each of which ends at a layer output of the source."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.subgraph import Subgraph
from cnnx.source_protocol import LayerActivation
from cnnx.tensor_spec import Arrays
from cnnx.verification.layerwise.layout_mapping import LayoutMapping
from cnnx.verification.reference_graph import Hook, ReferenceGraph
from cnnx.verification.tolerance.error_metrics import ErrorStatistics


@dataclass(frozen=True)
class TensorMatch:
    """The activation that a value of the file holds, by its record or by a guess."""

    activation: LayerActivation
    mapping: LayoutMapping
    is_guess: bool = True

    def measure_error(self, x: np.ndarray) -> ErrorStatistics:
        if x.shape != self.mapping.shape:
            return ErrorStatistics.SHAPE_MISMATCH
        return ErrorStatistics.from_arrays(*self.align_arrays(x))

    def align_arrays(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the source activation, and the ONNX value `x` in the same shape."""
        expected = self.mapping.select_positions(self.activation.array)
        return expected, self.mapping.get_view(x).reshape(expected.shape)

    @property
    def onnx_array(self) -> np.ndarray:
        return self.mapping.to_onnx_layout(self.activation.array)


type TensorMatches = Mapping[ir.Value, TensorMatch]


class SubstitutionHook:
    """Measures the error of each matched value, and continues from the source's activation."""

    def __init__(self, graph: ir.Graph, known: TensorMatches):
        self.matches: dict[ir.Value, TensorMatch] = {}  # In the order of execution.
        self.errors: dict[ir.Value, ErrorStatistics] = {}
        self._graph, self._known = graph, known

    def __call__(self, node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> list[Any]:
        outputs = compute(inputs)
        if node.graph is self._graph:
            for index, (value, x) in enumerate(zip(node.outputs, outputs, strict=False)):
                if isinstance(x, np.ndarray) and (result := self._match_value(value, x)):
                    self.matches[value], self.errors[value] = result
                    if x.shape == result[0].mapping.shape:
                        outputs[index] = result[0].onnx_array
        return outputs

    def _match_value(
        self, value: ir.Value, x: np.ndarray
    ) -> tuple[TensorMatch, ErrorStatistics] | None:
        match = self._known.get(value)
        return None if match is None else (match, match.measure_error(x))


@dataclass(frozen=True, eq=False)
class Alignment:
    """The matched values in execution order, each with its subgraph and that subgraph's error."""

    file: ReferenceGraph
    feeds: Arrays
    matches: TensorMatches
    subgraphs: Mapping[ir.Value, Subgraph]
    errors: Mapping[ir.Value, ErrorStatistics]

    @classmethod
    def from_run(cls, file: ReferenceGraph, feeds: Arrays, hook: SubstitutionHook) -> Alignment:
        file.run(feeds, hook=hook)
        subgraphs = {value: file.find_subgraph([value], hook.matches) for value in hook.matches}
        return cls(file, feeds, hook.matches, subgraphs, hook.errors)

    def replace_matches(
        self, removed: Collection[ir.Value], added: TensorMatches | None = None
    ) -> Alignment:
        """Return an alignment in which the affected subgraphs have been run again."""
        merged = {v: m for v, m in self.matches.items() if v not in removed} | dict(added or {})
        indices: dict[Any, int] = self.file.schedule.node_indices
        matches = {v: merged[v] for v in sorted(merged, key=lambda v: indices[v.producer()])}
        subgraphs, errors, result = {}, {}, replace(self, matches=matches)
        affected = {*(added or ()), *self.find_dependents(removed)}
        for value, match in matches.items():
            if value in affected:
                subgraphs[value] = self.file.find_subgraph([value], matches)
                errors[value] = match.measure_error(result.run_subgraph(subgraphs[value]))
            else:
                subgraphs[value], errors[value] = self.subgraphs[value], self.errors[value]
        return replace(result, subgraphs=subgraphs, errors=errors)

    def find_dependents(self, values: Collection[ir.Value]) -> list[ir.Value]:
        """Return the other matched values whose subgraphs read one of `values`."""
        return [
            output
            for output, subgraph in self.subgraphs.items()
            if output not in values and any(x in values for x in subgraph.inputs)
        ]

    def get_feeds(self, subgraph: Subgraph) -> Arrays:
        matches = self.matches
        return {
            str(v.name): matches[v].onnx_array if v in matches else self.feeds[str(v.name)]
            for v in subgraph.inputs
        }

    def run_subgraph(self, subgraph: Subgraph) -> np.ndarray:
        (y,) = self.file.select_subgraph(subgraph).run(self.get_feeds(subgraph)).values()
        return y

    def run_nodes(
        self, nodes: list[ir.Node], hook: Hook | None = None
    ) -> dict[ir.Value, np.ndarray]:
        """Return the outputs of `nodes`, computed from the preceding matches."""
        values = [value for node in nodes for value in node.outputs if value.name]
        subgraph = self.file.find_subgraph(values, self.matches.keys() - values)
        results = self.file.select_subgraph(subgraph).run(self.get_feeds(subgraph), hook=hook)
        return {value: results[str(value.name)] for value in values}
