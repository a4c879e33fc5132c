"""Pair a subgraph of the file with that of the baseline, to run both on new inputs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from cnnx.graphs.data_flow import is_shape_op
from cnnx.graphs.subgraph import Subgraph
from cnnx.tensor_spec import Arrays
from cnnx.verification.coverage.goals import find_tail_values
from cnnx.verification.diagnostics.layer_fault import LayerFault
from cnnx.verification.layerwise.alignment import Alignment, TensorMatch
from cnnx.verification.layerwise.subgraph_checks import (
    SubgraphChecker,
    annotate_check,
    create_shape_mismatch,
    estimate_check,
)
from cnnx.verification.reference_graph import Hook, ReferenceGraph
from cnnx.verification.report.results import FAST_PATH_THRESHOLD, Check, Stage
from cnnx.verification.tolerance.baseline import Baseline
from cnnx.verification.tolerance.error_metrics import ErrorStatistics

_MAX_EXTENSIONS = 3


@dataclass(frozen=True)
class Execution:
    """One subgraph with its feeds."""

    graph: ReferenceGraph
    subgraph: Subgraph
    feeds: Arrays

    def run(self, dtype: type = np.float64, hook: Hook | None = None) -> np.ndarray:
        (y,) = self.graph.select_subgraph(self.subgraph).run(self.feeds, dtype, hook).values()
        return y

    def list_nodes(self) -> list[ir.Node]:
        return list(self.graph.select_subgraph(self.subgraph).iterate_nodes())


@dataclass(frozen=True)
class SubgraphPair:
    """`inputs` maps each baseline input whose elements both subgraphs read to the file's input."""

    file: Execution
    original: Execution
    baseline: Baseline
    inputs: Mapping[ir.Value, ir.Value]
    matches: Mapping[ir.Value, TensorMatch]

    @property
    def input_arrays(self) -> dict[ir.Value, np.ndarray]:
        return {value: self.original.feeds[str(value.name)] for value in self.inputs}

    def replace_inputs(self, arrays: Mapping[ir.Value, np.ndarray]) -> SubgraphPair:
        """Return the pair with `arrays`, in the source's layout, as inputs of both subgraphs."""
        file_feeds, feeds = dict(self.file.feeds), dict(self.original.feeds)
        for value, x in arrays.items():
            match = self.matches.get(self.inputs[value])
            file_feeds[str(self.inputs[value].name)] = (
                match.mapping.to_onnx_layout(x) if match else x
            )
            feeds[str(value.name)] = x
        file, original = replace(self.file, feeds=file_feeds), replace(self.original, feeds=feeds)
        return replace(self, file=file, original=original)

    def is_close(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        """Return True if the file's `actual` passes without a measurement of the rounding error."""
        if (actual_view := self._to_source_layout(actual, expected)) is None:
            return False
        statistics = ErrorStatistics.from_arrays(actual_view, expected)
        return estimate_check(statistics, self.original.subgraph).error <= FAST_PATH_THRESHOLD

    def find_fault(
        self, actual: np.ndarray, expected: np.ndarray, note: str, stage: Stage = Stage.CONVERSION
    ) -> LayerFault | None:
        """Compare the file's output `actual` with `expected`, in the source's layout."""
        if self.is_close(actual, expected):
            return None
        file, original = self.file, self.original
        (output,) = file.subgraph.outputs
        if (actual_view := self._to_source_layout(actual, expected)) is None:
            check: Check = create_shape_mismatch(output, actual, expected.shape)
        else:
            comparator = self.baseline.create_comparator([original.feeds], original.subgraph)
            (check,) = comparator.compare_outputs(stage, [[actual_view]], [[expected]])
        if check.passed:
            return None
        match = self.matches[output]
        check = replace(check, layer=match.activation.layer, stage=stage)
        check = annotate_check(check, file.subgraph, original.subgraph)
        operands = file.subgraph, file.feeds, expected, match.mapping
        return LayerFault(check, *operands, original.subgraph, original.feeds, note)

    def _to_source_layout(self, x: np.ndarray, expected: np.ndarray) -> np.ndarray | None:
        match = self.matches[self.file.subgraph.outputs[0]]
        if expected.shape != match.activation.array.shape:  # The shape depends on the elements.
            view = match.mapping.get_view(x) if x.ndim == len(match.mapping.shape) else x
            is_comparable = view.squeeze().shape == expected.squeeze().shape
            return view.reshape(expected.shape) if is_comparable else None
        return (
            match.mapping.to_source_layout(x, expected) if x.shape == match.mapping.shape else None
        )


def iterate_pairs(
    checker: SubgraphChecker,
    alignment: Alignment,
    input_values: Mapping[ir.Value, ir.Value],
    excluded: Collection[ir.Value],
) -> Iterator[SubgraphPair]:
    """`input_values` maps the file's inputs to the baseline's. No pair ends in `excluded`."""
    file, graph = alignment.file, checker.baseline.graph
    # Only a subgraph that includes both ops can show an error in a Sigmoid's tail at a Log.
    tails = {v for g in (file, graph) for node in g.model.graph for v in find_tail_values(node)}
    cuts = {
        value: origin
        for value in alignment.matches
        if (origin := checker.get_baseline_value(alignment, value)) is not None
        and (value.is_graph_output() or tails.isdisjoint((value, origin)))
        and value not in excluded
    }
    counterparts, all_origins = {**input_values, **cuts}, set(cuts.values())
    for output, origin in cuts.items():
        known, origins = cuts.keys(), all_origins
        for _ in range(_MAX_EXTENSIONS + 1):
            subgraph = file.find_subgraph([output], known)
            original = graph.find_subgraph([origin], origins)
            file_inputs = {counterparts[v]: v for v in _find_data_inputs(file, subgraph)}
            original_inputs = _find_data_inputs(graph, original)
            if unpaired := (file_inputs.keys() ^ set(original_inputs)) & origins:
                origins = origins - unpaired
                known = {v: cuts[v] for v in known if cuts[v] in origins}.keys()
                continue
            yield SubgraphPair(
                Execution(file, subgraph, alignment.get_feeds(subgraph)),
                Execution(graph, original, checker.get_baseline_feeds(original)),
                checker.baseline,
                {value: file_inputs[value] for value in original_inputs if value in file_inputs},
                alignment.matches,
            )
            break


def _find_data_inputs(graph: ReferenceGraph, subgraph: Subgraph) -> Collection[ir.Value]:
    """Return the inputs of `subgraph`, except those of which it reads only the shape."""
    used = set(subgraph.outputs)
    for node in reversed(subgraph.nodes):
        if not is_shape_op(node) and not used.isdisjoint(node.outputs):
            used.update(graph.schedule.dependencies[node])
    return [value for value in subgraph.inputs if value in used]
