"""Search by benchmarking for the rewrites that make a model faster on this machine."""

import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from cnnx.graphs.values import get_constant
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.winograd.rewrite import WinogradPlan
from cnnx.passes.winograd.single_axis import Winograd1D
from cnnx.passes.winograd.tiling import WinogradND
from cnnx.progress import Progress, ProgressEvent
from cnnx.runtime.latency import BoundCall, LatencyBenchmark, compare_latency
from cnnx.targets.x86 import FILTER_SET_SIZES
from cnnx.tuning import search_space
from cnnx.tuning.config import BatchLoopConfig, SequenceConfig, TilingConfig, TuningConfig
from cnnx.tuning.conv_microbenchmark import Speedups, benchmark_algorithms

MAX_WEIGHT_BYTES = 1 << 30  # Two candidates are loaded at once, each from one protobuf.
_MIN_STEP_SPEEDUP, _MAX_STEP_ROUNDS = 1.01, 24
# Below 1, since a microbenchmark includes layout conversions that adjacent Winograd layers share.
_MIN_LAYER_SPEEDUP = 0.8
_LOOP_THRESHOLDS = (1 << 17, 1 << 15)  # In elements per sample.
_SCALE_THRESHOLDS = (8, 1)  # In spatial positions per filter.
_POLYPHASE_WIDTHS = (8, 2)  # Wide rows are faster; narrow rows divide more dilations and lengths.


@dataclass(frozen=True)
class TuningResult:
    model: ir.Model
    config: TuningConfig
    speedup: float = 1.0  # Of the entire model, relative to the untuned model.


def count_weight_bytes(model: ir.Model) -> int:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return sum(array.nbytes for array in map(get_constant, values) if array is not None)


def tune_model(
    model: ir.Model, benchmark: LatencyBenchmark, batch: int, progress: Progress, timeout: float
) -> TuningResult:
    """Return the fastest variant of `model`. The Winograd search stops after `timeout` seconds."""
    threads, deadline = benchmark.threads or os.cpu_count() or 1, time.monotonic() + timeout
    search = _GreedySearch(model, benchmark, progress)
    if batch < threads:
        search.search_sequence_configs(tile_count=-(-threads // batch))
    if batch > threads:
        search.search_batch_loops(chunk_size=threads)
    search.search_scale_thresholds()
    search.search_winograd_plans(min(batch, 2 * threads), deadline)
    if search.best.model is not model:
        progress(ProgressEvent("Tuning: confirming the speedup"))
        result = compare_latency(search.bind_model(model), search.best_call, count_any_speedup=True)
        if result.is_faster:
            return replace(search.best, speedup=result.speedup)
    return TuningResult(model, TuningConfig())


class _GreedySearch:
    """Try one change at a time, and accept it if the entire model becomes faster."""

    def __init__(self, model: ir.Model, benchmark: LatencyBenchmark, progress: Progress):
        self._model, self._benchmark, self._progress = model, benchmark, progress
        self._visited = [TuningConfig()]
        self.best, self.best_call = TuningResult(model, TuningConfig()), self.bind_model(model)

    def bind_model(self, model: ir.Model) -> BoundCall:
        return self._benchmark.bind_model(serialize_model(model))

    def search_sequence_configs(self, tile_count: int) -> None:
        self._progress(ProgressEvent("Tuning: timing sequence layouts"))
        filter_limits = (None, *(size * (tile_count - 1) for size in FILTER_SET_SIZES))
        tilings = [TilingConfig(tile_count, limit) for limit in filter_limits]
        for width, tiling in itertools.product((None, *_POLYPHASE_WIDTHS), (None, *tilings)):
            self._try_config(TuningConfig(SequenceConfig(width, tiling)))

    def search_batch_loops(self, chunk_size: int) -> None:
        self._progress(ProgressEvent("Tuning: timing batch loops"))
        for threshold in _LOOP_THRESHOLDS:
            batch_loop = BatchLoopConfig(chunk_size, threshold)
            self._try_config(replace(self.best.config, batch_loop=batch_loop))

    def search_scale_thresholds(self) -> None:
        self._progress(ProgressEvent("Tuning: timing channel scales"))
        for threshold in _SCALE_THRESHOLDS:
            self._try_config(replace(self.best.config, scale_threshold=threshold))

    def search_winograd_plans(self, batch: int, deadline: float) -> None:
        # Also try without sequence rewrites: they change Conv shapes, and Winograd is parallel too.
        for sequence in dict.fromkeys([self.best.config.sequence, SequenceConfig()]):
            model = TuningConfig(sequence).apply(self._model) or self._model
            candidates = search_space.enumerate_algorithms(model, batch)
            speedups = benchmark_algorithms(
                candidates, batch, self._benchmark.threads, self._progress
            )
            for index, plan in enumerate(self._generate_plans(speedups, sequence)):
                if index and time.monotonic() > deadline:
                    return
                self._progress(ProgressEvent("Tuning: timing Winograd plans"))
                self._try_config(replace(self.best.config, sequence=sequence, plan=plan))

    def _generate_plans(
        self, speedups: Speedups, sequence: SequenceConfig
    ) -> Iterator[WinogradPlan]:
        """Yield complete plans, then variants of the best plan that differ in one geometry."""
        viable = (a for a in speedups if speedups[a] > _MIN_LAYER_SPEEDUP)
        ranked = sorted(viable, key=speedups.__getitem__)
        # The fastest algorithm of each geometry is last, so it overwrites the others.
        fastest = {a.geometry: a for a in ranked if speedups[a] > 1}
        best_nd = {a.geometry: a for a in ranked if isinstance(a, WinogradND)}
        best_1d = {a.geometry: a for a in ranked if isinstance(a, Winograd1D) and speedups[a] > 1}
        yield from (fastest, fastest | best_nd, best_1d)
        for geometry in dict.fromkeys(algorithm.geometry for algorithm in speedups):
            for candidate in (best_nd.get(geometry), best_1d.get(geometry), None):
                plan = dict(self.best.config.plan)
                current = speedups.get(plan.pop(geometry), 1) if geometry in plan else 1
                is_viable = (speedups[candidate] if candidate else 1) > _MIN_LAYER_SPEEDUP * current
                if is_viable and self.best.config.sequence == sequence:
                    yield plan | ({geometry: candidate} if candidate else {})

    def _try_config(self, config: TuningConfig) -> None:
        model = None if config in self._visited else config.apply(self._model)
        self._visited.append(config)
        if model is not None and count_weight_bytes(model) <= MAX_WEIGHT_BYTES:
            call, limits = self.bind_model(model), (_MIN_STEP_SPEEDUP, _MAX_STEP_ROUNDS)
            if compare_latency(self.best_call, call, *limits, count_any_speedup=True).is_faster:
                self.best, self.best_call = TuningResult(model, config), call
