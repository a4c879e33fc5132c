"""Quantize one model: calibrate, select the excluded layers, evaluate and benchmark."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from cnnx.errors import CnnxError
from cnnx.graphs.provenance import get_layers
from cnnx.messages import format_count, format_option
from cnnx.metadata_keys import QUANTIZATION_KEY
from cnnx.onnx_io.serialization import serialize_model
from cnnx.options import MetricOption, Precision, Provider, TargetName
from cnnx.passes.canonicalize_model import canonicalize_onnx
from cnnx.passes.finalize_names import assign_names, finalize_model
from cnnx.progress import Progress, ProgressEvent
from cnnx.quantization.calibration import CalibrationStatistics, collect_statistics
from cnnx.quantization.evaluation import Evaluator, MetricConfigs, split_samples
from cnnx.quantization.fp16 import Fp16Scheme
from cnnx.quantization.int8 import Int8Scheme
from cnnx.quantization.mixed_precision import (
    CandidateScorer,
    LayerNames,
    PrecisionScheme,
    find_slow_layers,
)
from cnnx.quantization.preprocessing import prepare_int8_model
from cnnx.quantization.report import BudgetError, QuantizationReport
from cnnx.runtime import Session
from cnnx.runtime.latency import LatencyBenchmark, compare_latency
from cnnx.targets import Target
from cnnx.tensor_spec import Arrays
from cnnx.verification.quantized.accuracy_metadata import (
    AccuracyMetadata,
    AccuracyTolerance,
    RandomInputSpec,
    measure_random_input_errors,
)
from cnnx.verification.quantized.accuracy_metrics import Metric

_SAMPLES_WITHOUT_BUDGET = 256


def get_stored_size(path: Path | bytes, model: ir.Model) -> int:
    if isinstance(path, bytes):
        return len(path)
    tensors = (value.const_value for value in model.graph.initializers.values())
    return path.stat().st_size + sum(t.nbytes for t in tensors if isinstance(t, ir.ExternalTensor))


@dataclass(frozen=True)
class Quantizer:
    """Quantize `source` with `run`, and record the measurements of each stage in `report`."""

    source: ir.Model
    source_path: Path | bytes
    target: Target
    provider: Provider  # The provider that scores and times the candidates.
    evaluator: Evaluator
    report: QuantizationReport
    threads: int | None
    progress: Progress

    def run(
        self, metric: MetricOption, seed: int, max_weight: int, batch: int, allow_slower: bool
    ) -> tuple[ir.Model, Arrays]:
        """Return the quantized model and feeds for verifying it, or raise `BudgetError`."""
        evaluator, report = self.evaluator, self.report
        samples, test_samples = self._select_samples(seed)
        metrics = evaluator.select_metrics(self.source, samples, metric, report.has_budget)
        scorer = CandidateScorer(evaluator, samples, metrics, self.threads, self.provider)
        scheme, statistics = self._calibrate_model(scorer, max_weight)

        benchmark, is_int8 = None, report.to is Precision.INT8
        if self.target.name is TargetName.X86 if is_int8 else self.provider is Provider.CUDA:
            timing_feeds = evaluator.repeat_first_sample(samples, batch)
            benchmark = LatencyBenchmark(timing_feeds, self.threads, self.provider)
        slow = self._find_slow_layers(scheme, benchmark, allow_slower) if is_int8 else frozenset()
        excluded = self._exclude_layers(scheme, scorer, slow)
        report.lowered = len(scheme.select_layers(excluded))

        self.progress(ProgressEvent("Evaluating"))
        session = scorer.create_session(scheme, excluded)
        tolerances = self._check_accuracy(session, test_samples, metrics)
        feeds = evaluator.repeat_first_sample(samples, 1)
        specs, errors = self._measure_random_inputs(session, feeds, statistics)
        metadata = AccuracyMetadata(report.to, report.max_drop, tolerances, specs, errors)

        model = self.target.expand_layers(scheme.build_model(excluded))
        if self.target.has_ort_int8_kernels:  # OpenCV 4 misreads shared indices and axes.
            common.DeduplicateInitializersPass()(model)  # Each consumer has a copy of a scale.
        finalize_model(model, self._output_names, {QUANTIZATION_KEY: metadata.to_json()})
        content = serialize_model(model)
        report.size = get_stored_size(self.source_path, self.source), len(content)
        if benchmark is not None:
            self._check_speedup(benchmark, content, allow_slower)
        return model, feeds

    @property
    def _output_names(self) -> list[str]:
        return [str(value.name) for value in self.source.graph.outputs]

    def _select_samples(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sample indices for calibration and search, and those for evaluation."""
        if self.report.has_budget:
            return split_samples(self.evaluator.feeds.sample_count, seed)
        samples = np.random.default_rng(seed).permutation(self.evaluator.feeds.sample_count)
        return samples, samples[:_SAMPLES_WITHOUT_BUDGET]

    def _calibrate_model(
        self, scorer: CandidateScorer, max_weight: int
    ) -> tuple[PrecisionScheme, CalibrationStatistics]:
        self.progress(ProgressEvent("Optimizing"))
        model = self.target.optimize(canonicalize_onnx(self.source), is_quantized=True)
        is_int8, is_plain = self.report.to is Precision.INT8, not self.target.has_ort_int8_kernels
        if is_int8 and not is_plain:
            prepare_int8_model(model)
        assign_names(model, self._output_names, {})

        self.progress(ProgressEvent("Calibrating"))
        batches = (feeds for feeds, _ in self.evaluator.iterate_batches(scorer.samples))
        statistics = collect_statistics(model, batches, self.threads)
        self.report.calibration_samples = len(scorer.samples) - len(self.evaluator.feeds.skipped)
        ranges, averaged_ranges, means = statistics
        if not is_int8:
            fp16_scheme = Fp16Scheme(model, ranges)
            self._record_exclusions(fp16_scheme.find_out_of_range_nodes(), "range")
            return fp16_scheme, statistics
        scheme = Int8Scheme(model, ranges, means, max_weight, is_plain)
        if self.report.has_budget and averaged_ranges != ranges:
            averaged_scheme = Int8Scheme(model, averaged_ranges, means, max_weight, is_plain)
            scheme = min(scheme, averaged_scheme, key=scorer.compute_error)
        return scheme, statistics

    def _find_slow_layers(
        self, scheme: PrecisionScheme, benchmark: LatencyBenchmark | None, allow_slower: bool
    ) -> LayerNames:
        if is_slow := self.target.is_slow_in_int8:
            slow = frozenset(str(node.name) for node in scheme.select_layers() if is_slow(node))
            return frozenset() if allow_slower and not scheme.select_layers(slow) else slow
        if benchmark is None or allow_slower:
            return frozenset()
        self.progress(ProgressEvent("Timing each layer class"))
        return find_slow_layers(scheme, benchmark)

    def _exclude_layers(
        self, scheme: PrecisionScheme, scorer: CandidateScorer, slow: LayerNames
    ) -> LayerNames:
        report = self.report
        if not (layers := scheme.select_layers()):
            reason = f"The model has no float32 convolution or dense layer that {report.to} "
            self._raise_error(f"{reason}can represent on this data.", "Deploy the float model.")
        self._record_exclusions([node for node in layers if node.name in slow], "speed")
        if not scheme.select_layers(slow):
            where = (
                f"on the target {self.target.name}"
                if self.target.is_slow_in_int8
                else "on this machine"
            )
            self._raise_latency_error(f"Every layer is faster in float32 {where}.")
        if not report.has_budget:
            return slow
        self.progress(ProgressEvent("Searching"))
        sensitive = scorer.find_sensitive_layers(scheme, slow, report.max_drop, self.progress)
        self._record_exclusions([node for node in layers if node.name in sensitive], "accuracy")
        if not scheme.select_layers(slow | sensitive):
            session = scorer.create_session(scheme, slow)
            report.drops = scorer.compute_drops(session, report.max_drop)
            self._raise_error(
                f"No layer can be in {report.to} within the budget of {report.max_drop:g} points. "
                f"With all layers quantized, the {report.drop}.",
                f"Increase {format_option('max_drop')}, or pass more samples.",
            )
        return slow | sensitive

    def _check_accuracy(
        self, session: Session, samples: np.ndarray, metrics: MetricConfigs
    ) -> dict[str, AccuracyTolerance]:
        """Enforce the budget on `samples`, and return each output's tolerance for `cnnx.verify`."""
        # `cnnx.verify` has no labels, so its tolerances use top-1 agreement instead of accuracy.
        report, unlabeled = self.report, dict(metrics)
        for name, config in metrics.items():
            if config.metric is Metric.ACCURACY:
                unlabeled[name] = config._replace(metric=Metric.AGREEMENT)
        report.drops, drops = self.evaluator.compute_drops(session, samples, metrics, unlabeled)
        if report.has_budget and not report.drop.points <= report.max_drop + 1e-9:
            self._raise_error(
                f"The budget of {report.max_drop:g} points was met on the search samples, "
                f"but not on the held-out samples: the {report.drop}.",
                f"Pass more samples, or increase {format_option('max_drop')}.",
            )
        limits = {d.output: min(max(report.max_drop, d.points + d.margin), 1e6) for d in drops}
        return {name: AccuracyTolerance(unlabeled[name], limit) for name, limit in limits.items()}

    def _measure_random_inputs(
        self, session: Session, feeds: Arrays, statistics: CalibrationStatistics
    ) -> tuple[dict[str, RandomInputSpec], dict[str, float]]:
        """Return random input specs in the calibrated ranges, and each output's error on them."""
        specs = {}
        for name, x in feeds.items():
            bounds = statistics.min_max_ranges.get(name) or (x.min(initial=0), x.max(initial=0))
            specs[name] = RandomInputSpec(x.shape, *(float(f"{float(b):.3g}") for b in bounds))
        try:
            errors = measure_random_input_errors(specs, self.evaluator.baseline.run, session)
        except CnnxError:  # The model rejects random inputs.
            errors = {}
        return specs, {name: error for name, error in errors.items() if np.isfinite(error)}

    def _check_speedup(self, benchmark: LatencyBenchmark, model: bytes, allow_slower: bool) -> None:
        self.progress(ProgressEvent("Timing"))
        baseline = benchmark.bind_model(self.source_path)
        timing = compare_latency(baseline, benchmark.bind_model(model))
        before, after = self.report.latency = timing.baseline_seconds, timing.candidate_seconds
        self.report.speedup = timing.speedup
        latencies = f"{after * 1e3:.3g} ms, against {before * 1e3:.3g} ms in float32"
        message = (
            f"The {self.report.to} model is not significantly faster on this machine: {latencies}."
        )
        if not timing.is_faster and allow_slower:
            self.report.notes.append(message)
        elif not timing.is_faster:
            if count := list(self.report.kept.values()).count("accuracy"):
                message += f" The budget excludes {format_count(count, 'layer')}; try a larger one."
            self._raise_latency_error(message)

    def _record_exclusions(self, nodes: Collection[ir.Node], reason: str) -> None:
        self.report.kept |= {(get_layers(node) or [str(node.name)])[0]: reason for node in nodes}

    def _raise_latency_error(self, reason: str) -> NoReturn:
        self._raise_error(reason, f"Use {format_option('allow_slower', True)} to write it anyway.")

    def _raise_error(self, reason: str, advice: str) -> NoReturn:
        raise BudgetError(f"{reason}\nNo file was written. {advice}", self.report)
