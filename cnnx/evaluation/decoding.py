"""Convert a model's outputs and the labels to class indices or regression values."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnnx.data.labels import Labels
from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.options import Task
from cnnx.tensor_spec import Arrays
from cnnx.verification.quantized.accuracy_metrics import predict_classes

TOP_K = 5
IGNORED_LABEL = -1
_VOID_PIXEL = 255  # Marks unlabeled pixels in PASCAL VOC, Cityscapes and most other datasets.
_SUM_TOLERANCE = 0.01


class Predictions(NamedTuple):
    """Each field has one row per sample. A position is a pixel, or a value of a regression."""

    values: np.ndarray  # By position: the regression's value, or the class index (-1 for NaN).
    confidences: np.ndarray  # The probability of a classifier's top class; NaN if it is unknown.
    top_classes: np.ndarray  # Up to TOP_K class indices, in descending order of score.

    def select_rows(self, rows: np.ndarray) -> Predictions:
        return Predictions(*(array[rows] for array in self))


@dataclass(frozen=True)
class OutputDecoder:
    """How to read the output `name`."""

    name: str
    task: Task
    class_count: int | None = None  # None for a regression, or if the output does not tell.
    class_axis: int | None = None  # None if each element is one score, class index or value.
    threshold: float = 0.5  # A single score above it means class 1.
    has_probabilities: bool = False  # Whether the scores are probabilities, and not logits.
    has_indices: bool = False  # Whether the output holds class indices, and not scores.
    is_ranked: bool = False  # Whether those are a sample's best classes, in descending order.
    scores_name: str | None = None  # The output with the scores of the ranked classes.

    @property
    def is_binary(self) -> bool:
        return self.class_count == 2 and self.class_axis is None and not self.has_indices

    def decode_values(self, output: np.ndarray) -> np.ndarray:
        """Return `Predictions.values`."""
        rows = output.reshape(len(output), -1)
        if self.task is Task.REGRESSION:
            return rows.astype(np.float64)
        if self.has_indices:
            return (rows[:, :1] if self.is_ranked else rows).astype(np.int64)
        scores = self._get_scores(output)
        flat_scores = scores.reshape(-1, scores.shape[-1])
        return predict_classes(flat_scores, self.threshold).reshape(len(output), -1)

    def decode_outputs(self, outputs: Arrays) -> Predictions:
        output = outputs[self.name]
        values, confidences = self.decode_values(output), np.full(len(output), np.nan)
        if self.task is not Task.CLASSIFICATION:
            return Predictions(values, confidences, np.empty((len(output), 0), np.int64))
        if self.has_indices:
            if self.scores_name is not None:
                confidences = self._compute_confidences(outputs[self.scores_name])
            return Predictions(values, confidences, output.reshape(len(output), -1)[:, :TOP_K])
        scores = self._get_scores(output)[:, 0]
        if self.is_binary:
            scores = np.hstack([1 - scores if self.threshold else np.zeros_like(scores), scores])
        top_classes = np.argsort(-scores, axis=1, kind="stable")[:, :TOP_K]
        top_classes = np.where(values < 0, values, top_classes)
        return Predictions(values, self._compute_confidences(scores), top_classes)

    def read_labels(
        self, labels: Labels, indices: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Return the labels at `indices` like `Predictions.values`, for a sample of `shape`."""
        positions = list(() if self.is_ranked else shape)
        if self.class_axis is not None:
            del positions[self.class_axis - 1]
        if labels.mask_paths:
            from cnnx.data.masks import read_mask

            height, width = positions if len(positions) == 2 else [n for n in positions if n != 1]
            rows = np.stack([read_mask(labels.mask_paths[i], height, width) for i in indices])
        else:
            rows = labels.values[indices]
        if rows.dtype.kind == "f" and not (is_finite := np.isfinite(rows)).all():
            index = indices[np.argwhere(~is_finite)[0, 0]]
            raise CnnxError(f"The label at index {index} is NaN or infinite. Remove that sample.")
        size, position_count = rows[0].size, math.prod(positions)
        if size != position_count and size == position_count * (self.class_count or 0):
            rows = self._convert_one_hot(rows, indices, shape)
        elif size != position_count:
            raise CnnxError(
                f"The label at index {indices[0]} has the shape {list(rows.shape[1:])}, but output "
                f"{self.name!r} has {list(shape)}. Resize the labels to the output."
            )
        rows = rows.reshape(len(rows), -1)
        if self.task is Task.REGRESSION:
            return rows.astype(np.float64)
        return self._check_class_indices(rows, indices)

    def _compute_confidences(self, scores: np.ndarray) -> np.ndarray:
        scores = scores.reshape(len(scores), -1).astype(np.float64)
        if self.has_probabilities:
            return scores.max(1)
        with np.errstate(all="ignore"):
            return 1 / np.exp(scores - scores.max(1, keepdims=True)).sum(1)

    def _get_scores(self, output: np.ndarray) -> np.ndarray:
        """Return floats of shape (samples, positions, classes), or one score for two classes."""
        scores = output if output.dtype == np.float64 else output.astype(np.float32, copy=False)
        if self.class_axis is None:
            return scores.reshape(len(scores), -1, 1)
        scores = np.moveaxis(scores, self.class_axis, -1)
        return scores.reshape(len(scores), -1, scores.shape[-1])

    def _convert_one_hot(
        self, rows: np.ndarray, indices: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        if self.class_axis is not None and rows.shape[1:] == shape:
            rows = np.moveaxis(rows, self.class_axis, -1)
        rows = rows.reshape(len(rows), -1, self.class_count or 1)
        is_void = ~rows.any(-1) & (self.task is Task.SEGMENTATION)
        if not (is_valid := is_distribution(rows) | is_void).all():
            raise CnnxError(
                f"The label at index {indices[np.argwhere(~is_valid)[0, 0]]} is not one-hot. Pass "
                f"one class per sample, or {format_option('task', 'regression')} for other targets."
            )
        return np.where(is_void, IGNORED_LABEL, rows.argmax(-1))

    def _check_class_indices(self, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
        classes, limit = rows.astype(np.int64), self.class_count or math.inf
        is_valid = classes == rows
        if self.task is Task.SEGMENTATION:
            is_void = (classes == _VOID_PIXEL) & ((self.class_count or 0) <= _VOID_PIXEL)
            if self.is_binary and not (classes == 1).any():  # A black and white mask.
                classes[is_void] = 1
            elif not self.is_binary:
                classes[is_void] = IGNORED_LABEL
            is_valid &= classes >= IGNORED_LABEL
        else:
            is_valid &= classes >= 0
        if not (is_valid := is_valid & (classes < limit)).all():
            row, position = np.argwhere(~is_valid)[0]
            count = f"has {self.class_count} classes" if self.class_count else "holds classes"
            raise CnnxError(
                f"The label at index {indices[row]} is {rows[row, position]:g}, but output "
                f"{self.name!r} {count}. Pass class indices, counted from 0."
            )
        return classes


def is_in_unit_interval(values: np.ndarray) -> bool:
    return not ((values < 0) | (values > 1)).any()


def is_distribution(rows: np.ndarray, axis: int = -1) -> np.ndarray:
    return (rows >= 0).all(axis) & (np.abs(rows.sum(axis, np.float64) - 1) <= _SUM_TOLERANCE)
