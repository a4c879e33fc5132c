"""Verify a file against a source that computes in integers, such as an int8 TFLite file.

A rounding difference propagates: LiteRT's own kernels differ by 14 LSB at a softmax. So each layer
continues from the source's integers, wherever the quantization parameters match.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from cnnx.graphs.input_ranges import ValueRange, infer_input_range
from cnnx.graphs.values import get_constant
from cnnx.runtime import Session
from cnnx.source_protocol import QuantizedSource, StatefulSource
from cnnx.state import create_initial_state
from cnnx.verification.cases import CaseRunner, VerificationSuite, create_suite_from_data
from cnnx.verification.compared_graphs import ComparedGraphs
from cnnx.verification.coverage.generation import generate_suite
from cnnx.verification.quantized.substitution import SubstitutionHook, create_lsb_check
from cnnx.verification.report.results import Check, Report, Stage, StageFailure
from cnnx.verification.request import CandidateModel, Mode, Request
from cnnx.verification.state_metadata import check_state_metadata
from cnnx.verification.steady_state import create_steady_state_cases
from cnnx.verification.tolerance.error_metrics import (
    ErrorNorms,
    compute_absolute_error,
    estimate_rounding_noise,
    measure_max_errors,
)
from cnnx.verification.verifier import verify_candidate


def verify_against_quantized_source(candidate: CandidateModel, request: Request) -> Report:
    """Check the runtime, and then the conversion."""
    assert request.source is not None
    report = verify_candidate(
        candidate, replace(request, mode=Mode.RUNTIME_ONLY, source=None, baseline=None)
    )
    if not any(check.problem for check in report.checks):
        try:
            report.checks[:0] = _check_model(report, candidate, request)
        except StageFailure as failure:
            report.checks.insert(0, failure.check)
    report.notes.append(
        "Each layer was checked individually, on LiteRT's quantized inputs. Over the whole model, "
        "rounding differences add up to several quantization steps, as between LiteRT's kernels."
    )
    return report


def _create_suite(
    compared: ComparedGraphs, candidate: CandidateModel, request: Request
) -> VerificationSuite:
    """Return cases that are consecutive calls of the source, if it has state."""
    source = compared.source
    assert source is not None
    if state := source.state if isinstance(source, StatefulSource) else ():
        check_state_metadata(state, compared, Session(candidate.file, request.provider))
    runner = CaseRunner(source.run, None, state, create_initial_state(state, compared.inputs))
    specs = [spec for spec in compared.inputs if spec.name not in runner.state_feeds]
    if request.samples is not None:
        suite = create_suite_from_data(request.samples.match_inputs(specs), specs, runner)
    else:
        ranges = [_infer_range(compared.file.get_input(spec.name)) for spec in specs]
        suite = generate_suite(specs, ranges, runner, request.seed)
    suite.cases += create_steady_state_cases(suite.cases, runner)
    return suite


def _check_model(report: Report, candidate: CandidateModel, request: Request) -> list[Check]:
    """Return the check of the first failing or else the worst layer, then one for each output."""
    model, source = candidate.model, request.source
    assert isinstance(source, QuantizedSource)
    compared = ComparedGraphs.from_request(model, replace(request, baseline=None))
    inputs, outputs = compared.file.input_names, compared.file.output_names
    suite = _create_suite(compared, candidate, request)
    report.basis, reference = suite.input_description, compared.file.graph
    layer_checks: list[Check] = []
    output_checks: dict[str, list[Check]] = {name: [] for name in outputs.values()}
    for case in suite.cases:
        feeds = {inputs[name]: array for name, array in case.feeds.items()}
        activations = source.capture_quantized_activations(case.feeds)
        exact = reference.run(feeds, np.float64, hook := SubstitutionHook(model, activations))
        perturbed = [reference.run(feeds, np.float32, SubstitutionHook(model, activations))]
        if hook.has_unmatched_ties:
            tie_hook = SubstitutionHook(model, activations, reverses_ties=True)
            perturbed.append(reference.run(feeds, np.float64, tie_hook))
            hook.widen_limits(tie_hook)
        layer_checks += hook.checks
        for source_name, name in outputs.items():
            expected = case.expected_outputs[source_name]
            variants = [arrays[name] for arrays in perturbed]
            output_checks[name].append(_check_output(name, exact[name], variants, expected))
    failed = [check for check in layer_checks if not check.passed]
    groups = filter(None, (layer_checks, *output_checks.values()))
    worst = [max(checks, key=_rank_check) for checks in groups]
    return failed[:1] + worst[1:] if failed else worst


def _rank_check(check: Check) -> tuple[bool, float]:
    return not check.passed, check.worst


def _check_output(
    name: str, exact: np.ndarray, perturbed: list[np.ndarray], expected: np.ndarray
) -> Check:
    """Compare `expected` with the file's output in float64; `perturbed` gives the tolerance."""
    if exact.shape != expected.shape:
        problem = f"output {name!r} has shape {list(exact.shape)}, expected {list(expected.shape)}"
        return Check(Stage.CONVERSION, name, name, problem=problem)
    error = ErrorNorms.from_arrays([compute_absolute_error(expected, exact)])
    max_errors = measure_max_errors([exact], [expected])
    if exact.dtype.kind != "f":  # After the substitution, rounding cannot cause a difference.
        return replace(create_lsb_check(name, error, max_errors), limit=0)
    deviation = np.max([compute_absolute_error(y, exact) for y in perturbed], 0)
    noise = estimate_rounding_noise([exact], [deviation])
    relative_noise = noise.divide(ErrorNorms.from_arrays([exact]))[0]
    return Check(Stage.CONVERSION, name, name, relative_noise, *error.divide(noise), *max_errors)


def _infer_range(value: ir.Value) -> ValueRange:
    """Return the range of the QuantizeLinear that consumes `value`, or else the default range."""
    for consumer in value.consumers():
        if consumer.op_type in ("Transpose", "Reshape"):
            return _infer_range(consumer.outputs[0])
        if consumer.op_type == "QuantizeLinear" and len(consumer.inputs) == 3:
            scale, zero_point = map(get_constant, consumer.inputs[1:])
            if scale is not None and zero_point is not None and scale.size == 1:
                bounds, offset = np.iinfo(zero_point.dtype), int(zero_point.item())
                low, high = ((bound - offset) * scale.item() for bound in (bounds.min, bounds.max))
                return ValueRange(round(low, 3), round(high, 3))
    return infer_input_range(value)
