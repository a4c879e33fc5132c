"""Describe a subgraph that has failed. Nothing here affects the verdict."""

from dataclasses import dataclass, replace

import numpy as np

from cnnx.graphs.subgraph import Subgraph, to_declared_dtype
from cnnx.tensor_spec import Arrays
from cnnx.verification.diagnostics.error_patterns import attach_diagnosis
from cnnx.verification.layerwise.alignment import Alignment
from cnnx.verification.layerwise.layout_mapping import LayoutMapping
from cnnx.verification.layerwise.subgraph_checks import SubgraphChecker
from cnnx.verification.layerwise.verdict import Verdict
from cnnx.verification.reference_graph import ReferenceGraph
from cnnx.verification.report.reproducer import Reproducer
from cnnx.verification.report.results import Check, Stage
from cnnx.verification.tolerance.baseline import Baseline


@dataclass(frozen=True)
class LayerFault:
    """A failed `check` of `subgraph` on `feeds`. `expected` is in the source's layout."""

    check: Check
    subgraph: Subgraph
    feeds: Arrays
    expected: np.ndarray
    mapping: LayoutMapping
    baseline_subgraph: Subgraph | None
    baseline_feeds: Arrays
    note: str = ""

    @classmethod
    def from_verdict(cls, checker: SubgraphChecker, verdict: Verdict) -> LayerFault | None:
        if (output := verdict.failure) is None:
            return None
        alignment = verdict.alignment
        subgraph, match = alignment.subgraphs[output], alignment.matches[output]
        baseline = checker.find_baseline(alignment, output)
        return cls(
            checker.check_subgraph(alignment, output),
            subgraph,
            alignment.get_feeds(subgraph),
            match.activation.array,
            match.mapping,
            baseline,
            checker.get_baseline_feeds(baseline) if baseline else {},
        )

    def narrow_layer(self, checker: SubgraphChecker, passing: Alignment) -> LayerFault:
        """Name the first layer inside `subgraph` that had a match on the `passing` input."""
        values = (value for node in self.subgraph.nodes[:-1] for value in node.outputs)
        if (lost := next((value for value in values if value in passing.matches), None)) is None:
            return self
        return replace(
            self, check=replace(self.check, layer=checker.check_subgraph(passing, lost).layer)
        )

    def diagnose(self, file: ReferenceGraph, channels_first: bool) -> tuple[Check, Reproducer]:
        """Return `check` with its error pattern, and a reproducer."""
        subgraph, y = self.subgraph, self.expected
        (actual,), expected = file.select_subgraph(subgraph).run(self.feeds).values(), y
        if actual.shape == self.mapping.shape:
            expected = self.mapping.overlay_activation(actual, y)
            actual = self.mapping.to_source_layout(actual, y)
        inputs = {
            str(v.name): to_declared_dtype(v, self.feeds[str(v.name)]) for v in subgraph.inputs
        }
        outputs = {str(v.name): to_declared_dtype(v, expected) for v in subgraph.outputs}
        reproducer = Reproducer(file.model, subgraph, inputs, outputs)
        if self.check.stage is Stage.RUNTIME:
            return self.check, reproducer
        return attach_diagnosis(self.check, actual, y, channels_first), reproducer

    def is_absent_from(self, baseline: Baseline) -> bool:
        """Return whether the same layers of `baseline` compute `expected`."""
        if self.baseline_subgraph is None:
            return False
        comparator = baseline.create_comparator([self.baseline_feeds], self.baseline_subgraph)
        actual = comparator.reference_outputs
        return comparator.compare_outputs(Stage.CONVERSION, actual, [[self.expected]])[0].passed
