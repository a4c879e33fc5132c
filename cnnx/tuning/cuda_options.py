"""Select the fastest options of the CUDA provider on this GPU, and record them in the model."""

import json

import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.graphs.gpu_traits import GpuTraits
from cnnx.metadata_keys import CUDA_OPTIONS_KEY, TUNED_FOR_KEY
from cnnx.onnx_io.serialization import serialize_model
from cnnx.progress import Progress, ProgressEvent
from cnnx.runtime import Session
from cnnx.runtime.cuda_graphs import are_outputs_close
from cnnx.runtime.latency import BoundCall, LatencyBenchmark, compare_latency
from cnnx.runtime.provider_options import list_tunable_options
from cnnx.tensor_spec import Arrays


def tune_cuda_options(
    model: ir.Model, benchmark: LatencyBenchmark, description: str, progress: Progress
) -> str:
    """Return a summary note. An option set that fails, or changes the outputs, is skipped."""

    def bind_options(options: dict[str, str]) -> tuple[BoundCall, Arrays]:
        model.metadata_props[CUDA_OPTIONS_KEY] = json.dumps(options)
        session = Session(serialize_model(model), benchmark.provider, benchmark.threads)
        return session.bind(benchmark.feeds), session.run(benchmark.feeds)

    best, *candidates = list_tunable_options()
    default_call, expected = bind_options(best)
    best_call, is_float16 = default_call, GpuTraits.from_model(model).has_float16_conv
    for index, options in enumerate(candidates, 1):
        progress(ProgressEvent("Tuning: timing CUDA options", index, len(candidates)))
        try:
            call, actual = bind_options(options)
        except CnnxError:
            continue
        is_correct = are_outputs_close(actual, expected, is_float16)
        if is_correct and compare_latency(best_call, call, count_any_speedup=True).is_faster:
            best, best_call = options, call
    model.metadata_props.update({CUDA_OPTIONS_KEY: json.dumps(best), TUNED_FOR_KEY: description})
    if best_call is default_call:
        return f"Tuning found nothing faster on {description}."
    speedup = compare_latency(default_call, best_call).speedup
    settings = ", ".join(f"{name}={value}" for name, value in best.items())
    return f"The tuned options are {speedup:.2f}x faster on {description}: {settings}."
