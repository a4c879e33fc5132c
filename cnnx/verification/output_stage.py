"""The end-to-end part of a verification: compare the outputs of whole-model executions."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cnnx.messages import format_list, format_option
from cnnx.runtime import Session
from cnnx.source_protocol import ActivationSource
from cnnx.verification.cases import Runner, VerificationCase
from cnnx.verification.compared_graphs import ComparedGraphs
from cnnx.verification.diagnostics.error_patterns import attach_diagnosis
from cnnx.verification.diagnostics.runtime_bisection import NodeBisection, find_lowest_failing_level
from cnnx.verification.layer_stage import MIN_COVERAGE, LayerStage
from cnnx.verification.report.results import Check, Report, Stage, attribute_errors
from cnnx.verification.request import CandidateModel, Mode, Request
from cnnx.verification.tolerance.comparator import Comparator, Outputs

type _Cases = list[VerificationCase]

_ILL_CONDITIONED = (
    "The file is correct in float64, but in float32 it loses far more precision than its source, "
    "in the reference executor too."
)


class OutputStage:
    def __init__(
        self,
        report: Report,
        request: Request,
        compared: ComparedGraphs,
        candidate: CandidateModel,
        session: Session,
    ):
        self._report, self._mode, self._compared = report, request.mode, compared
        self._file, self._candidate, self._session = compared.file, candidate, session
        self._measure_all = request.measure_all

    def run(self, cases: _Cases, layers: LayerStage) -> None:
        measure_all = self._measure_all or cases[0].is_small_model
        if not measure_all and self._report.first_mismatch:
            return  # Checking the outputs would take several times as long, and localize nothing.
        comparator = None if measure_all else self._try_fast_path(cases)
        comparator = comparator or self._check_fully(cases, layers)
        self._report.notes += [*comparator.notes, *self._collect_warnings(comparator, cases)]

    def add_warnings(self, cases: _Cases) -> None:
        """Add only the notes about inconclusive outputs, for cases that another stage checks."""
        self._report.notes += self._collect_warnings(self._create_comparator(cases[:1]), cases)

    def _try_fast_path(self, cases: _Cases) -> Comparator | None:
        """Compare onnxruntime directly with the source, if the layer coverage is high enough."""
        report = self._report
        if report.coverage is None or report.coverage.share < MIN_COVERAGE:
            return None
        comparator = self._create_comparator(cases[:1]).with_reference_outputs(
            _get_expected(cases[:1])
        )
        actual = self._run_cases(self._session.run, cases, Stage.RUNTIME)
        if (checks := comparator.try_fast_path(actual, _get_expected(cases))) is None:
            return None
        names = self._file.output_names.values()
        report.checks += [replace(c, output=name) for c, name in zip(checks, names, strict=True)]
        return comparator

    def _check_fully(self, cases: _Cases, layers: LayerStage) -> Comparator:
        selected = cases if cases[0].is_small_model else cases[:1]
        comparator = self._create_comparator(selected)
        # On a large model the reference is slow, so it runs more cases only to confirm a mismatch.
        if failing := [c for c in cases[len(selected) :] if not self._is_passing(comparator, c)]:
            selected = selected + failing
            comparator = self._create_comparator(selected)
            source = self._compared.source
            assert isinstance(source, ActivationSource)
            capture = source.capture_activations
            with attribute_errors(Stage.CONVERSION):
                layers.check_cases([VerificationCase(c.feeds, *capture(c.feeds)) for c in failing])
        self._check_outputs(comparator, selected)
        return comparator

    def _create_comparator(self, cases: _Cases) -> Comparator:
        graph, names = self._compared.original.graph, self._compared.original.output_names.values()
        values = {value.name: value for value in graph.outputs}
        subgraph = graph.find_subgraph([values[name] for name in names], ())
        feeds = [self._compared.original.get_feeds(case.feeds) for case in cases]
        return self._compared.baseline.create_comparator(feeds, subgraph)

    def _run_cases(self, run: Runner, cases: _Cases, stage: Stage) -> list[Outputs]:
        with attribute_errors(stage):
            results = [run(self._file.get_feeds(case.feeds)) for case in cases]
        return [[arrays[name] for name in self._file.output_names.values()] for arrays in results]

    def _is_passing(self, comparator: Comparator, case: VerificationCase) -> bool:
        (actual,) = self._run_cases(self._session.run, [case], Stage.RUNTIME)
        return comparator.is_within_tolerance(actual, list(case.expected_outputs.values()))

    def _check_outputs(self, comparator: Comparator, cases: _Cases) -> None:
        report, mode = self._report, self._mode
        stage = Stage.RUNTIME if mode is Mode.RUNTIME_ONLY else Stage.CONVERSION
        if not self._compared.has_baseline:
            with attribute_errors(stage):
                float64 = comparator.reference_outputs
        else:
            float64 = self._run_cases(self._file.graph.run, cases, stage)
        if mode.is_cnnx_output:
            self._add_checks(comparator, Stage.OPTIMIZATION, float64, comparator.reference_outputs)
        if mode not in (Mode.RUNTIME_ONLY, Mode.OPTIMIZE):
            self._add_checks(comparator, Stage.CONVERSION, float64, _get_expected(cases))
        actual = self._run_cases(self._session.run, cases, Stage.RUNTIME)
        self._add_checks(comparator, Stage.RUNTIME, actual, float64)
        if (
            (mismatch := report.first_mismatch)
            and mismatch in report.checks
            and mismatch.stage is Stage.RUNTIME
        ):
            index = report.checks.index(mismatch)
            report.checks[index:index] = self._find_cause(mismatch, comparator, cases, float64)

    def _add_checks(
        self, comparator: Comparator, stage: Stage, actual: list[Outputs], expected: list[Outputs]
    ) -> None:
        names = list(self._file.output_names.values())
        for index, check in enumerate(comparator.compare_outputs(stage, actual, expected)):
            check = replace(check, output=names[index])
            if not check.passed and self._report.first_mismatch is None:
                pairs = [(a[index], b[index]) for a, b in zip(actual, expected, strict=True)]
                diagnosed = [attach_diagnosis(check, *pair, channels_first=False) for pair in pairs]
                check = max(diagnosed, key=lambda c: max(c.heat_map.channels) if c.heat_map else 0)
            self._report.checks.append(check)

    def _find_cause(
        self, mismatch: Check, comparator: Comparator, cases: _Cases, expected: list[Outputs]
    ) -> list[Check]:
        """Return at most one check that identifies the cause of the runtime `mismatch`."""
        file, provider = self._file.graph, self._session.provider

        def is_correct(run: Runner) -> bool:
            actual = self._run_cases(run, cases, Stage.RUNTIME)
            checks = comparator.compare_outputs(Stage.RUNTIME, actual, expected)
            return all(check.passed for check in checks)

        if self._compared.has_baseline and not is_correct(lambda x: file.run(x, np.float32)):
            stage = Stage.OPTIMIZATION if self._mode.is_cnnx_output else Stage.CONVERSION
            return [replace(mismatch, stage=stage, pattern=_ILL_CONDITIONED)]
        level = find_lowest_failing_level(self._candidate.file, provider, is_correct)
        bisection = NodeBisection(file, provider, level, self._compared.baseline.seed)
        for case in cases:
            if (fault := bisection.run(self._file.get_feeds(case.feeds))) is not None:
                check, self._report.reproducer = fault
                return [check]
        self._report.notes.append(f"onnxruntime fails at optimization level {level!r} and above.")
        return []

    def _collect_warnings(self, comparator: Comparator, cases: _Cases) -> Iterator[str]:
        report, expected = self._report, _get_expected(cases)
        for index, name in enumerate(self._file.output_names.values()):
            if any((outputs[index] != outputs[index]).any() for outputs in expected):
                yield f"Output {name!r} contains NaN on the test inputs."
            elif comparator.is_output_constant(index, expected):
                effect = "only the layer checks are" if report.stretches else "its check is not"
                yield (
                    f"Output {name!r} is the same for every test input, so {effect} conclusive. "
                    f"Pass real samples with {format_option('data')}, or train the model first."
                )
        if report.coverage is not None and (dead := report.coverage.dead):
            yield f"These layers output only zeros, and count as unchecked: {format_list(dead)}."
        if (
            fallback_ops := self._file.graph.fallback_ops
            | self._compared.original.graph.fallback_ops
        ):
            effect = (
                "are compared only with the source" if self._compared.source else "are not verified"
            )
            yield (
                f"The reference executor does not support {', '.join(sorted(fallback_ops))}. "
                f"onnxruntime computed those nodes instead, so they {effect}."
            )


def _get_expected(cases: _Cases) -> list[Outputs]:
    return [list(case.expected_outputs.values()) for case in cases]
