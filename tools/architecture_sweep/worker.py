"""Export the models of one library: `worker RESULTS_PATH LIBRARY ARCHITECTURE:VARIANT...`."""

import faulthandler
import sys
import tempfile
import time
import traceback
from itertools import groupby
from pathlib import Path

import tensorflow as tf

import cnnx
from cnnx.errors import summarize_error
from tools.architecture_sweep import calibration
from tools.architecture_sweep.comparison import compare_unverified_export
from tools.architecture_sweep.libraries import load_library
from tools.architecture_sweep.results import Outcome, Result, Run, Variant, append_result
from tools.cases.compare import TOLERANCE

_TIMEOUT_SECONDS = 600


def measure_export(model, path: Path) -> Result:
    """Export `model` to `path` with the default options, and classify the outcome."""
    result, report = Result(Outcome.VERIFIED, len(calibration.list_batch_norms(model))), None
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    try:
        report = cnnx.export(model, path)
    except cnnx.VerificationError as error:
        report, result.outcome, result.message = (
            error.report,
            Outcome.MISMATCH,
            error.report.verdict,
        )
    except cnnx.CnnxError as error:
        result.outcome, result.message = Outcome.REJECTED, str(error)
    except Exception as error:
        traceback.print_exc()
        result.outcome, result.message = Outcome.CRASHED, _format_error(error)
    result.seconds = round(time.perf_counter() - start_time, 1)
    result.cpu_seconds = round(time.process_time() - start_cpu_time, 1)
    if report and report.coverage:
        result.checked_layer_count = report.coverage.checked
        result.layer_count = report.coverage.layers
    if result.outcome is Outcome.MISMATCH:
        _classify_failure(model, path, result)
    return result


def _classify_failure(model, path: Path, result: Result) -> None:
    try:
        comparison = compare_unverified_export(model, path)
    except Exception as error:
        result.message += f" The comparison failed too: {_format_error(error)}"
        return
    result.relative_error, result.input_sensitivity = (f"{value:.1e}" for value in comparison)
    if comparison.relative_error <= TOLERANCE:
        result.outcome = Outcome.FALSE_POSITIVE


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {summarize_error(error)}"


def _run_architecture(runs: list[Run], results_path: Path) -> None:
    """Run the variants in `runs` on one model, so the default variant must come first."""
    model = None
    for run in runs:
        faulthandler.dump_traceback_later(_TIMEOUT_SECONDS, exit=True)
        try:
            if model is None:
                tf.keras.backend.clear_session()
                tf.keras.utils.set_random_seed(0)
                model = load_library(run.library).ARCHITECTURES[run.architecture]()
            if run.variant == Variant.CALIBRATED:
                calibration.calibrate_weights(model)
        except Exception as error:
            traceback.print_exc(limit=-3)
            result = Result(Outcome.NOT_BUILT, message=_format_error(error))
        else:
            with tempfile.TemporaryDirectory() as directory:
                result = measure_export(model, Path(directory, "model.onnx"))
        append_result(results_path, run, result)


def main() -> None:
    results_path, library, *arguments = sys.argv[1:]
    runs = [Run(library, *argument.split(":")) for argument in arguments]
    for _, variants in groupby(runs, lambda run: run.architecture):
        _run_architecture(list(variants), Path(results_path))


if __name__ == "__main__":
    main()
