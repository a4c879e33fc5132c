"""Hold a model's outputs for a batch of samples, and rank their class scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cnnx.errors import CnnxError
from cnnx.messages import format_count, format_option
from cnnx.tensor_spec import Arrays

type _Names = Sequence[str] | None


class Ranking(NamedTuple):
    """Each field has one row per sample, in descending order of score."""

    classes: np.ndarray
    scores: np.ndarray
    names: list[list[str]] | None


@dataclass(frozen=True)
class Results:
    """The outputs for one batch of samples.

    - `samples`: each sample's image path, or else its index in the data.
    - `outputs`: an array for each output name, with one row per sample.
    - `top`: for each ranked output, the `classes` (indices), `scores` and `names` (None without
      class names), each with one row per sample, in descending order of score.
    """

    samples: list[str] | list[int]
    outputs: Arrays
    top: dict[str, Ranking] = field(default_factory=dict)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {list(array.shape)}" for name, array in self.outputs.items())
        return f"<Results of {format_count(len(self.samples), 'sample')}; {shapes}>"


def rank_scores(outputs: Arrays, top: int, names: _Names) -> dict[str, Ranking]:
    """Rank each output that has one score vector per sample, of length `len(names)` if set."""
    rows = {
        name: array.reshape(len(array), -1)
        for name, array in outputs.items()
        if array.dtype.kind == "f" or array.dtype in (np.int8, np.uint8)
        if 1 < math.prod(array.shape[1:]) == max(array.shape[1:])
    }
    if not rows:
        specs = ", ".join(f"{k}: {a.dtype}{list(a.shape[1:])}" for k, a in outputs.items())
        raise CnnxError(
            f"No output is a vector of class scores (the outputs per sample are {specs}). "
            f"Omit {format_option('top')} and {format_option('classes')}."
        )
    matching = {k: row for k, row in rows.items() if names is None or row.shape[1] == len(names)}
    if not matching:
        widths = ", ".join(f"{name!r} has {row.shape[1]}" for name, row in rows.items())
        raise CnnxError(
            f"There are {len(names or ())} class names, but output {widths} classes. "
            "Provide one name per class and line, in the model's order."
        )
    return {name: _select_top(scores, top, names) for name, scores in matching.items()}


def rank_sorted_scores(scores: np.ndarray, classes: np.ndarray, top: int, names: _Names) -> Ranking:
    """Rank the `scores` that the model has already selected, whose indices are `classes`."""
    classes = classes.reshape(len(classes), -1).astype(np.int64)
    if names is not None and classes.max(initial=0) >= len(names):
        raise CnnxError(
            f"There are {len(names)} class names, but the model returns the class index "
            f"{classes.max()}. Provide one name per class, in the model's order."
        )
    return _select_top(scores.reshape(classes.shape), top, names, classes)


def _select_top(
    scores: np.ndarray, top: int, names: _Names, classes: np.ndarray | None = None
) -> Ranking:
    order = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :top]
    classes = order if classes is None else np.take_along_axis(classes, order, axis=1)
    top_names = None if names is None else [[names[index] for index in row] for row in classes]
    return Ranking(classes, np.take_along_axis(scores, order, axis=1), top_names)


def to_json_values(array: np.ndarray) -> Any:
    """Return nested lists, with None for NaN and infinity, which JSON cannot represent."""
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    return np.where(np.isfinite(array), array, None).tolist()  # type: ignore[call-overload]
