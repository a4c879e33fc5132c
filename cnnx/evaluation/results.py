"""The results of `cnnx.evaluate`."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from cnnx.messages import format_count
from cnnx.options import Task

type Interval = tuple[float, float]


@dataclass(frozen=True)
class ClassMetrics:
    """The metrics of one class, as fractions. One is None if its denominator is 0.

    `name`: The class's name, or else its index as text.
    `support`: The number of samples, or of pixels, that have this label.
    `precision`: The fraction of the predictions of this class that are correct.
    `recall`: The fraction of `support` that is predicted correctly.
    `iou`: The intersection over union of the labels and the predictions.
    """

    name: str
    support: int
    precision: float | None
    recall: float | None
    iou: float | None


@dataclass
class Example:
    """One sample of `ModelEvaluation.errors` or `Evaluation.disagreements`.

    `sample`: The image's path, or else the sample's index in the data.
    `label`: Its label as text; None without labels, or for a mask.
    `predictions`: Each model's class and confidence, value, or pixel accuracy, as text.
    """

    sample: str | int
    label: str | None
    predictions: list[str]
    thumbnail: str | None = field(default=None, repr=False)  # A data URL, for the HTML report.


@dataclass
class ModelEvaluation:
    """The metrics of one model. Accuracies are fractions; a metric that does not apply is None.

    `name`: The model's path, or the name of an in-memory model.
    `output`: The output that was evaluated.
    `top1`, `top5`: The top-1 and top-5 accuracy.
    `top1_interval`, `top5_interval`: Their 95% Wilson score intervals.
    `mean_iou`, `pixel_accuracy`: For segmentation. The mean omits classes that never occur.
    `mae`, `rmse`: For regression, the mean absolute and root mean square error.
    `agreement`: The fraction of samples, or pixels, with the same class as in the first model.
    `drop`, `drop_margin`: The first model's accuracy minus this one's, and two standard errors.
    `rms_difference`: For regression, the root mean square difference from the first model.
    `classes`: The `ClassMetrics` of each class, by index.
    `confusion`: The count of each (label, prediction) pair that occurs; -1 is a NaN prediction.
    `errors`: The most confident errors, or the largest ones, as `Example` objects.
    """

    name: str
    output: str
    top1: float | None = None
    top1_interval: Interval | None = None
    top5: float | None = None
    top5_interval: Interval | None = None
    mean_iou: float | None = None
    pixel_accuracy: float | None = None
    mae: float | None = None
    rmse: float | None = None
    agreement: float | None = None
    drop: float | None = None
    drop_margin: float | None = None
    rms_difference: float | None = None
    classes: list[ClassMetrics] = field(default_factory=list, repr=False)
    confusion: dict[tuple[int, int], int] = field(default_factory=dict, repr=False)
    errors: list[Example] = field(default_factory=list, repr=False)

    @property
    def accuracy(self) -> float | None:
        """The metric that `min_accuracy` applies to: `top1`, or else `mean_iou`."""
        return self.mean_iou if self.top1 is None else self.top1


@dataclass
class Evaluation:
    """The result of `cnnx.evaluate`.

    `task`: "classification", "segmentation" or "regression".
    `sample_count`: The number of samples that every model ran on.
    `models`: A `ModelEvaluation` for each model, in the order given.
    `agreement`: For each pair of classifiers, `agreement[i][j]` is the fraction of equal classes.
    `disagreements`: The `Example` objects on which the models differ most confidently.
    `min_accuracy`: The required accuracy in percent, or None.
    `skipped`: One message for each image that was unreadable or too small for a model.
    `notes`: Warnings about the data and the outputs.
    """

    task: Task
    sample_count: int
    models: list[ModelEvaluation]
    agreement: list[list[float]] = field(default_factory=list)
    disagreements: list[Example] = field(default_factory=list)
    min_accuracy: float | None = None
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        counts = format_count(len(self.models), "model"), format_count(self.sample_count, "sample")
        return f"<Evaluation of {counts[0]} on {counts[1]}: {self.task}>"

    @property
    def failed_models(self) -> list[ModelEvaluation]:
        """The models whose accuracy is below `min_accuracy`."""
        minimum = (self.min_accuracy or 0) - 1e-9  # 100 * 0.29 rounds to below 29.
        return [model for model in self.models if 100 * (model.accuracy or 0) < minimum]

    @property
    def passed(self) -> bool:
        """Whether every model reaches `min_accuracy`."""
        return not self.failed_models

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable dict, with `confusion` as [label, prediction, count] rows."""
        fields = asdict(self, dict_factory=_create_json_object)
        return {"passed": self.passed} | fields


def _create_json_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {key: value for key, value in items if key != "thumbnail"}
    if "confusion" in fields:
        fields["confusion"] = [[*pair, count] for pair, count in fields["confusion"].items()]
    nonfinite = [k for k, v in fields.items() if isinstance(v, float) and not math.isfinite(v)]
    return fields | dict.fromkeys(nonfinite)
