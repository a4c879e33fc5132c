"""Render an evaluation as one HTML page, without scripts or external resources."""

import math
from typing import NamedTuple

from cnnx.evaluation import summary
from cnnx.evaluation.results import Evaluation, ModelEvaluation
from cnnx.html_templates import create_template_environment
from cnnx.options import Task

_MAX_MATRIX_CLASSES = 24
_MAX_TABLE_CLASSES = 1000


class _Cell(NamedTuple):
    text: str
    tooltip: str
    style: str


class _Matrix(NamedTuple):
    names: list[str]
    rows: list[list[_Cell]]


def render_html_report(evaluation: Evaluation) -> str:
    environment = create_template_environment(__package__)
    indices = _select_classes(evaluation.models[0])
    return environment.get_template("report.html.jinja").render(
        evaluation=evaluation,
        summary=summary,
        class_table=summary.create_class_table(evaluation, _MAX_TABLE_CLASSES),
        matrices=[_create_matrix(model, indices, evaluation.task) for model in evaluation.models],
    )


def _select_classes(model: ModelEvaluation) -> list[int]:
    """Return all classes if they fit, or else those of the most frequent confusions."""
    if len(model.classes) <= _MAX_MATRIX_CLASSES:
        return list(range(len(model.classes)))
    pairs = sorted(model.confusion, key=lambda pair: (pair[0] == pair[1], -model.confusion[pair]))
    indices = dict.fromkeys(index for pair in pairs for index in pair if index >= 0)
    return sorted(list(indices)[:_MAX_MATRIX_CLASSES])


def _create_matrix(model: ModelEvaluation, indices: list[int], task: Task) -> _Matrix:
    classes = [model.classes[index] for index in indices if index < len(model.classes)]
    rows = []
    for label, expected in zip(indices, classes, strict=False):
        row = []
        for prediction, actual in zip(indices, classes, strict=False):
            count = model.confusion.get((label, prediction), 0)
            fraction = count / (expected.support or 1)
            text = f"{100 * fraction:.2g}" if fraction < 0.995 else "100"
            text = str(count) if task is Task.CLASSIFICATION else text if fraction >= 1e-3 else "0"
            # The square root keeps rare confusions visible.
            lightness = 97 - 62 * math.sqrt(fraction)
            color = f"hsl({212 if label == prediction else 4} 70% {lightness:.0f}%)"
            style = f"background: {color}; color: {'#fff' if lightness < 55 else 'inherit'}"
            tooltip = f"{expected.name} predicted as {actual.name}: {count:,} ({fraction:.1%})"
            row.append(_Cell(text, tooltip, style) if count else _Cell("", tooltip, ""))
        rows.append(row)
    return _Matrix([metrics.name for metrics in classes], rows)
