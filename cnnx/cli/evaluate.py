"""`cnnx evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import cnnx
from cnnx.cli import options
from cnnx.cli.console import EXIT_CHECK_FAILED, EXIT_INVALID_INPUT, open_reporter
from cnnx.cli.formatting import Lines, format_notes, format_table
from cnnx.messages import format_count

_MODELS_HELP = "ONNX files, or sources as for export. The others are compared with the first."
_DATA_HELP = (
    "A directory of class subdirectories or of images, a CSV file of file names and labels, or a "
    ".npy, .npz, IDX or CSV file. Repeat the flag for a model with several inputs."
)
_LABELS_HELP = (
    "Labels that the data does not hold: a CSV file of file names and labels, a directory of "
    "masks, or a file with each sample's class, one-hot row, mask or target."
)
_MIN_ACCURACY_HELP = "Exit with 1 if a model's top-1 accuracy, or mean IoU, is lower."
_MAX_CLASS_COUNT, _MAX_SKIPPED_COUNT = 20, 5


def evaluate_models(
    context: Context,
    models: Annotated[list[str], Argument(metavar="MODEL...", help=_MODELS_HELP)],
    data: Annotated[list[Path], Option(metavar="PATH", help=_DATA_HELP)],
    labels: Annotated[Path | None, Option(metavar="PATH", help=_LABELS_HELP)] = None,
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="Class names, in the model's order.")
    ] = None,
    min_accuracy: Annotated[
        float | None, Option(metavar="PERCENT", help=_MIN_ACCURACY_HELP)
    ] = None,
    task: Annotated[
        str, Option(metavar="TASK", help="classification, segmentation or regression.")
    ] = "auto",
    output_name: Annotated[
        str | None, Option(metavar="NAME", help="The output to evaluate, if several fit.")
    ] = None,
    pixel_scale: options.PixelScale = None,
    resize: Annotated[
        str | None, Option(metavar="stretch|center-crop|letterbox", help="How to fit images.")
    ] = None,
    interpolation: Annotated[
        str | None, Option(metavar="antialiased|bilinear|nearest", help="How to resample images.")
    ] = None,
    provider: options.Provider = "cpu",
    threads: options.Threads = None,
    signature: options.Signature = None,
    weights: options.Weights = None,
    custom_objects: options.CustomObjects = None,
    trust: options.Trust = False,
    report: options.Report = None,
    json: options.Json = False,
) -> None:
    """Measure models' accuracy and agreement on the same samples."""
    with open_reporter(context) as (reporter, arguments):
        evaluation = cnnx.evaluate(**arguments)
        reporter.print_result(evaluation.to_dict(), _format_evaluation(evaluation, report))
    if not evaluation.passed:
        raise Exit(EXIT_CHECK_FAILED)
    if evaluation.skipped:
        raise Exit(EXIT_INVALID_INPUT)


def _format_evaluation(evaluation: cnnx.Evaluation, report_path: Path | None) -> Lines:
    from cnnx.evaluation import summary  # NumPy would slow down `cnnx --help`.

    yield summary.format_title(evaluation), "bold"
    if class_count := len(evaluation.models[0].classes):
        table = summary.create_class_table(evaluation, _MAX_CLASS_COUNT)
        yield from format_table(*table)
        if class_count > len(table.rows):
            yield "These classes have the lowest recall; --json lists all of them.", ""
    table = summary.create_model_table(evaluation)
    if len(table.rows) > 1:
        for number, row in enumerate(table.rows, 1):
            row[0] = f"{number} {row[0]}"
    yield from format_table(*table)
    yield from format_notes([*evaluation.notes, *evaluation.skipped[:_MAX_SKIPPED_COUNT]])
    if evaluation.skipped:
        yield f"Skipped {format_count(len(evaluation.skipped), 'image')}.", "bold yellow"
    if report_path:
        yield f"Wrote {report_path}", ""
    if verdict := summary.format_verdict(evaluation):
        yield verdict, "bold green" if evaluation.passed else "bold red"
