"""The tuning stage of `cnnx.export` and `cnnx.optimize`."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import onnx_ir as ir

from cnnx.errors import CnnxError, ProviderError
from cnnx.messages import format_count, format_option
from cnnx.metadata_keys import TUNED_FOR_KEY, TUNED_KEY
from cnnx.onnx_io.serialization import serialize_model
from cnnx.options import Provider, TargetName, check_range
from cnnx.progress import Progress, ProgressEvent
from cnnx.runtime import check_provider
from cnnx.runtime.latency import LatencyBenchmark
from cnnx.runtime.session import MAX_THREADS
from cnnx.runtime.synthetic_inputs import (
    DEFAULT_SIZE,
    generate_feeds,
    get_batch_size,
    resolve_input_shapes,
)
from cnnx.targets import Target
from cnnx.tuning import autotuner
from cnnx.tuning.cuda_options import tune_cuda_options

_SEARCH_SECONDS = 45


@dataclass(frozen=True)
class TuningTarget:
    """The provider, the thread count and the batch size to tune for."""

    provider: Provider
    threads: int | None
    batch: int

    @classmethod
    def from_options(
        cls, tune: bool, threads: int | None, batch: int | None, target: Target
    ) -> Self | None:
        if not tune and (threads is not None or batch is not None):
            options = f"{format_option('threads')} and {format_option('batch')}"
            raise CnnxError(f"{options} apply only to tuning. Add {format_option('tune', True)}.")
        check_range("threads", threads, 1, MAX_THREADS)
        check_range("batch", batch, 1)
        if tune and target.name not in (TargetName.X86, TargetName.CUDA):
            raise CnnxError(
                f"Timings on this machine do not apply to the target {target.name}. "
                f"Omit {format_option('tune', True)}."
            )
        return cls(check_provider(target.provider), threads, batch or 1) if tune else None

    def tune_model(self, model: ir.Model, progress: Progress) -> tuple[ir.Model, str]:
        """Return the fastest variant of `model`, with tuning metadata, and a summary note."""
        advice = f"omit {format_option('tune', True)}"
        if autotuner.count_weight_bytes(model) > autotuner.MAX_WEIGHT_BYTES:
            limit = f"the tuning limit of {autotuner.MAX_WEIGHT_BYTES >> 30} GiB"
            raise CnnxError(f"The weights exceed {limit}; {advice}. No file was written.")
        progress(ProgressEvent("Tuning"))
        feeds = generate_feeds(model, resolve_input_shapes(model, self.batch, DEFAULT_SIZE))
        benchmark = LatencyBenchmark(feeds, self.threads, self.provider)
        try:
            benchmark.bind_model(serialize_model(model))
        except ProviderError:
            raise
        except CnnxError as error:
            raise CnnxError(
                f"Cannot benchmark the model on synthetic inputs: {error}\n"
                f"No file was written. Make the input shapes static, or {advice}."
            ) from error
        batch = get_batch_size(feeds)  # The model may have a static batch size.
        if self.provider is Provider.CUDA:
            return model, tune_cuda_options(model, benchmark, f"CUDA, batch {batch}", progress)
        result = autotuner.tune_model(model, benchmark, batch, progress, _SEARCH_SECONDS)
        threads = format_count(self.threads or os.cpu_count() or 1, "thread")
        target = f"{_get_cpu_name()}, {threads}, batch {batch}"
        metadata = result.model.metadata_props
        result.model.meta.update(model.meta)  # Preserve the match counts of the rewrite rules.
        metadata[TUNED_FOR_KEY] = target
        if result.model is model:
            return model, f"Tuning found nothing faster on {target}."
        metadata[TUNED_KEY] = str(result.config)
        note = f"The tuned model is {result.speedup:.2f}x faster on {target}: {result.config}."
        return result.model, note


def _get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")  # On Linux, `platform` reports only the architecture.
    match = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return match[1] if match else platform.processor() or platform.machine()
