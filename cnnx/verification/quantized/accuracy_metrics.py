"""Accumulate the accuracy drop of a quantized model against its float model, batch by batch."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnnx.messages import format_count
from cnnx.verification.tolerance.error_metrics import compute_absolute_error, replace_nonfinite

_Z_SCORE = 2.0
_RULE_OF_THREE = 3.0  # With no error in n samples, the rate is below 3 / n at 95% confidence.
_MIN_SAMPLE_COUNT = 30


class Metric(enum.StrEnum):
    ACCURACY = "top-1 accuracy"
    AGREEMENT = "top-1 agreement"
    RELATIVE = "relative error"
    EQUALITY = "equal elements"


class MetricConfig(NamedTuple):
    """For an output with a single score, a value above `threshold` means class 1.

    If `is_ranked`, the output holds class indices in descending order of score.
    """

    metric: Metric
    threshold: float = 0.5
    is_ranked: bool = False


@dataclass(frozen=True)
class Drop:
    """The accuracy drop of one output after quantization.

    `output`: the output's name.
    `metric`: "top-1 accuracy", "top-1 agreement", "relative error" or "equal elements".
    `samples`: the number of evaluated samples.
    `before`: the float model's value of `metric`, in percent.
    `points`: the drop in percentage points; negative for an improvement.
    `margin`: the margin of error of `points`, which is two standard errors.
    """

    output: str
    metric: Metric
    samples: int
    before: float
    points: float
    margin: float

    @property
    def after(self) -> float:
        """The quantized model's value of `metric`, in percent."""
        return self.before + (self.points if self.metric is Metric.RELATIVE else -self.points)

    @property
    def ceiling(self) -> float:
        """The upper confidence bound of `points`."""
        if self.metric is not Metric.RELATIVE:
            return self.points + max(self.margin, 100 * _RULE_OF_THREE / self.samples)
        return self.points + self.margin if self.samples >= _MIN_SAMPLE_COUNT else math.inf

    def __str__(self) -> str:
        change = f"goes from {self.before:.2f}% to {self.after:.2f}%"
        return (
            f"{self.metric} of {self.output!r} {change} on {format_count(self.samples, 'sample')}"
        )


class MetricAccumulator:
    """Sums a loss and a weight for each sample. The drop derives from the ratio of the sums."""

    def __init__(self, output: str, config: MetricConfig):
        self._output, self._metric, self._threshold = output, config.metric, config.threshold
        self._is_ranked = config.is_ranked
        self._count, self._correct = 0, 0.0
        self._sums, self._products = np.zeros(2), np.zeros((2, 2))

    def add(
        self, expected: np.ndarray, actual: np.ndarray, labels: np.ndarray | None = None
    ) -> None:
        """Add a batch, with the samples on axis 0. Positions with a negative label are ignored."""
        if self._is_ranked:
            expected, actual = expected[..., :1], actual[..., :1]
        count = len(expected)
        weights = np.ones(count)
        with np.errstate(all="ignore"):
            if expected.shape != actual.shape:
                losses = np.ones(count)
            elif self._metric is Metric.RELATIVE:
                losses = (compute_absolute_error(actual, expected).reshape(count, -1) ** 2).sum(1)
                weights = (replace_nonfinite(expected).reshape(count, -1) ** 2).sum(1)
            elif self._metric is Metric.EQUALITY:
                losses = (expected != actual).reshape(count, -1).sum(1) / max(expected[0].size, 1)
            else:
                before, after = (predict_classes(y, self._threshold) for y in (expected, actual))
                targets = before if self._metric is Metric.AGREEMENT or labels is None else labels
                is_counted = (targets.reshape(before.shape) >= 0) | (targets is before)
                matches = (y == targets.reshape(before.shape) for y in (before, after))
                scores = [(is_match & is_counted).mean(1) for is_match in matches]
                losses, weights = scores[0] - scores[1], is_counted.mean(1)
                self._correct += scores[0].sum()
            pairs = np.stack([losses, weights])
            self._count += count
            self._sums += pairs.sum(1)
            self._products += pairs @ pairs.T

    def compute_drop(self) -> Drop:
        loss, weight = self._sums
        with np.errstate(all="ignore"):
            ratio = loss / weight if loss else 0.0
            variance = np.array([1, -ratio]) @ self._products @ np.array([1, -ratio])
            high = ratio + (_Z_SCORE * math.sqrt(abs(variance)) / weight if variance else 0.0)
        before = 100 * self._correct / (weight or 1) if self._metric is Metric.ACCURACY else 100.0
        if self._metric is Metric.RELATIVE:
            before, ratio, high = 0.0, math.sqrt(ratio), math.sqrt(high)
        points, margin = float(100 * ratio), float(100 * (high - ratio))
        if not math.isfinite(points + margin):
            points, margin = math.inf, 0.0
        return Drop(self._output, self._metric, self._count, float(before), points, margin)


def get_class_scores(output: np.ndarray) -> np.ndarray:
    """Reshape to (samples, positions, classes); classes are the last axis whose size is not 1."""
    classes = next((size for size in reversed(output.shape[1:]) if size != 1), 1)
    return output.reshape(len(output), -1, classes)


def predict_classes(output: np.ndarray, threshold: float) -> np.ndarray:
    """Return class indices of shape (samples, positions), with -1 where a score is NaN."""
    if output.dtype.kind != "f":  # The output already holds class indices.
        return output.reshape(len(output), -1)
    scores = get_class_scores(output)
    classes = scores.argmax(-1) if scores.shape[-1] > 1 else scores[..., 0] > threshold
    return np.where(np.isnan(scores).any(-1), -1, classes)
