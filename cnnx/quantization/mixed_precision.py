"""Select the layers to exclude from quantization, for latency or for accuracy."""

import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np
import onnx_ir as ir

from cnnx.onnx_io.serialization import serialize_model
from cnnx.options import Provider
from cnnx.progress import Progress, ProgressEvent
from cnnx.quantization.evaluation import Evaluator, MetricConfigs
from cnnx.quantization.op_support import classify_layer
from cnnx.runtime import Session
from cnnx.runtime.latency import LatencyBenchmark, compare_latency
from cnnx.verification.quantized.accuracy_metrics import Drop, Metric, MetricConfig

_RANKING_BATCH_COUNT, _MIN_RANKING_SAMPLES = 4, 16
_SAMPLE_COUNTS = (128, 512, 2048)  # Evaluation stops at the first count with a significant failure.

type LayerNames = frozenset[str]


class PrecisionScheme(Protocol):
    """Build low-precision variants of one model. `excluded` names the nodes left in float32."""

    def select_layers(self, excluded: Collection[str] = ()) -> list[ir.Node]: ...

    def build_model(self, excluded: Collection[str]) -> ir.Model: ...

    def build_cpu_model(self, excluded: Collection[str]) -> ir.Model:
        """Return a model that reproduces the outputs of `build_model` on the CPU provider."""


def find_slow_layers(scheme: PrecisionScheme, benchmark: LatencyBenchmark) -> LayerNames:
    """Benchmark each layer class in float32 within the full graph, to include conversion costs."""
    excluded: LayerNames = frozenset()
    baseline = benchmark.bind_model(serialize_model(scheme.build_cpu_model(excluded)))
    for layer_class in sorted({classify_layer(node) for node in scheme.select_layers()}):
        layers = scheme.select_layers(excluded)
        if names := {str(node.name) for node in layers if classify_layer(node) == layer_class}:
            model = scheme.build_cpu_model(excluded | names)
            candidate = benchmark.bind_model(serialize_model(model))
            if compare_latency(baseline, candidate).is_faster:
                excluded, baseline = excluded | names, candidate
    return excluded


@dataclass(frozen=True)
class CandidateScorer:
    """Evaluate candidate models on the search samples."""

    evaluator: Evaluator
    samples: np.ndarray
    metrics: MetricConfigs
    threads: int | None
    provider: Provider

    def create_session(self, scheme: PrecisionScheme, excluded: Collection[str]) -> Session:
        build = scheme.build_cpu_model if self.provider is Provider.CPU else scheme.build_model
        model = serialize_model(build(excluded))
        return Session(model, self.provider, self.threads, cuda_graphs=False)

    def compute_drops(self, session: Session, max_drop: float) -> list[Drop]:
        for count in _SAMPLE_COUNTS:
            (drops,) = self.evaluator.compute_drops(session, self.samples[:count], self.metrics)
            if count >= len(self.samples) or any(d.points - d.margin > max_drop for d in drops):
                break
        return drops

    def compute_error(self, scheme: PrecisionScheme, excluded: Collection[str] = ()) -> float:
        """Return the squared relative error, which is additive over layers."""
        session = self.create_session(scheme, excluded)
        count = max(_RANKING_BATCH_COUNT * self.evaluator.batch_size, _MIN_RANKING_SAMPLES)
        # Unlike top-1 metrics, the relative error ranks layers on few samples.
        metrics = dict.fromkeys(self.metrics, MetricConfig(Metric.RELATIVE))
        (drops,) = self.evaluator.compute_drops(session, self.samples[:count], metrics)
        return sum(min(drop.points, 1e6) ** 2 for drop in drops)

    def find_sensitive_layers(
        self, scheme: PrecisionScheme, excluded: LayerNames, max_drop: float, progress: Progress
    ) -> LayerNames:
        """Return the layers to add to `excluded` so that drop + margin of error <= `max_drop`."""
        layers = [str(node.name) for node in scheme.select_layers(excluded)]
        get_total_error = cache(lambda: self.compute_error(scheme, excluded))

        def measure_sensitivity(layer: str) -> float:
            progress(ProgressEvent("Ranking layers", layers.index(layer), len(layers)))
            if scheme.select_layers(others := excluded | (set(layers) - {layer})):
                return self.compute_error(scheme, others)
            # A layer such as Add is quantized only between other layers, so measure it by ablation.
            return get_total_error() - self.compute_error(scheme, excluded | {layer})

        def is_feasible(names: LayerNames) -> bool:
            progress(ProgressEvent("Searching"))
            drops = self.compute_drops(self.create_session(scheme, excluded | names), max_drop)
            return all(drop.points + drop.margin <= max_drop for drop in drops)

        return minimize_exclusions(layers, measure_sensitivity, is_feasible)


def minimize_exclusions(
    layers: Sequence[str], key: Callable[[str], float], is_feasible: Callable[[LayerNames], bool]
) -> LayerNames:
    """Return a small feasible subset of `layers`, assuming that the full set is feasible.

    Bisect for the shortest feasible prefix by descending `key`, then remove its redundant layers.
    """
    is_feasible = cache(is_feasible)
    if is_feasible(frozenset()):
        return frozenset()
    ranked = sorted(layers, key=key, reverse=True)
    sizes = range(len(ranked))
    count = bisect.bisect_left(sizes, True, key=lambda size: is_feasible(frozenset(ranked[:size])))
    excluded = frozenset(ranked[:count])
    for layer in reversed(ranked[:count]):
        if is_feasible(excluded - {layer}):
            excluded -= {layer}
    return excluded
