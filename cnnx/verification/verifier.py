"""Run the source, the reference executor and onnxruntime on the same inputs, and compare them."""

import onnx

from cnnx.errors import ModelLoadError, summarize_error
from cnnx.graphs.input_ranges import infer_input_range, is_loop_control_input
from cnnx.messages import format_list
from cnnx.runtime import Session
from cnnx.source_protocol import ActivationSource, StatefulSource
from cnnx.state import create_initial_state, parse_state
from cnnx.tensor_spec import Arrays
from cnnx.verification.cases import CaseRunner, VerificationSuite, create_suite_from_data
from cnnx.verification.compared_graphs import ComparedGraphs
from cnnx.verification.coverage.generation import create_generation_error, generate_suite
from cnnx.verification.coverage.masks import create_padded_case
from cnnx.verification.io_matching import get_io_specs
from cnnx.verification.layer_stage import LayerStage
from cnnx.verification.lookup_tables import check_tables
from cnnx.verification.output_stage import OutputStage
from cnnx.verification.quantized.verifier import check_quantized_model, has_added_quantization
from cnnx.verification.random_model import FeedPair, check_random_file, fix_draws, has_random_nodes
from cnnx.verification.report.results import Feature, Report, Stage, StageFailure, attribute_errors
from cnnx.verification.request import CandidateModel, Request
from cnnx.verification.state_metadata import check_state_metadata
from cnnx.verification.steady_state import create_steady_state_cases
from cnnx.verification.trained_quantization import (
    check_trained_quantization,
    has_trained_quantization,
)


def verify_candidate(candidate: CandidateModel, request: Request) -> Report:
    report = Report(*get_io_specs(candidate.model))
    if request.mode.has_onnx_source:
        report.source = "ONNX graph"
    try:
        if has_random_nodes(candidate.model, request.baseline):
            session = _load_session(candidate, request)
            feeds = _run_stages(report, *fix_draws(candidate, request))
            check_random_file(report, candidate.model, session, request.source, feeds)
        else:
            _run_stages(report, candidate, request)
    except StageFailure as failure:
        report.checks.append(failure.check)
    report.notes = list(dict.fromkeys(report.notes))
    return report


def _run_stages(report: Report, candidate: CandidateModel, request: Request) -> FeedPair:
    """Return the feeds of the first case."""
    model, session = candidate.model, _load_session(candidate, request)
    compared = ComparedGraphs.from_request(model, request)
    is_quantized = has_added_quantization(model, request.baseline)
    suite = _create_suite(compared, request, session, is_layerwise=not is_quantized)
    candidate.tested_feeds.extend(compared.file.get_feeds(case.feeds) for case in suite.cases)
    report.basis = suite.input_description
    report.notes += [*suite.notes, *session.notes]
    if is_quantized:
        feeds = [compared.file.get_feeds(case.feeds) for case in suite.cases]
        run = (lambda x: _run_source(compared, x)) if compared.source else None
        check_quantized_model(report, model, session, feeds, run, request.samples, request.metric)
    elif has_trained_quantization(compared):
        check_trained_quantization(report, request, compared, session, suite)
        OutputStage(report, request, compared, candidate, session).add_warnings(suite.cases)
    else:
        layers = LayerStage(report, request, compared)
        with attribute_errors(Stage.CONVERSION):
            layers.run(suite.cases, suite.counter)
        OutputStage(report, request, compared, candidate, session).run(suite.cases, layers)
    if request.baseline is not None and model.producer_name == "cnnx":
        report.checks += check_tables(model, request.baseline, suite.counter)
    report.input_coverage = suite.counter.summarize()
    return suite.cases[0].feeds, compared.file.get_feeds(suite.cases[0].feeds)


def _load_session(candidate: CandidateModel, request: Request) -> Session:
    try:
        if request.mode.is_cnnx_output:
            onnx.checker.check_model(candidate.file, full_check=True)
        return Session(candidate.file, request.provider)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        problem = f"the file is not valid ONNX: {summarize_error(error)}"
        raise StageFailure(Stage.CONVERSION, problem) from error
    except ModelLoadError as error:
        raise StageFailure(Stage.RUNTIME, str(error)) from error


def _create_suite(
    compared: ComparedGraphs, request: Request, session: Session, is_layerwise: bool
) -> VerificationSuite:
    source, original = compared.source, compared.original
    if isinstance(source, StatefulSource):
        state = source.state
    else:
        state = parse_state(original.graph.model.metadata_props)
    check_state_metadata(state, compared, session)
    runner = CaseRunner(
        (source or session).run, None, state, create_initial_state(state, compared.inputs)
    )
    if is_layerwise and isinstance(source, ActivationSource):
        runner.capture = source.capture_activations
    inputs = [spec for spec in compared.inputs if spec.name not in runner.state_feeds]
    if request.samples is not None:
        suite = create_suite_from_data(request.samples.match_inputs(inputs), inputs, runner)
    else:
        values = {spec.name: original.get_input(spec.name) for spec in inputs}
        if loop_inputs := [name for name, value in values.items() if is_loop_control_input(value)]:
            reason = f"{format_list(loop_inputs)} may prevent a loop from terminating"
            raise create_generation_error(reason)
        ranges = list(map(infer_input_range, values.values()))
        suite = generate_suite(inputs, ranges, runner, request.seed, compared.graphs)
    if is_layerwise and (
        case := create_padded_case(suite.cases, compared.graphs, runner, request.seed)
    ):
        suite.cases.append(case)
    suite.cases += create_steady_state_cases(suite.cases, runner)
    if state:
        suite.counter.add(Feature.STATE, "calls", len(suite.cases), len(suite.cases))
    return suite


def _run_source(compared: ComparedGraphs, feeds: Arrays) -> Arrays:
    """Run the source, with `feeds` and the result keyed by the file's names."""
    assert compared.source is not None
    outputs = compared.source.run({k: feeds[name] for k, name in compared.file.input_names.items()})
    return {name: outputs[k] for k, name in compared.file.output_names.items()}
