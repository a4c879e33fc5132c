"""`cnnx.bench`: measure the latency of ONNX files and of their layers."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from cnnx.data import Data, Samples
from cnnx.data.batch_iterables import MAX_EXAMPLE_SAMPLES
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike
from cnnx.graphs.pixel_scale_detection import detect_pixel_scale
from cnnx.messages import format_option
from cnnx.onnx_io.loading import load_model
from cnnx.options import Provider, check_range
from cnnx.progress import Progress, ProgressEvent, ignore_progress
from cnnx.runtime import ProviderError, Session, synthetic_inputs
from cnnx.runtime.latency import time_calls
from cnnx.runtime.profile_attribution import KernelLayerResolver
from cnnx.runtime.profiling import profile_kernels
from cnnx.tensor_spec import Arrays, TensorSpec

MAX_SECONDS = 3600
_ROUNDS = 10
_WARM_UP_CALLS = 3
_CUDA_NOTE = "On CUDA, the time of a layer is its kernel launch time, so it is approximate."


@dataclass(frozen=True)
class LayerTime:
    name: str
    ops: list[str]
    milliseconds: float
    share: float


@dataclass(frozen=True)
class Timing:
    """The latency of one file.

    `path`: The path of the file.
    `shapes`: The shape of each input, by name.
    `batch`: The number of samples per call.
    `runs`: The number of timed calls.
    `median_ms`: The median latency of a call, in milliseconds.
    `p90_ms`: The 90th percentile of the latency.
    `p99_ms`: The 99th percentile of the latency.
    `samples_per_second`: The throughput over all timed calls.
    `layers`: Each layer's `name`, `ops`, `milliseconds` and `share` (0 to 1), slowest first.
    `notes`: Warnings about the provider and the measurement.
    """

    path: str
    shapes: dict[str, tuple[int, ...]]
    batch: int
    runs: int
    median_ms: float
    p90_ms: float
    p99_ms: float
    samples_per_second: float
    layers: list[LayerTime]
    notes: list[str]

    def __repr__(self) -> str:
        return f"<Timing {self.path!r}: median {self.median_ms:.4g} ms, batch {self.batch}>"


@dataclass(frozen=True)
class Benchmark:
    """The result of `bench`.

    `provider`: The execution provider, "cpu", "cuda" or "tensorrt".
    `threads`: The thread count, or None for all cores.
    `files`: The `Timing` of each file, in argument order.
    """

    provider: str
    threads: int | None
    files: list[Timing]

    def speedup(self, file: Timing) -> float:
        """Return the speedup of `file` over the first file, in median latency per sample."""
        first = self.files[0]
        return first.median_ms / first.batch / (file.median_ms / file.batch)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as a JSON-serializable dict."""
        files = [asdict(file) | {"speedup": self.speedup(file)} for file in self.files]
        return {"provider": self.provider, "threads": self.threads, "files": files}


def bench(
    models: PathLike | Sequence[PathLike],
    *,
    provider: str = "cpu",
    threads: int | None = None,
    tf32: bool = False,
    batch: int | None = None,
    size: int | None = None,
    data: Data | None = None,
    pixel_scale: str | None = None,
    seconds: float = 2.0,
    progress: Progress = ignore_progress,
) -> Benchmark:
    """Benchmark each file for about `seconds`, interleaved so that load affects all equally.

    The inputs are the first samples of `data`, or else synthetic, with `size` on each dynamic axis
    other than the batch axis. `batch` defaults to 1, or to the static batch size of the file.
    `size` defaults to 224, or to the network's size in a file that resizes its images.
    Every call of a model with state starts from its initial state.
    """
    paths = [models] if isinstance(models, (str, os.PathLike)) else list(models)
    if not paths or not 0 < seconds <= MAX_SECONDS:
        raise CnnxError(f"Pass at least one file, and seconds above 0 and up to {MAX_SECONDS}.")
    check_range("batch", batch, 1)
    progress(ProgressEvent("Loading"))
    options = {"provider": provider, "threads": threads, "tf32": tf32}
    timers = [_ModelTimer(path, options, is_interleaved=len(paths) > 1) for path in paths]
    samples = (
        None if data is None else Samples.from_data(data, max(batch or 1, MAX_EXAMPLE_SAMPLES))
    )
    for timer in timers:
        timer.bind_inputs(batch, size, samples, pixel_scale)
    progress(ProgressEvent("Timing"))
    for _ in range(_ROUNDS):
        for timer in timers:
            timer.latencies += time_calls(timer.call, seconds / _ROUNDS)
    progress(ProgressEvent("Profiling"))
    return Benchmark(provider, threads, [timer.compute_timing() for timer in timers])


