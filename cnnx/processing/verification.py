"""Verify a file that may have processing steps: first its network, and then the steps."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from cnnx.data.processing_record import ProcessingRecord
from cnnx.errors import summarize_error
from cnnx.onnx_io.serialization import serialize_model
from cnnx.onnx_io.staged_model import StagedModel
from cnnx.options import Provider
from cnnx.processing.assembly import extract_network, extract_preprocessing
from cnnx.processing.preprocessing import get_image_value, get_layout
from cnnx.processing.scale_folding import insert_inverse_scale
from cnnx.processing.step_checks import PreprocessingChecker, check_outputs
from cnnx.runtime import Session
from cnnx.tensor_spec import Arrays
from cnnx.verification.io_matching import get_io_specs
from cnnx.verification.random_model import has_random_nodes
from cnnx.verification.report.results import Check, Report, Stage, StageFailure, attribute_errors
from cnnx.verification.request import CandidateModel

_MAX_CASE_COUNT = 3


def extract_source_equivalent(model: ir.Model) -> ir.Model:
    """Return the network of `model`, with the inputs and outputs of its source."""
    record = ProcessingRecord.from_metadata(model.metadata_props)
    network = extract_network(model, record)
    insert_inverse_scale(network, record)
    return network


@contextmanager
def stage_candidate(model: ir.Model) -> Iterator[CandidateModel]:
    """Serialize `model`, in a temporary directory if it exceeds 2 GiB."""
    with (
        tempfile.TemporaryDirectory(prefix="cnnx-") as directory,
        StagedModel(model, Path(directory, "network.onnx")) as staged,
    ):
        yield CandidateModel(model, staged.file)


def verify_with_processing(
    candidate: CandidateModel,
    verify_network: Callable[[CandidateModel], Report],
    provider: Provider = Provider.CPU,
    seed: int = 0,
    *,
    inverts_scale: bool = True,
) -> Report:
    """Pass the file's network to `verify_network`, and add the steps' checks to its report."""
    record = ProcessingRecord.from_metadata(candidate.model.metadata_props)
    if record.is_empty:
        return verify_network(candidate)
    model = extract_network(candidate.model, record)
    if inverts_scale:
        insert_inverse_scale(model, record)
    with stage_candidate(model) as network:
        report = verify_network(network)
    report.inputs, report.outputs = get_io_specs(candidate.model)
    if report.passed:
        try:
            with attribute_errors(Stage.POSTPROCESSING):
                _check_steps(report, candidate, record, network.tested_feeds, provider, seed)
        except StageFailure as failure:
            report.checks.append(failure.check)
    return report


def _check_steps(
    report: Report,
    candidate: CandidateModel,
    record: ProcessingRecord,
    cases: list[Arrays],
    provider: Provider,
    seed: int,
) -> None:
    """Run the file as it is deployed, on the shapes of the network's `cases`."""
    try:
        onnx.checker.check_model(candidate.file, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        problem = f"the file is not valid ONNX: {summarize_error(error)}"
        raise StageFailure(Stage.CONVERSION, problem) from error
    network, checker = extract_network(candidate.model, record), None
    if record.image is not None:
        x = get_image_value(network, record)
        with attribute_errors(Stage.PREPROCESSING):
            preprocessing = Session(
                serialize_model(extract_preprocessing(candidate.model)), provider
            )
        checker = PreprocessingChecker(preprocessing, record.image, get_layout(x))
        check, sizes = checker.check_sizes([feeds[str(x.name)].shape for feeds in cases], seed)
        report.checks.append(check)
        report.basis += f"; preprocessing on images of {sizes}"
        if not check.passed:
            return
    session = Session(candidate.file, provider)
    with stage_candidate(network) as staged:
        network_session = Session(staged.file, provider)
    if is_random := has_random_nodes(network):
        report.notes.append(
            "The network is random, so only the file's output shapes were compared."
        )
    worst: dict[str, Check] = {}
    for index, feeds in enumerate(cases[:_MAX_CASE_COUNT]):
        file_feeds = {record.get_file_name(name): array for name, array in feeds.items()}
        if checker is not None:
            # An equal factor on both axes gives the network a size that it is known to accept.
            factor = 2 if checker.step.is_resized and index != 1 else 1
            images = checker.generate_images(feeds[str(x.name)].shape, (factor, factor), seed)
            file_feeds[checker.step.name] = images
            feeds = feeds | {str(x.name): checker.run(images)}
        for check in check_outputs(session.run(file_feeds), network_session.run(feeds), record):
            if is_random and not check.problem:
                check = replace(check, typical=0, worst=0)
            worst[check.output] = max(check, worst.get(check.output, check), key=lambda c: c.error)
    report.checks += worst.values()


def check_source_steps(record: ProcessingRecord, source_record: ProcessingRecord) -> list[Check]:
    """Return a failed check for each step of an ONNX source that the file lacks or changes."""
    checks = []
    steps, source_steps = _list_steps(record), _list_steps(source_record)
    for name, expected in source_steps.items():
        if expected and (actual := steps.get(name)) != expected:
            problem = f"its {name} is {actual!s:.60}, and the source's is {expected!s:.60}"
            checks.append(Check(Stage.CONVERSION, "", "", problem=problem))
    return checks


def _list_steps(record: ProcessingRecord) -> dict[str, object]:
    steps = {name: getattr(record, name) for name in ("softmax", "top", "classes")}
    image_fields = ("resize", "interpolation", "pixel_scale") if record.image else ()
    return steps | {name: getattr(record.image, name) for name in image_fields}
