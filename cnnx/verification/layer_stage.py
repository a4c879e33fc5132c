"""The layerwise part of a verification: ordinary samples first, and then boundary inputs."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from cnnx.graphs.origins import list_values, load_origins
from cnnx.verification.cases import VerificationCase
from cnnx.verification.compared_graphs import ComparedGraphs
from cnnx.verification.coverage.ambiguity import find_ambiguous_matches
from cnnx.verification.coverage.boundaries import BoundaryTester
from cnnx.verification.coverage.channels import find_channel_fault
from cnnx.verification.coverage.counter import CoverageCounter
from cnnx.verification.coverage.subgraph_pairs import iterate_pairs
from cnnx.verification.coverage.tables import find_table_fault
from cnnx.verification.diagnostics.layer_fault import LayerFault
from cnnx.verification.layerwise.alignment import Alignment
from cnnx.verification.layerwise.checker import check_layers
from cnnx.verification.layerwise.known_matches import Record
from cnnx.verification.layerwise.subgraph_checks import SubgraphChecker
from cnnx.verification.layerwise.verdict import Verdict
from cnnx.verification.report.results import Report, Stage
from cnnx.verification.request import Mode, Request

MIN_COVERAGE = 0.8


class LayerStage:
    """Reports the layer checks of the first failing case, or else those of the first case."""

    def __init__(self, report: Report, request: Request, compared: ComparedGraphs):
        self._report, self._request, self._compared = report, request, compared
        model, original = compared.file.graph.model, compared.original.graph.model
        self._record = load_origins(model, original.graph) if compared.has_baseline else None
        if model is request.baseline:  # Each value of the unoptimized graph is its own origin.
            self._record = {value: [(value, None)] for value in list_values(model.graph)}

    def run(self, cases: Sequence[VerificationCase], counter: CoverageCounter) -> None:
        measure_all = self._request.measure_all or cases[0].is_small_model
        if (first := self.check_cases(cases, measure_all)) is None or self._report.first_mismatch:
            return
        checker, alignment = first
        if self._compared.has_baseline and (fault := self._test_boundaries(*first, counter)):
            self._report_result(checker, Verdict(alignment, None), fault)
        elif (
            self._request.mode is Mode.EXPORT
            and checker.measure_coverage(alignment).share < MIN_COVERAGE
        ):
            self._check_unoptimized(cases[0])

    def check_cases(
        self, cases: Sequence[VerificationCase], measure_all: bool = False
    ) -> tuple[SubgraphChecker, Alignment] | None:
        """Return the alignment of the first case with activations."""
        compared, report, first = self._compared, self._report, None
        for case in cases:
            if case.activations is None or report.first_mismatch is not None:
                continue
            is_first = not report.stretches
            arguments = compared.baseline, case, measure_all and is_first
            checker, verdict = check_layers(compared.file, self._record, *arguments)
            if (fault := LayerFault.from_verdict(checker, verdict)) and first:
                fault = fault.narrow_layer(*first)
            if is_first or fault:
                self._report_result(checker, verdict, fault)
            first = first or (checker, verdict.alignment)
        return first

    def _test_boundaries(
        self, checker: SubgraphChecker, alignment: Alignment, counter: CoverageCounter
    ) -> LayerFault | None:
        compared, request = self._compared, self._request
        assert compared.source is not None
        file, original = compared.file, compared.original
        inputs = {file.get_input(name): original.get_input(name) for name in file.input_names}
        tester, excluded = (
            BoundaryTester(compared.source, request.provider, counter),
            set[ir.Value](),
        )
        while True:
            pairs = {
                p.file.subgraph.outputs[0]: p
                for p in iterate_pairs(checker, alignment, inputs, excluded)
            }
            faults = (
                find_table_fault(pair, counter)
                or find_channel_fault(pair, request.mode.has_onnx_source)
                for pair in pairs.values()
            )
            fault = next(filter(None, faults), None) or tester.find_fault(pairs.values())
            if fault is None:
                return None
            if not (
                ambiguous := find_ambiguous_matches(
                    pairs[fault.subgraph.outputs[0]], pairs.values()
                )
            ):
                return fault
            excluded |= ambiguous

    def _check_unoptimized(self, case: VerificationCase) -> None:
        """Check the unoptimized graph, which has the layer outputs that the rewrites removed."""
        original, report = self._compared.original, self._report
        record: Record = {v: [(v, None)] for v in list_values(original.graph.model.graph)}
        checker, verdict = check_layers(original, record, self._compared.baseline, case, False)
        coverage = checker.measure_coverage(verdict.alignment)
        if verdict.failure is not None:
            self._report_result(checker, verdict, LayerFault.from_verdict(checker, verdict))
        elif report.coverage is not None and coverage.checked > report.coverage.checked:
            report.notes.append(
                "Optimization removed some layer outputs. In the unoptimized graph, "
                f"{coverage}, and the file was compared with that graph in float64."
            )

    def _report_result(
        self, checker: SubgraphChecker, verdict: Verdict, fault: LayerFault | None
    ) -> None:
        report, mode, alignment = self._report, self._request.mode, verdict.alignment
        checks = {value: checker.check_subgraph(alignment, value) for value in alignment.matches}
        if fault is not None:
            check, report.reproducer = fault.diagnose(alignment.file, mode.has_onnx_source)
            checks[fault.subgraph.outputs[0]] = check
            report.notes += filter(None, [fault.note])
            if (
                mode.is_cnnx_output
                and check.stage is Stage.CONVERSION
                and fault.is_absent_from(checker.baseline)
            ):
                checks = {v: replace(c, stage=Stage.OPTIMIZATION) for v, c in checks.items()}
        report.stretches = list(checks.values())
        report.coverage = checker.measure_coverage(alignment)
        report.notes += checker.collect_notes(alignment)