class _ModelTimer:
    def __init__(self, path: PathLike, options: dict[str, Any], is_interleaved: bool):
        ort_options = ort.SessionOptions()
        if is_interleaved:  # Idle threads would otherwise spin while another file is timed.
            ort_options.add_session_config_entry("session.force_spinning_stop", "1")
        self._path, self._options = path, options
        self._session = Session(path, options=ort_options, **options)
        self._model = load_model(path)
        self.latencies: list[float] = []

    def bind_inputs(
        self, batch: int | None, size: int | None, samples: Samples | None, scale: str | None
    ) -> None:
        state = self._session.get_initial_state()
        inputs = [spec for spec in self._session.inputs if spec.name not in state]
        if samples is None:
            shapes = synthetic_inputs.resolve_input_shapes(self._model, batch or 1, size)
            generated = synthetic_inputs.generate_feeds(self._model, shapes)
            feeds = {name: array for name, array in generated.items() if name not in state}
        else:
            feeds = self._read_first_batch(samples, inputs, batch or 1, scale)
        self._feeds, self._batch = feeds | state, synthetic_inputs.get_batch_size(feeds)
        if batch not in (None, self._batch):
            raise CnnxError(
                f"{self._path} does not accept a batch size of {batch} "
                f"({'; '.join(map(str, inputs))}). Omit {format_option('batch')}."
            )
        try:
            self.call = self._session.bind(self._feeds)
        except CnnxError as error:
            if samples is not None or isinstance(error, ProviderError):
                raise
            advice = f"Pass samples with {format_option('data')}, or set {format_option('size')}."
            raise CnnxError(f"{self._path} fails on synthetic inputs. {error}\n{advice}") from error
        for _ in range(_WARM_UP_CALLS):
            self.call()

    def compute_timing(self) -> Timing:
        path, batch, runs = str(Path(self._path)), self._batch, len(self.latencies)
        shapes = {name: array.shape for name, array in self._feeds.items()}
        percentiles = np.percentile(self.latencies, [50, 90, 99], method="higher") * 1e3
        median, p90, p99 = percentiles.tolist()
        throughput, layers = batch * runs / sum(self.latencies), self._profile_layers()
        notes = self._session.notes + [_CUDA_NOTE] * (self._session.provider is not Provider.CPU)
        return Timing(path, shapes, batch, runs, median, p90, p99, throughput, layers, notes)

    def _profile_layers(self) -> list[LayerTime]:
        resolver = KernelLayerResolver(self._model)
        totals: dict[str, float] = defaultdict(float)
        ops: dict[str, dict[str, None]] = {}
        kernel_seconds = profile_kernels(self._path, self._feeds, **self._options)
        for (name, op), seconds in kernel_seconds.items():
            totals[layer := resolver.find_layer(name, op)] += seconds
            ops.setdefault(layer, {})[op] = None
        total_seconds = sum(totals.values()) or 1
        ranked = sorted(totals.items(), key=lambda item: -item[1])
        return [LayerTime(k, list(ops[k]), t * 1e3, t / total_seconds) for k, t in ranked]

    def _read_first_batch(
        self, samples: Samples, inputs: list[TensorSpec], batch_size: int, scale: str | None
    ) -> Arrays:
        """Return the first `batch_size` samples, and repeat them if there are fewer."""
        if scale := scale or detect_pixel_scale(self._model):
            samples = samples.replace_pixel_scale(scale)
        feeds = samples.match_inputs(inputs)
        count = feeds.batch_size or (feeds.sample_count if feeds.is_signal else batch_size)
        batch = feeds.read_batch(np.arange(count) % feeds.sample_count)
        if batch is None or feeds.skipped:
            raise CnnxError(next(iter(feeds.skipped.values())))
        return batch.feeds
