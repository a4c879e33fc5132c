"""Accumulate the metrics, the agreement and the examples of several models on the same samples."""

import itertools
from collections.abc import Sequence

import numpy as np

from cnnx.data import Feeds
from cnnx.errors import CnnxError
from cnnx.evaluation.decoding import OutputDecoder, Predictions
from cnnx.evaluation.examples import ExampleHeap
from cnnx.evaluation.metrics import ConfusionAccumulator, ErrorAccumulator
from cnnx.evaluation.results import Evaluation, Example, ModelEvaluation
from cnnx.messages import format_count
from cnnx.options import Task
from cnnx.verification.quantized.accuracy_metrics import Metric, MetricAccumulator, MetricConfig

_MAX_DISPLAYED_VALUES = 3


class _ModelTotals:
    def __init__(self, name: str, decoder: OutputDecoder):
        self.name, self.decoder = name, decoder
        self.confusion, self.errors = ConfusionAccumulator(decoder), ErrorAccumulator()
        self.drop = MetricAccumulator(decoder.name, MetricConfig(Metric.ACCURACY))
        self.differences, self.examples = ErrorAccumulator(), ExampleHeap()
        self.nan_count = 0


class Comparison:
    """Its memory depends on the numbers of models and classes, and not on that of samples."""

    def __init__(
        self, names: Sequence[str], decoders: Sequence[OutputDecoder], class_names: Sequence[str]
    ):
        self._models = list(map(_ModelTotals, names, decoders, strict=True))
        self._task, self._class_names = decoders[0].task, class_names
        self._disagreements = ExampleHeap()
        self._equal_counts = np.zeros((len(names), len(names)), np.int64)
        self._sample_count = self._position_count = self._ignored_count = 0
        self._has_labels = False

    def add(
        self,
        indices: np.ndarray,
        files: Sequence[str],
        labels: np.ndarray | None,
        predictions: Sequence[Predictions],
    ) -> None:
        """Add one batch. `files` has the path of each row, if the samples are images."""
        first = predictions[0].values
        for model, actual in zip(self._models, predictions, strict=True):
            if actual.values.shape != first.shape:
                raise CnnxError(
                    f"{model.name} gives {actual.values.shape[1]:,} values for a sample, but "
                    f"{self._models[0].name} gives {first.shape[1]:,}. Evaluate them separately."
                )

        def create_example(row: int) -> Example:
            sample = files[row] if files else int(indices[row])
            label = None if labels is None else self._format_values(labels[row])
            reference = first if labels is None else labels
            texts = [self._format_prediction(p, reference, row) for p in predictions]
            return Example(sample, label, texts)

        self._sample_count += len(indices)
        self._position_count += first.size
        self._has_labels = labels is not None
        is_regression = self._task is Task.REGRESSION
        for model, actual in zip(self._models, predictions, strict=True):
            is_nan = np.isnan(actual.values) if is_regression else actual.values < 0
            model.nan_count += int(is_nan.any(1).sum())
            if is_regression:
                model.differences.add(first, actual.values)
            if labels is None:
                continue
            if is_regression:
                model.errors.add(labels, actual.values)
            else:
                model.confusion.add(labels, actual)
                model.drop.add(first, actual.values, labels)
            model.examples.add(self._score_difference(labels, actual), indices, create_example)
        if labels is not None and not is_regression:
            self._ignored_count += int((labels < 0).sum())
        if len(predictions) > 1:
            for (i, a), (j, b) in itertools.combinations(enumerate(predictions), 2):
                self._equal_counts[i, j] += (a.values == b.values).sum()
            scores = np.max([self._score_difference(first, p) for p in predictions[1:]], axis=0)
            self._disagreements.add(scores, indices, create_example)

    def add_thumbnails(self, feeds: Feeds, offset: int) -> None:
        for heap in (self._disagreements, *(model.examples for model in self._models)):
            heap.add_thumbnails(feeds, offset)

    def create_evaluation(self) -> Evaluation:
        results = [self._create_result(model) for model in self._models]
        evaluation = Evaluation(self._task, self._sample_count, results)
        evaluation.disagreements = self._disagreements.list_examples()
        if self._task is not Task.REGRESSION:
            fractions = (self._equal_counts + self._equal_counts.T) / self._position_count
            evaluation.agreement = (fractions + np.eye(len(results))).tolist()
            for result, agreement in zip(results, evaluation.agreement[0], strict=True):
                result.agreement = agreement
        if self._ignored_count:
            pixels = format_count(self._ignored_count, "unlabeled pixel")
            evaluation.notes.append(f"Ignored {pixels}, which have the value 255 or -1.")
        for model in self._models:
            if model.nan_count:
                samples = format_count(model.nan_count, "sample")
                evaluation.notes.append(f"{model.name} gives NaN, which is an error, on {samples}.")
        return evaluation

    def _create_result(self, model: _ModelTotals) -> ModelEvaluation:
        result = ModelEvaluation(model.name, model.decoder.name)
        result.errors = model.examples.list_examples()
        if self._task is Task.REGRESSION:
            result.rms_difference = model.differences.rmse
            if self._has_labels:
                result.mae, result.rmse = model.errors.mae, model.errors.rmse
        elif self._has_labels:
            model.confusion.fill_result(result, self._class_names)
            drop = model.drop.compute_drop()
            result.drop, result.drop_margin = drop.points / 100, drop.margin / 100
        return result

    def _score_difference(self, expected: np.ndarray, actual: Predictions) -> np.ndarray:
        """Return a score for each row, which is positive if `actual` differs from `expected`."""
        if self._task is Task.REGRESSION:
            with np.errstate(all="ignore"):
                return np.nan_to_num(np.abs(actual.values - expected).mean(1), nan=np.inf)
        fractions = ((actual.values != expected) & (expected >= 0)).mean(1)
        return fractions * (1 + np.nan_to_num(actual.confidences))

    def _format_prediction(self, predictions: Predictions, reference: np.ndarray, row: int) -> str:
        values, confidence = predictions.values[row], predictions.confidences[row]
        if self._task is Task.SEGMENTATION:
            is_labeled = reference[row] >= 0
            fraction = (values != reference[row])[is_labeled].sum() / max(is_labeled.sum(), 1)
            return f"{fraction:.1%} of pixels {'wrong' if self._has_labels else 'differ'}"
        suffix = "" if np.isnan(confidence) else f" ({confidence:.1%})"
        return f"{self._format_values(values)}{suffix}"

    def _format_values(self, values: np.ndarray) -> str | None:
        if self._task is Task.SEGMENTATION:
            return None
        if self._task is Task.REGRESSION:
            texts = [f"{value:.4g}" for value in values[:_MAX_DISPLAYED_VALUES]]
            return ", ".join([*texts, *["..."] * (len(values) > _MAX_DISPLAYED_VALUES)])
        if (index := int(values[0])) < 0:
            return "NaN"
        return self._class_names[index] if index < len(self._class_names) else str(index)
