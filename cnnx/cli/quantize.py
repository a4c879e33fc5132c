"""`cnnx quantize`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

import cnnx
from cnnx.cli import options
from cnnx.cli.console import EXIT_CHECK_FAILED, open_reporter
from cnnx.cli.formatting import Lines, format_notes
from cnnx.messages import format_count, format_list, format_size

_DATA_HELP = (
    "Real samples: a directory of images, or a .npy, .npz, IDX or CSV file. Half of them are held "
    "out for evaluation. Repeat the flag for a model with several inputs."
)
_LABELS_HELP = (
    "A directory of class subdirectories or a CSV file of file names and labels, either of which "
    "is also the default of --data; a directory of masks; or a file with each sample's class."
)
_BUDGET_HELP = (
    "The accuracy budget, in percentage points of top-1 accuracy with --labels, and otherwise of "
    "top-1 agreement or relative error. 100 disables it."
)


def quantize_model(
    context: Context,
    model: options.Model,
    output: options.Output,
    data: Annotated[list[Path] | None, Option(metavar="PATH", help=_DATA_HELP)] = None,
    labels: Annotated[Path | None, Option(metavar="PATH", help=_LABELS_HELP)] = None,
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="Class names, in the model's order.")
    ] = None,
    max_drop: Annotated[float, Option(metavar="POINTS", help=_BUDGET_HELP)] = 1.0,
    to: Annotated[str, Option(metavar="int8|fp16", help="fp16 is for CUDA.")] = "int8",
    target: options.FileTarget = None,
    allow_slower: Annotated[
        bool, Option("--allow-slower", help="Write the smaller file even if it is slower.")
    ] = False,
    metric: options.Metric = "auto",
    full_range: Annotated[
        bool, Option("--full-range", help="Use 8-bit weights, which saturate on x86 without VNNI.")
    ] = False,
    pixel_scale: options.PixelScale = None,
    threads: options.Threads = None,
    batch: Annotated[int, Option(metavar="N", help="The batch size for timing.")] = 1,
    seed: Annotated[int, Option(min=0, help="The seed of the held-out split.")] = 0,
    json: options.Json = False,
) -> None:
    """Write an int8 or fp16 file within an accuracy budget."""
    with open_reporter(context) as (reporter, arguments):
        arguments["data"] = data or None
        try:
            report = cnnx.quantize(**arguments)
        except cnnx.BudgetError as error:
            reporter.print_error(str(error), error.report.to_dict())
            raise Exit(EXIT_CHECK_FAILED) from error
        reporter.print_result(report.to_dict(), _format_report(report))


def _format_report(report: cnnx.QuantizationReport) -> Lines:
    layers = format_count(report.lowered, "layer")
    yield f"Wrote {report.path}, with {layers} in {report.to}", "bold"
    if report.size:
        yield f"  size      {' -> '.join(map(format_size, report.size))}", ""
    if report.latency:
        latencies = " -> ".join(f"{seconds * 1e3:.3g} ms" for seconds in report.latency)
        yield f"  latency   {latencies} ({report.speedup:.2f}x)", ""
    for drop in report.drops:
        scores = f"{drop.before:.2f}% -> {drop.after:.2f}% (+-{drop.margin:.2f})"
        yield f"  accuracy  {scores}: {drop.metric} of {drop.output!r}", ""
    split = "held out" if report.has_budget else "of those reused"
    counts = f"{report.calibration_samples:,} for calibration, {report.drop.samples:,} {split}"
    yield f"  samples   {counts} for evaluation", ""
    for reason in dict.fromkeys(report.kept.values()):
        names = [layer for layer, layer_reason in report.kept.items() if layer_reason == reason]
        yield f"  float32   for {reason}: {format_list(names)}", ""
    yield from format_notes(report.notes)
    if report.has_budget:
        points = f"{max(report.drop.points, 0):.2f} of at most {report.max_drop:g}"
        yield f"Within the budget: the held-out drop is {points} percentage points.", "bold green"
