"""`cnnx.verify`: verify an ONNX file from any exporter."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cnnx import sources
from cnnx.api.artifacts import Artifacts
from cnnx.api.backend_process import require_tensorflow_backend
from cnnx.api.output_paths import check_output_paths
from cnnx.data import Data, Samples
from cnnx.data.processing_record import ProcessingRecord
from cnnx.errors import CnnxError, HandlerError, UnsupportedOpsError
from cnnx.file_io import PathLike, read_file_header
from cnnx.garbage_collection import freeze_existing_objects
from cnnx.metadata_keys import PIXEL_SCALE_KEY, SOURCE_KEY
from cnnx.onnx_io.loading import load_model
from cnnx.options import MetricOption, parse_choice
from cnnx.processing.assembly import extract_network
from cnnx.processing.network_samples import convert_samples
from cnnx.processing.options import check_pixel_scale
from cnnx.processing.verification import (
    check_source_steps,
    extract_source_equivalent,
    verify_with_processing,
)
from cnnx.progress import Progress, ProgressEvent, ignore_progress
from cnnx.runtime import check_provider
from cnnx.source_protocol import QuantizedSource
from cnnx.sources import load_options
from cnnx.sources.formats import AlreadyOnnxError
from cnnx.sources.load_options import LoadOptions, SignatureOptions
from cnnx.verification.quantized.quantized_source import verify_against_quantized_source
from cnnx.verification.report.results import Report
from cnnx.verification.request import CandidateModel, Mode, Request
from cnnx.verification.verifier import verify_candidate

if TYPE_CHECKING:
    from cnnx.sources.traced_source import TracedSource


@require_tensorflow_backend("source")
@freeze_existing_objects()
def verify(
    model: PathLike,
    source: object = None,
    data: Data | None = None,
    provider: str = "cpu",
    *,
    inputs: load_options.Names | None = None,
    outputs: load_options.Names | None = None,
    shape: load_options.InputOptions | None = None,
    set: load_options.InputOptions | None = None,
    signature: str | None = None,
    nchw: bool = False,
    call_only: bool = False,
    weights: PathLike | None = None,
    custom_objects: load_options.CustomObjects | None = None,
    trust: bool = False,
    pixel_scale: str | None = None,
    metric: str = "auto",
    seed: int = 0,
    report: PathLike | None = None,
    repro: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> Report:
    """Compare the outputs of `source`, the reference executor and onnxruntime.

    A mismatch returns a report whose `passed` is false; only invalid input raises. `source` may be
    another ONNX file. Without it, only the runtime is verified, not the conversion. The source
    options are those of `export`; a file that cnnx wrote records all but `weights`,
    `custom_objects` and `trust`. `report` is the output path of an HTML report, and `repro` that
    of an ONNX file with the failing subgraph. `metric` is as for `quantize`, and applies to a
    quantized file that records no accuracy tolerance.
    """
    provider = check_provider(provider)
    metric = parse_choice(MetricOption, "metric", metric)
    progress(ProgressEvent("Loading"))
    read_file_header(Path(model))
    candidate = CandidateModel(load_model(model), model)
    samples = None if data is None else Samples.from_data(data)
    metadata = candidate.model.metadata_props
    record = ProcessingRecord.from_metadata(metadata)
    check_pixel_scale(record, pixel_scale)
    if samples:
        network = extract_network(candidate.model, record)
        if scale := pixel_scale or network.metadata_props.get(PIXEL_SCALE_KEY):
            samples = samples.replace_pixel_scale(scale)
        samples = convert_samples(samples, network, record)
    overrides = SignatureOptions.parse(inputs, outputs, shape, set, signature, nchw, call_only)
    options = LoadOptions.from_arguments(source, overrides, weights, custom_objects, trust)
    loaded, detected, baseline, notes = None, None, None, []
    try:
        detected = None if source is None else sources.detect_model(source, options)
    except AlreadyOnnxError:
        if overrides != SignatureOptions() or weights or custom_objects:
            raise CnnxError(f"{source} is an ONNX file. Omit the source options.") from None
        baseline = load_model(source)  # type: ignore[arg-type]
    source_record = ProcessingRecord()
    if baseline is not None and not record.is_empty:
        source_record = ProcessingRecord.from_metadata(baseline.metadata_props)
        baseline = extract_source_equivalent(baseline)
    artifacts = Artifacts(report, repro)
    files = detected.list_files() if detected else [source]
    check_output_paths(artifacts.list_outputs(), model, files, custom_objects, data)
    if source is not None and baseline is None:
        options = replace(options, overrides=overrides.merge_metadata(metadata))
        options = replace(options, description=metadata.get(SOURCE_KEY))
        loaded = sources.load_source(source, samples, options, detected)
        progress(ProgressEvent("Translating"))
        from cnnx.translate import translate_source  # It imports TensorFlow.

        try:
            baseline = translate_source(loaded).model
        except UnsupportedOpsError, HandlerError:
            notes.append("Translation failed, so the rounding error is estimated on the file.")

    progress(ProgressEvent("Verifying"))
    mode = Mode.COMPARE_SOURCE if loaded else Mode.COMPARE_ONNX if baseline else Mode.RUNTIME_ONLY
    request = Request(mode, loaded, baseline, samples, seed, provider, report is not None, metric)
    verify_network = partial(verify_candidate, request=request)
    if loaded:
        verify_network = partial(verify_against_source, request=request, source=loaded, notes=notes)
    result = verify_with_processing(candidate, verify_network, provider, seed)
    result.checks += check_source_steps(record, source_record)
    result.path = str(model)
    return artifacts.write(result)


def verify_against_source(
    candidate: CandidateModel, request: Request, source: TracedSource, notes: list[str]
) -> Report:
    if isinstance(source, QuantizedSource):
        report = verify_against_quantized_source(candidate, request)
    else:
        report = verify_candidate(candidate, request)
    report.source = source.description
    report.notes[:0] = source.collect_notes() + notes
    return report
