"""Verify a quantized file: the runtime's errors, and the accuracy against the stored tolerances."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from cnnx.data import Samples
from cnnx.errors import CnnxError
from cnnx.graphs.pixel_scale_detection import detect_pixel_scale
from cnnx.graphs.provenance import get_node_layer
from cnnx.graphs.values import get_dims
from cnnx.messages import format_option
from cnnx.metadata_keys import QUANTIZATION_KEY
from cnnx.options import MetricOption
from cnnx.runtime import Session
from cnnx.tensor_spec import Arrays
from cnnx.verification.cases import Runner
from cnnx.verification.quantized import accuracy_metadata, runtime_checks
from cnnx.verification.quantized.accuracy_metadata import AccuracyMetadata, AccuracyTolerance
from cnnx.verification.quantized.metric_choice import create_ambiguity_error, select_metric
from cnnx.verification.quantized.quantizers import find_activation_quantizers
from cnnx.verification.quantized.runtime_checks import MAX_LSB_ERROR
from cnnx.verification.report.results import MAX_ERROR_RATIO, Check, ErrorUnit, Report, Stage

_MAX_USEFUL_LIMIT = 100.0  # An all-zero output has a relative error of 100%.


def has_added_quantization(model: ir.Model, original: ir.Model | None) -> bool:
    return is_quantized(model) and not (original is not None and is_quantized(original))


def is_quantized(model: ir.Model) -> bool:
    return QUANTIZATION_KEY in model.metadata_props or bool(find_activation_quantizers(model))


def check_quantized_model(
    report: Report,
    model: ir.Model,
    session: Session,
    cases: list[Arrays],
    run_source: Runner | None,
    samples: Samples | None,
    metric: MetricOption,
) -> None:
    """Add the checks to `report`. `cases` and `run_source` use the file's tensor names."""
    metadata, data_option = AccuracyMetadata.from_model(model), format_option("data")
    report.checks += check_runtime(model, session, cases)
    if run_source is None:
        return
    if metadata is None and samples is None:
        raise CnnxError(
            "The file is quantized and its source is not, so the comparison needs real samples. "
            f"Pass {data_option}, or omit {format_option('source')} to check only the runtime."
        )
    layers = _get_value_layers(model)

    def add_check(name: str, points: float, limit: float, unit: ErrorUnit) -> None:
        check = Check(Stage.CONVERSION, name, layers[name], limit=limit, unit=unit)
        report.checks.append(replace(check, typical=max(points, 0), worst=max(points, 0)))

    if metadata is not None and metadata.errors:
        random_inputs = metadata.random_inputs
        errors = accuracy_metadata.measure_random_input_errors(random_inputs, run_source, session)
        for name in metadata.errors:
            limit = metadata.get_error_limit(name)
            add_check(name, errors.get(name, np.inf), limit, ErrorUnit.RANDOM_INPUT)
            if limit >= _MAX_USEFUL_LIMIT:
                report.notes.append(f"The check of {name!r} on random inputs is inconclusive.")
    if metadata is not None and metadata.max_drop >= accuracy_metadata.UNLIMITED_DROP:
        report.notes.append("The accuracy was not checked: the file has no accuracy budget.")
    elif samples is None:
        report.notes.append(f"The accuracy was not checked: that requires {data_option}.")
    else:
        tolerances = metadata.tolerances if metadata else _create_tolerances(model, report, metric)
        scale = samples.pixel_scale or detect_pixel_scale(model)
        feeds = samples.replace_pixel_scale(scale).match_inputs(session.inputs)
        configs = {name: tolerance.metric_config for name, tolerance in tolerances.items()}
        for drop in accuracy_metadata.measure_drops(feeds, configs, run_source, session):
            # On few samples, sampling error alone can exceed `max_drop`.
            limit = tolerances[drop.output].max_drop + drop.margin
            add_check(drop.output, drop.points, round(limit, 3), ErrorUnit[drop.metric.name])
            report.notes.append(f"Against the source, the {drop}.")


def check_runtime(model: ir.Model, session: Session, cases: list[Arrays]) -> list[Check]:
    """Return the check of the first failing or else the worst layer, then one for each output."""
    if find_activation_quantizers(model):
        compute_errors = runtime_checks.Int8Comparator(model, session).compute_errors
        limit, unit = MAX_LSB_ERROR, ErrorUnit.LSB
    else:
        compute_errors = runtime_checks.Float16Comparator(model, session).compute_errors
        limit, unit = MAX_ERROR_RATIO, ErrorUnit.FLOAT16_ROUNDING
    norms: dict[str, tuple[float, float, float, float]] = {}
    for feeds in cases:
        for name, error, max_errors in compute_errors(feeds):
            rms = np.sqrt(np.square(error).sum() / max(error.size, 1))
            case_norms = rms, error.max(initial=0), *max_errors
            norms[name] = tuple(np.maximum(norms.get(name, 0), case_norms).tolist())
    layers = _get_value_layers(model)
    checks = {
        name: Check(Stage.RUNTIME, name, layers[name], np.nan, *errors, limit=limit, unit=unit)
        for name, errors in norms.items()
    }
    output_checks = [checks.pop(spec.name) for spec in session.outputs]
    failed = [check for check in checks.values() if not check.passed]
    return (failed or sorted(checks.values(), key=lambda check: -check.worst))[:1] + output_checks


def _get_value_layers(model: ir.Model) -> dict[str, str]:
    layers = {str(value.name): str(value.name) for value in model.graph.outputs}
    nodes = model.graph.all_nodes()
    return layers | {str(v.name): get_node_layer(n) for n in nodes for v in n.outputs}


def _create_tolerances(
    model: ir.Model, report: Report, metric: MetricOption
) -> dict[str, AccuracyTolerance]:
    report.notes.append("The file stores no accuracy budget, so the default of 1 point applies.")
    tolerances = {}
    for output in model.graph.outputs:
        if (config := select_metric(output, (get_dims(output) or ())[1:], metric)) is None:
            raise create_ambiguity_error(str(output.name))
        tolerances[str(output.name)] = AccuracyTolerance(config, 1.0)
    return tolerances
