"""Accumulate one model's metrics against the labels, batch by batch."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean

import numpy as np

from cnnx.errors import CnnxError
from cnnx.evaluation.decoding import TOP_K, OutputDecoder, Predictions
from cnnx.evaluation.results import ClassMetrics, Interval, ModelEvaluation
from cnnx.messages import format_option
from cnnx.options import Task

_Z_SCORE = NormalDist().inv_cdf(0.975)
_MAX_CLASS_COUNT = 1 << 20


def compute_wilson_interval(successes: int, count: int) -> Interval:
    """Return the 95% interval of a proportion. Unlike the normal one, it holds near 0 and 1."""
    center = successes + _Z_SCORE**2 / 2
    radius = _Z_SCORE * math.sqrt(successes * (count - successes) / count + _Z_SCORE**2 / 4)
    low, high = ((center + sign * radius) / (count + _Z_SCORE**2) for sign in (-1, 1))
    return low if successes else 0.0, high if successes < count else 1.0


class ErrorAccumulator:
    """Sums the absolute and the squared differences between two arrays."""

    def __init__(self) -> None:
        self._count, self._absolute_sum, self._square_sum = 0, 0.0, 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            errors = np.abs(actual - expected)
            self._count += errors.size
            self._absolute_sum += float(errors.sum())
            self._square_sum += float(np.square(errors).sum())

    @property
    def mae(self) -> float:
        return self._absolute_sum / self._count

    @property
    def rmse(self) -> float:
        return math.sqrt(self._square_sum / self._count)


class ConfusionAccumulator:
    """Counts (label, prediction) pairs sparsely, since a dense matrix grows with the square."""

    def __init__(self, decoder: OutputDecoder):
        self._decoder = decoder
        self._counts: Counter[tuple[int, int]] = Counter()
        self._top_k_hits: int | None = 0

    def add(self, labels: np.ndarray, predictions: Predictions) -> None:
        is_labeled = labels >= 0
        classes, expected = np.maximum(predictions.values[is_labeled], -1), labels[is_labeled]
        limit = self._decoder.class_count or _MAX_CLASS_COUNT
        if (highest := max(classes.max(initial=0), expected.max(initial=0))) >= limit:
            raise CnnxError(
                f"Output {self._decoder.name!r} or the labels have the class index {highest}, but "
                f"the limit is {limit:,} classes. Name every class with {format_option('classes')}."
            )
        codes, counts = np.unique(expected * (limit + 1) + classes + 1, return_counts=True)
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
            self._counts[code // (limit + 1), code % (limit + 1) - 1] += count
        if predictions.top_classes.shape[1] < min(TOP_K, limit):
            self._top_k_hits = None
        elif self._top_k_hits is not None:
            self._top_k_hits += int((predictions.top_classes == labels).any(1).sum())

    def fill_result(self, result: ModelEvaluation, class_names: Sequence[str]) -> None:
        if not (total := self._counts.total()):
            raise CnnxError("Every pixel of the labels is -1 or 255, which mark unlabeled pixels.")
        class_count = self._decoder.class_count or max(map(max, self._counts)) + 1
        supports, predicted = Counter[int](), Counter[int]()
        for (label, prediction), count in self._counts.items():
            supports[label] += count
            predicted[prediction] += count
        for index in range(class_count):
            hits, support = self._counts[index, index], supports[index]
            denominators = predicted[index], support, support + predicted[index] - hits
            name = class_names[index] if index < len(class_names) else str(index)
            ratios = (hits / count if count else None for count in denominators)
            result.classes.append(ClassMetrics(name, support, *ratios))
        result.confusion = dict(sorted(self._counts.items()))
        correct = sum(count for (i, j), count in self._counts.items() if i == j)
        if self._decoder.task is Task.SEGMENTATION:
            result.pixel_accuracy = correct / total
            result.mean_iou = fmean(c.iou for c in result.classes if c.iou is not None)
            return
        result.top1, result.top1_interval = correct / total, compute_wilson_interval(correct, total)
        if (hit_count := self._top_k_hits) is not None:
            result.top5 = hit_count / total
            result.top5_interval = compute_wilson_interval(hit_count, total)
