"""`cnnx.optimize`: optimize an ONNX file from any exporter, and verify it against the original."""

from functools import partial
from pathlib import Path

from cnnx.api.output_paths import OutputFormat, check_output_paths
from cnnx.api.target_files import finalize_for_target, undo_expansion
from cnnx.api.verified_write import write_verified_model
from cnnx.data import Data, PixelScale, Samples
from cnnx.data.batch_iterables import MAX_EXAMPLE_SAMPLES
from cnnx.data.processing_record import ProcessingRecord
from cnnx.file_io import PathLike, read_file_header
from cnnx.graphs.origins import mark_origins
from cnnx.graphs.pixel_scale_detection import detect_pixel_scale
from cnnx.metadata_keys import CUDA_OPTIONS_KEY, PIXEL_SCALE_KEY
from cnnx.onnx_io.loading import load_model
from cnnx.options import TargetName
from cnnx.passes.canonicalize_model import canonicalize_onnx
from cnnx.passes.finalize_names import finalize_model
from cnnx.processing.assembly import add_processing
from cnnx.processing.network_samples import convert_samples
from cnnx.processing.options import Classes, ProcessingOptions, Renames, check_pixel_scale
from cnnx.processing.scale_folding import fold_pixel_scale
from cnnx.processing.verification import extract_source_equivalent, verify_with_processing
from cnnx.progress import Progress, ProgressEvent, ignore_progress
from cnnx.runtime.providers import select_provider
from cnnx.targets import get_file_target, get_target
from cnnx.tuning.tuning_stage import TuningTarget
from cnnx.verification.quantized.verifier import is_quantized
from cnnx.verification.report.results import Report
from cnnx.verification.request import CandidateModel, Mode, Request
from cnnx.verification.verifier import verify_candidate


def optimize(
    model: PathLike,
    output: PathLike,
    tune: bool = False,
    *,
    target: str | None = None,
    threads: int | None = None,
    batch: int | None = None,
    data: Data | None = None,
    pixel_scale: str | None = None,
    image_input: bool = False,
    resize: str | None = None,
    interpolation: str | None = None,
    softmax: bool = False,
    top: int | None = None,
    classes: Classes | None = None,
    rename: Renames | None = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Report:
    """Write an optimized, verified equivalent of `model`, or raise and write nothing.

    `target` is as for `export`; the default is the target that `model` records, or else "x86".
    `tune` also benchmarks the machine-dependent rewrites, for `threads` and `batch`.
    Verification uses the samples in `data`, or else inputs generated from `seed`. The options from
    `image_input` to `rename` are those of `export`. They extend the steps that `model` has.
    """
    processing = ProcessingOptions.parse(
        image_input, resize, interpolation, softmax, top, classes, rename
    )
    if pixel_scale:
        PixelScale.parse(pixel_scale)
    read_file_header(Path(model))
    check_output_paths([(output, OutputFormat.ONNX)], model, data, classes)
    samples = None if data is None else Samples.from_data(data, MAX_EXAMPLE_SAMPLES)

    progress(ProgressEvent("Loading"))
    loaded = load_model(model)
    deployment_target = get_target(target) if target else get_file_target(loaded.metadata_props)
    tuning = TuningTarget.from_options(tune, threads, batch, deployment_target)
    existing = ProcessingRecord.from_metadata(loaded.metadata_props)
    check_pixel_scale(existing, pixel_scale)
    original = extract_source_equivalent(loaded)
    metadata, notes = {}, []
    if scale := pixel_scale or detect_pixel_scale(original):
        metadata[PIXEL_SCALE_KEY] = scale
        samples = samples and samples.replace_pixel_scale(scale)
    progress(ProgressEvent("Optimizing"))
    mark_origins(original)
    direct = undo_expansion(loaded)
    optimized = canonicalize_onnx(
        original if direct is loaded else extract_source_equivalent(direct)
    )
    if deployment_target.name is not TargetName.CUDA:
        optimized.metadata_props.pop(CUDA_OPTIONS_KEY, None)
    record = processing.create_record(optimized, scale, existing, optimized.opset_imports[""])
    samples = samples and convert_samples(samples, optimized, record)
    record = fold_pixel_scale(optimized, record)
    optimized = deployment_target.optimize(optimized, is_quantized=is_quantized(original))
    if tuning:
        optimized, note = tuning.tune_model(optimized, progress)
        notes.append(note)
    output_names = [str(value.name) for value in original.graph.outputs]
    finalize_file = partial(finalize_model, output_names=output_names, metadata=metadata)
    optimized = finalize_for_target(optimized, deployment_target, finalize_file)
    provider = select_provider(deployment_target.provider)
    notes += deployment_target.list_notes(optimized, provider)

    def verify_network(file: CandidateModel) -> Report:
        report = verify_candidate(
            file, Request(Mode.OPTIMIZE, None, original, samples, seed, provider)
        )
        report.notes[:0] = notes
        return report

    verify = partial(
        verify_with_processing, verify_network=verify_network, provider=provider, seed=seed
    )
    return write_verified_model(add_processing(optimized, record), Path(output), verify, progress)
