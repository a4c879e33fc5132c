"""Split the samples, select each output's metric, and evaluate a model against the float model."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from cnnx.data import Feeds
from cnnx.data.labels import Labels
from cnnx.errors import CnnxError
from cnnx.evaluation.decoding import OutputDecoder
from cnnx.evaluation.output_matching import match_class_output, match_output
from cnnx.messages import format_option
from cnnx.options import MetricOption, Task
from cnnx.runtime import Session
from cnnx.runtime.pipeline import read_batches, split_indices
from cnnx.tensor_spec import Arrays
from cnnx.verification.quantized.accuracy_metrics import (
    Drop,
    Metric,
    MetricAccumulator,
    MetricConfig,
)
from cnnx.verification.quantized.metric_choice import create_ambiguity_error, select_metric

_MAX_SEARCH_SAMPLES = 4096
_MAX_BATCH_ELEMENTS, _MAX_BATCH_SIZE = 2**19, 32
_MAX_CACHE_BYTES = 2**27

type MetricConfigs = Mapping[str, MetricConfig]  # By output name.


def split_samples(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return search and held-out sample indices, shuffled because data is often sorted by class."""
    if count < 2:
        raise CnnxError(
            "The accuracy budget needs held-out samples, but the data has only one sample. Pass "
            f"more (about 600 for a budget of 1), or disable it: {format_option('max_drop', 100)}."
        )
    order = np.random.default_rng(seed).permutation(count)
    search_count = min(count // 2, _MAX_SEARCH_SAMPLES)
    return order[:search_count], np.sort(order[search_count:])


class Evaluator:
    """Compare the outputs of candidate models with those of `baseline`, one batch at a time."""

    def __init__(
        self,
        baseline: Session,
        feeds: Feeds,
        labels: Labels | None,
        threads: int | None,
        has_classes: bool,
    ):
        """Unless `has_classes`, `labels` came with the data, and may be a regression's targets."""
        self._threads, self._has_classes = threads, has_classes
        self.baseline, self.feeds, self._labels = baseline, feeds, labels
        if labels is not None:
            labels.check_count(feeds.sample_count)
        self._decoder: OutputDecoder | None = None  # Of the output that the labels describe.
        self._cache: dict[bytes, Arrays] = {}
        self._cached_bytes = 0
        self.batch_size, self._is_batched = feeds.batch_size or 1, feeds.has_batch_axis
        inputs, indices = next(self.iterate_batches(np.arange(feeds.sample_count)))
        outputs = baseline.run(inputs)
        for name, y in outputs.items():
            if not isinstance(y, np.ndarray) or y.dtype.kind not in "biuf":
                raise CnnxError(f"Cannot evaluate output {name!r}: it is not a numeric tensor.")
        row_count = feeds.batch_size or len(indices)
        self._is_batched &= all(y.shape[:1] == (row_count,) for y in outputs.values())
        is_static = any(spec.shape and isinstance(spec.shape[0], int) for spec in baseline.outputs)
        if self._is_batched and not feeds.batch_size and not is_static:
            sample_size = max(sum(x.size for x in inputs.values()), 1)
            self.batch_size = int(np.clip(_MAX_BATCH_ELEMENTS // sample_size, 1, _MAX_BATCH_SIZE))

    def iterate_batches(self, samples: np.ndarray) -> Iterator[tuple[Arrays, np.ndarray]]:
        """Yield the feeds and the sample indices of each readable batch of `samples`."""
        is_empty = True
        slices = split_indices(len(samples), self.batch_size)
        for batch in read_batches(self.feeds, (np.sort(samples[s]) for s in slices), self._threads):
            is_empty = False
            _check_finite(batch.feeds)
            yield batch.feeds, batch.indices
        if is_empty:
            raise CnnxError(f"Too few samples can be read. {' '.join(self.feeds.notes[:3])}")

    def repeat_first_sample(self, samples: np.ndarray, count: int) -> Arrays:
        """Return feeds with `count` copies of one sample, or the model's static batch size."""
        index = next(self.iterate_batches(samples))[1][0]
        batch = self.feeds.read_batch(np.full(1 if self.feeds.batch_size else count, index))
        assert batch is not None
        return batch.feeds

    def select_metrics(
        self, model: ir.Model, samples: np.ndarray, metric: MetricOption, has_budget: bool
    ) -> MetricConfigs:
        """Return each output's metric. With `metric="auto"`, the output's producer selects it."""
        values = {str(value.name): value for value in model.graph.outputs}
        outputs = self._run_baseline(*next(self.iterate_batches(samples)))
        selected = {k: select_metric(values[k], y.shape[1:], metric) for k, y in outputs.items()}
        if self._labels is not None:
            match = match_class_output if self._has_classes else match_output
            self._decoder = decoder = match(model, outputs, self._labels)
            kind = Metric.RELATIVE if decoder.task is Task.REGRESSION else Metric.ACCURACY
            selected[decoder.name] = MetricConfig(kind, decoder.threshold, decoder.is_ranked)
        metrics = {name: m or MetricConfig(Metric.RELATIVE, 0.0) for name, m in selected.items()}
        if has_budget and (ambiguous := [name for name, m in selected.items() if m is None]):
            raise create_ambiguity_error(ambiguous[0])
        return metrics

    def compute_drops(
        self, session: Session, samples: np.ndarray, *metric_sets: MetricConfigs
    ) -> list[list[Drop]]:
        """Return the accuracy drop of each output, for each of `metric_sets`."""
        groups = [
            {k: MetricAccumulator(k, m) for k, m in metrics.items()} for metrics in metric_sets
        ]
        for feeds, indices in self.iterate_batches(samples):
            expected = self._run_baseline(feeds, indices)
            actual = self._run_session(session, feeds, indices)
            for metrics, group in zip(metric_sets, groups, strict=True):
                for name, accumulator in group.items():
                    if metrics[name].metric is Metric.ACCURACY:
                        accumulator.add(
                            *self._decode_classes(expected[name], actual[name], indices)
                        )
                    else:
                        accumulator.add(expected[name], actual[name])
        return [[accumulator.compute_drop() for accumulator in group.values()] for group in groups]

    def _decode_classes(
        self, expected: np.ndarray, actual: np.ndarray, indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the classes of both outputs and of the labels, as `cnnx.evaluate` reads them."""
        assert self._decoder is not None and self._labels is not None
        labels = self._decoder.read_labels(self._labels, indices, expected.shape[1:])
        return self._decoder.decode_values(expected), self._decoder.decode_values(actual), labels

    def _run_session(self, session: Session, feeds: Arrays, indices: np.ndarray) -> Arrays:
        outputs = session.run(feeds).items()
        return {name: y[: len(indices)] if self._is_batched else y[None] for name, y in outputs}

    def _run_baseline(self, feeds: Arrays, indices: np.ndarray) -> Arrays:
        if (outputs := self._cache.get(indices.tobytes())) is None:
            outputs = self._run_session(self.baseline, feeds, indices)
            self._cached_bytes += sum(y.nbytes for y in outputs.values())
            if self._cached_bytes <= _MAX_CACHE_BYTES:
                self._cache[indices.tobytes()] = outputs
        return outputs


def _check_finite(feeds: Arrays) -> None:
    for name, x in feeds.items():
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            raise CnnxError(f"The data for {name!r} contains NaN or infinity. Remove such samples.")
