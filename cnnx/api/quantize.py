"""`cnnx.quantize`: validate the options, quantize the model, verify it and write it."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from cnnx.api.output_paths import OutputFormat, check_output_paths
from cnnx.api.target_files import undo_expansion
from cnnx.api.verified_write import write_verified_model
from cnnx.data import Data, Samples
from cnnx.data.class_names import load_class_names
from cnnx.data.labels import Labels, load_labels
from cnnx.data.processing_record import ProcessingRecord
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike, read_file_header
from cnnx.graphs.pixel_scale_detection import detect_pixel_scale
from cnnx.messages import format_option
from cnnx.metadata_keys import CUDA_OPTIONS_KEY, PIXEL_SCALE_KEY, TUNED_FOR_KEY, TUNED_KEY
from cnnx.onnx_io.loading import load_model
from cnnx.onnx_io.serialization import serialize_model
from cnnx.onnx_io.staged_model import MAX_INLINE_BYTES
from cnnx.options import MetricOption, Precision, Provider, check_range, parse_choice
from cnnx.processing.assembly import extract_network
from cnnx.processing.network_samples import match_network_inputs
from cnnx.processing.options import check_pixel_scale
from cnnx.processing.quantized_files import restore_processing, verify_quantized_file
from cnnx.progress import Progress, ProgressEvent, ignore_progress
from cnnx.quantization.evaluation import Evaluator
from cnnx.quantization.parameter_selection import MAX_INT8_WEIGHT
from cnnx.quantization.quantizer import Quantizer, get_stored_size
from cnnx.quantization.report import QuantizationReport
from cnnx.runtime import Session
from cnnx.runtime.providers import select_provider
from cnnx.state import parse_state
from cnnx.targets import CUDA, Target, get_file_target, get_target
from cnnx.targets.target import MAX_UNSATURATED_WEIGHT
from cnnx.tensor_spec import Arrays
from cnnx.verification.quantized import verifier
from cnnx.verification.random_model import has_random_nodes
from cnnx.verification.report.results import Report, Stage, VerificationError
from cnnx.verification.request import CandidateModel


def quantize(
    model: PathLike,
    output: PathLike,
    data: Data | None = None,
    labels: Data | None = None,
    max_drop: float = 1.0,
    *,
    classes: PathLike | Sequence[str] | None = None,
    to: str = "int8",
    target: str | None = None,
    allow_slower: bool = False,
    metric: str = "auto",
    full_range: bool = False,
    pixel_scale: str | None = None,
    threads: int | None = None,
    batch: int = 1,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> QuantizationReport:
    """Write `model` in int8 or fp16, losing at most `max_drop` points on held-out samples.

    Raise `BudgetError` and write nothing if no model is both within the budget and faster.
    `allow_slower` disables the latency check, and `max_drop=100` the accuracy check. `metric`
    applies to outputs without labels: use "top1" for logits and "relative" for a multi-value
    regression. `full_range` uses 8-bit weights, which can saturate on x86 CPUs without VNNI.
    Latency is measured with `threads` and `batch`. `labels` and `classes` are as for `evaluate`,
    but class subdirectories count only as `labels`. Such a directory, or a CSV file of file names
    and labels, is also the default of `data`. `target` is as for `optimize`.
    """
    check_range("max_drop", max_drop, 0, 100)
    check_range("batch", batch, 1, 4096)
    to, metric = parse_choice(Precision, "to", to), parse_choice(MetricOption, "metric", metric)
    if full_range and to is not Precision.INT8:
        raise CnnxError(f"{format_option('full_range', True)} applies only to int8, not to {to}.")
    check_output_paths([(output, OutputFormat.ONNX)], model, labels, data, classes)
    if data is None and not isinstance(labels, (str, os.PathLike)):
        raise CnnxError(f"Quantization needs samples. Pass {format_option('data')}.")

    progress(ProgressEvent("Loading"))
    read_file_header(Path(model))
    original = load_model(model)
    _check_model(original, Path(model))
    deployment_target = get_target(target) if target else get_file_target(original.metadata_props)
    record = ProcessingRecord.from_metadata(original.metadata_props)
    check_pixel_scale(record, pixel_scale)
    source_file = (
        Path(model) if record.is_empty else serialize_model(extract_network(original, record))
    )
    original = extract_network(undo_expansion(original), record)
    if record.scores_output and len(original.graph.outputs) == 1 and metric is MetricOption.AUTO:
        metric = MetricOption.TOP1
    session = Session(source_file, threads=threads)
    if scale := pixel_scale or detect_pixel_scale(original):
        original.metadata_props[PIXEL_SCALE_KEY] = scale
    for key in (TUNED_FOR_KEY, CUDA_OPTIONS_KEY):
        original.metadata_props.pop(key, None)
    samples, loaded_labels = _load_samples(
        data, labels, load_class_names(classes) or record.classes
    )
    feeds = match_network_inputs(samples.replace_pixel_scale(scale), original, record)
    feeds = replace(feeds, check_shapes=session.check_shapes)
    evaluator = Evaluator(session, feeds, loaded_labels, threads, labels is not None)
    report = QuantizationReport(to, max_drop)
    provider = select_provider(Provider.CUDA if to is Precision.FP16 else Provider.CPU)
    quantizer = Quantizer(
        original, source_file, deployment_target, provider, evaluator, report, threads, progress
    )
    max_weight = MAX_INT8_WEIGHT if full_range else MAX_UNSATURATED_WEIGHT
    quantized, test_feeds = quantizer.run(metric, seed, max_weight, batch, allow_slower)
    verify = partial(_verify_runtime, provider, test_feeds, full_range)
    verify = partial(verify_quantized_file, verify, test_feeds)
    write_verified_model(
        restore_processing(quantized, original, record), Path(output), verify, progress
    )
    report.notes += [
        *feeds.notes,
        *(loaded_labels.notes if loaded_labels else ()),
        *_generate_notes(report, deployment_target, full_range),
    ]
    report.path = str(output)
    return report


def _load_samples(
    data: Data | None, labels: Data | None, class_names: Sequence[str] | None
) -> tuple[Samples, Labels | None]:
    if data is not None:
        return load_labels(Samples.from_data(data), labels, class_names)
    samples = Samples.from_data(labels)  # type: ignore[arg-type]
    if not samples.image_paths:
        raise CnnxError(f"{labels} holds or lists no images. Pass {format_option('data')}.")
    return load_labels(samples, None if samples.file_table else labels, class_names)


def _check_model(model: ir.Model, path: Path) -> None:
    if has_random_nodes(model):
        raise CnnxError(
            f"{path} draws random numbers, so the error of quantization cannot be measured. "
            "Export the layers before and after the sampling separately, and quantize those."
        )
    if verifier.is_quantized(model):
        raise CnnxError(f"{path} is already quantized. Pass the original float model.")
    if parse_state(model.metadata_props):
        raise CnnxError(
            f"{path} carries state between calls, so its rounding errors accumulate, and accuracy "
            "on separate samples would not bound them. No file was written.\n"
            "Deploy the float model."
        )
    if TUNED_KEY in model.metadata_props:
        tune = format_option("tune", True)
        raise CnnxError(f"{path} is tuned for float32. Quantize a model created without {tune}.")
    if (size := get_stored_size(path, model)) > MAX_INLINE_BYTES:
        raise CnnxError(
            f"{path} is {size / 2**30:.1f} GiB, above the quantization limit of 2 GiB. Export "
            f"subgraphs with {format_option('inputs')} and {format_option('outputs')}."
        )


def _verify_runtime(
    provider: Provider, feeds: Arrays, full_range: bool, candidate: CandidateModel
) -> Report:
    onnx.checker.check_model(candidate.file, full_check=True)
    model, session = candidate.model, Session(candidate.file, provider)
    checks = verifier.check_runtime(model, session, [feeds])
    report = Report(session.inputs, session.outputs, checks)
    if full_range and (mismatch := report.first_mismatch) and mismatch.stage is Stage.RUNTIME:
        quantizers = (node for node in model.graph if node.op_type == "QuantizeLinear")
        if any(node.outputs[0].name == mismatch.output for node in quantizers):
            raise VerificationError(report, _format_saturation_warning() + " Omit that option.")
    return report


def _format_saturation_warning() -> str:
    return f"With {format_option('full_range', True)}, sums can saturate on x86 CPUs without VNNI."


def _generate_notes(report: QuantizationReport, target: Target, full_range: bool) -> Iterator[str]:
    if not report.has_budget:
        yield "The accuracy budget is disabled, so no samples were held out for these scores."
    elif not report.has_enough_samples:
        drop = max(report.drops, key=lambda drop: drop.ceiling)
        bound = f": the drop may be {drop.ceiling:.2f} points" if drop.ceiling < math.inf else ""
        budget = f"a budget of {report.max_drop:g}{bound}"
        yield f"{drop.samples:,} held-out samples are too few to confirm {budget}. Pass more."
    if report.to is Precision.INT8 and target is CUDA:
        yield f"CUDA computes int8 layers in float. For speed, use {format_option('to', 'fp16')}."
    elif report.to is Precision.INT8 and report.latency is None:
        yield f"Latency was not measured, since the target {target.name} has other kernels."
    elif report.latency is None:
        yield (
            "Float16 rounding was simulated on the CPU, and latency was not measured. "
            f"On the GPU, run verify and bench with {format_option('provider', 'cuda')}."
        )
    if full_range:
        yield _format_saturation_warning()
