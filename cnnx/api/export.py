"""`cnnx.export`: load, translate, optimize, verify and write a model."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from cnnx import sources
from cnnx.api.artifacts import Artifacts
from cnnx.api.backend_process import require_tensorflow_backend
from cnnx.api.cut_suggestion import add_cut_suggestion
from cnnx.api.output_paths import OutputFormat, check_output_paths
from cnnx.api.target_files import finalize_for_target
from cnnx.api.verified_write import write_verified_model
from cnnx.api.verify import verify_against_source
from cnnx.data import Data, PixelScale, Samples
from cnnx.data.batch_iterables import MAX_EXAMPLE_SAMPLES
from cnnx.data.processing_record import ProcessingRecord
from cnnx.errors import CnnxError, UnsupportedOpsError
from cnnx.file_io import PathLike
from cnnx.garbage_collection import freeze_existing_objects
from cnnx.graphs import OPSET
from cnnx.graphs.equal_axes import unify_output_axes
from cnnx.graphs.origins import mark_origins
from cnnx.graphs.pixel_scale_detection import detect_pixel_scale
from cnnx.messages import format_option
from cnnx.metadata_keys import PIXEL_SCALE_KEY, SOURCE_KEY
from cnnx.passes.convert_opset import check_opset, convert_opset
from cnnx.passes.finalize_names import finalize_model
from cnnx.processing.assembly import add_processing
from cnnx.processing.network_samples import convert_samples
from cnnx.processing.options import Classes, ProcessingOptions, Renames
from cnnx.processing.scale_folding import fold_pixel_scale
from cnnx.processing.verification import verify_with_processing
from cnnx.progress import Progress, ProgressEvent, ignore_progress
from cnnx.runtime.output_ranks import declare_output_ranks
from cnnx.runtime.providers import select_provider
from cnnx.source_protocol import TENSOR_MAP_KEY, QuantizedSource
from cnnx.sources import load_options
from cnnx.sources.formats import DetectedModel, ModelFormat
from cnnx.sources.load_options import LoadOptions, SignatureOptions
from cnnx.targets import X86, get_target
from cnnx.tuning.tuning_stage import TuningTarget
from cnnx.verification.report.results import Report, VerificationError
from cnnx.verification.request import Mode, Request

if TYPE_CHECKING:
    from cnnx.sources.traced_source import TracedSource
    from cnnx.translate import Translation


@require_tensorflow_backend("source", reads_all_samples=False)
@freeze_existing_objects()
def export(
    source: object,
    output: PathLike | None = None,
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
    opset: int = OPSET,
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
    target: str = "x86",
    optimize: bool = True,
    tune: bool = False,
    threads: int | None = None,
    batch: int | None = None,
    report: PathLike | None = None,
    repro: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> Report:
    """Write `source` as a verified ONNX file, or raise a `CnnxError` and write nothing.

    `source` is a Keras model, a `tf.function`, or the path of any TensorFlow model file.
    `inputs` and `outputs` name the tensors or layers that bound the exported subgraph. `shape` and
    `set` map an input name to its shape, such as `("N", 224, 224, 3)`, and to a constant value.
    `trust` allows the file to execute code. The export of a Keras model matches its `predict`, or
    `model(x)` with `call_only`. Verification uses the samples in `data`, or else inputs generated
    from `seed`. `target` is "x86", "cuda", "web" or "portable": the runtime to optimize for.
    `tune` also benchmarks the machine-dependent rewrites, for `threads` and `batch`.
    `report` and `repro` are as for `verify`, and are written even if verification fails.

    With `image_input`, the file takes uint8 images of any size, and applies `pixel_scale`. `resize`
    is "stretch" (the default), "center-crop" or "letterbox", and `interpolation` is "antialiased"
    (the default), "bilinear" or "nearest". `softmax` makes the scores probabilities, if they are
    not. `top` replaces them with the outputs `scores` and `indices`. `classes`, a file or a list of
    names, adds the output `labels`. `rename` maps names of inputs and outputs to new names.
    """
    overrides = SignatureOptions.parse(inputs, outputs, shape, set, signature, nchw, call_only)
    options = LoadOptions.from_arguments(source, overrides, weights, custom_objects, trust)
    check_opset(opset)
    deployment_target = get_target(target)
    processing = ProcessingOptions.parse(
        image_input, resize, interpolation, softmax, top, classes, rename
    )
    tuning = TuningTarget.from_options(tune, threads, batch, deployment_target)
    if not optimize and (tuning or deployment_target is not X86):
        option = format_option("tune") if tuning else format_option("target", target)
        raise CnnxError(f"{option} conflicts with {format_option('optimize', False)}.")
    if pixel_scale:
        PixelScale.parse(pixel_scale)
    detected = sources.detect_model(source, options)
    destination = Path(output) if output is not None else _get_default_output(source, detected)
    artifacts = Artifacts(report, repro)
    output_paths = [(destination, OutputFormat.ONNX), *artifacts.list_outputs()]
    check_output_paths(
        output_paths, detected and detected.list_files(), custom_objects, data, classes
    )
    samples = None if data is None else Samples.from_data(data, MAX_EXAMPLE_SAMPLES)

    progress(ProgressEvent("Loading"))
    load = partial(sources.load_source, source, samples, detected=detected)
    loaded = load(options)
    progress(ProgressEvent("Translating"))
    translation = _translate_model(loaded, options, load)
    baseline, notes = translation.model, list(translation.notes)
    metadata = {SOURCE_KEY: loaded.description} | overrides.to_metadata()
    if scale := pixel_scale or detect_pixel_scale(baseline):
        metadata[PIXEL_SCALE_KEY] = str(scale)
        samples = samples and samples.replace_pixel_scale(scale)
    record = processing.create_record(baseline, scale, ProcessingRecord(), opset)
    samples = samples and convert_samples(samples, baseline, record)
    mark_origins(baseline, baseline.graph.meta[TENSOR_MAP_KEY].values())
    model = baseline if optimize and record.image is None else baseline.clone()  # Passes copy it.
    if optimize:
        progress(ProgressEvent("Optimizing"))
        record = fold_pixel_scale(model, record)
        is_quantized = isinstance(loaded, QuantizedSource)
        model = deployment_target.optimize(model, is_quantized=is_quantized, legalize=False)
    if tuning:
        model, note = tuning.tune_model(model, progress)
        notes.append(note)
    deployment_target.guard_kernels(model)

    def finalize_file(model: ir.Model) -> None:
        if opset != OPSET:
            unify_output_axes(model)  # It requires the default opset.
            convert_opset(model, opset)
        finalize_model(model, [spec.name for spec in loaded.outputs], metadata)

    model = finalize_for_target(model, deployment_target, finalize_file)
    notes += declare_output_ranks(model)
    provider = select_provider(deployment_target.provider)
    notes += deployment_target.list_notes(model, provider)
    request = Request(Mode.EXPORT, loaded, baseline, samples, seed, provider, report is not None)
    verify_network = partial(verify_against_source, request=request, source=loaded, notes=notes)
    verify = partial(
        verify_with_processing, verify_network=verify_network, provider=provider, seed=seed
    )
    model = add_processing(model, record)
    try:
        return artifacts.write(write_verified_model(model, destination, verify, progress))
    except VerificationError as error:
        artifacts.write(error.report)
        raise


def _translate_model(
    loaded: TracedSource, options: LoadOptions, load: Callable[[LoadOptions], TracedSource]
) -> Translation:
    from cnnx.translate import translate_source  # It imports TensorFlow.

    try:
        return translate_source(loaded)
    except UnsupportedOpsError as error:
        if advice := loaded.call_only_advice:
            raise UnsupportedOpsError(error.layers_by_op, error.reasons, advice=advice) from None
        raise add_cut_suggestion(error, options, load) from None
    except CnnxError as error:
        if not loaded.call_only_advice:
            raise
        raise CnnxError(f"{error}\n{loaded.call_only_advice}") from None


def _get_default_output(source: object, detected: DetectedModel | None) -> Path:
    """Return a path in the working directory, since the source's directory may be read-only."""
    if detected is None or not isinstance(source, (str, os.PathLike)):
        raise CnnxError("An in-memory model has no file name. Specify the output path.")
    file = detected.path.resolve()
    if detected.format is ModelFormat.SAVED_MODEL or file.name == "config.json":
        return Path(f"{file.parent.name}.onnx")
    return Path(f"{detected.path.stem.removesuffix('.ckpt')}.onnx")
