"""Format an evaluation as the tables that the console and the HTML report share."""

from collections.abc import Callable
from typing import NamedTuple

from cnnx.evaluation.decoding import TOP_K
from cnnx.evaluation.results import Evaluation, Interval, ModelEvaluation
from cnnx.messages import format_count, format_list
from cnnx.options import Task


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def format_title(evaluation: Evaluation) -> str:
    title = f"{evaluation.task.capitalize()} of {format_count(evaluation.sample_count, 'sample')}"
    count = len(evaluation.models[0].classes)
    return f"{title} into {count:,} classes" if count else title


def format_verdict(evaluation: Evaluation) -> str | None:
    """Return None without a required accuracy."""
    if evaluation.min_accuracy is None:
        return None
    metric = "mean IoU" if evaluation.task is Task.SEGMENTATION else "top-1 accuracy"
    if evaluation.passed:
        return f"Passed: the {metric} is at least {evaluation.min_accuracy:g}%."
    failed = [f"{m.name} ({format_percent(m.accuracy)})" for m in evaluation.failed_models]
    return f"The {metric} is below {evaluation.min_accuracy:g}% for {format_list(failed)}."


def create_model_table(evaluation: Evaluation) -> Table:
    """Return a row for each model, with the columns that apply."""
    first = evaluation.models[0]
    has_top5 = len(first.classes) > TOP_K

    def compare(format_cell: Callable[[ModelEvaluation], str]) -> Callable[[ModelEvaluation], str]:
        return lambda model: "-" if model is first else format_cell(model)

    columns: dict[str, Callable[[ModelEvaluation], str]] = {
        "Model": lambda m: m.name,
        "Output": lambda m: m.output,
        "Top-1 (95% CI)": lambda m: _format_accuracy(m.top1, m.top1_interval),
        "Top-5 (95% CI)": lambda m: _format_accuracy(m.top5, m.top5_interval) if has_top5 else "-",
        "Mean IoU": lambda m: format_percent(m.mean_iou),
        "Pixel accuracy": lambda m: format_percent(m.pixel_accuracy),
        "MAE": lambda m: _format_number(m.mae),
        "RMSE": lambda m: _format_number(m.rmse),
        "Drop": compare(_format_drop),
        "Agreement": compare(lambda m: format_percent(m.agreement)),
        "RMS difference": compare(lambda m: _format_number(m.rms_difference)),
    }
    cells = {
        title: list(map(format_cell, evaluation.models)) for title, format_cell in columns.items()
    }
    cells = {title: column for title, column in cells.items() if set(column) != {"-"}}
    return Table(list(cells), list(map(list, zip(*cells.values(), strict=True))))


def create_class_table(evaluation: Evaluation, max_count: int) -> Table:
    """Return a row for each class, or for the `max_count` with the first model's lowest recall."""
    classes = evaluation.models[0].classes
    indices = list(range(len(classes)))
    if len(classes) > max_count:
        labeled = (index for index in indices if classes[index].support)
        indices = sorted(labeled, key=lambda index: classes[index].recall or 0)[:max_count]
    is_segmentation = evaluation.task is Task.SEGMENTATION
    titles = ["Precision", "Recall", *["IoU"] * is_segmentation]
    suffixes = [f" {n}" for n in range(1, len(evaluation.models) + 1)]
    suffixes = suffixes if len(suffixes) > 1 else [""]
    header = ["Index", "Class", "Pixels" if is_segmentation else "Samples"]
    rows = [[str(index), classes[index].name, f"{classes[index].support:,}"] for index in indices]
    for model, suffix in zip(evaluation.models, suffixes, strict=True):
        header += [title + suffix for title in titles]
        for index, row in zip(indices, rows, strict=True):
            metrics = model.classes[index] if index < len(model.classes) else None
            row += [format_percent(getattr(metrics, title.lower(), None)) for title in titles]
    return Table(header, rows)


def _format_accuracy(fraction: float | None, interval: Interval | None) -> str:
    if interval is None:
        return "-"
    return f"{format_percent(fraction)} ({100 * interval[0]:.1f}-{100 * interval[1]:.1f})"


def _format_drop(model: ModelEvaluation) -> str:
    if model.drop is None or model.drop_margin is None:
        return "-"
    return f"{100 * model.drop:z.2f} +-{100 * model.drop_margin:.2f}"


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
