"""`cnnx run`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import cnnx
from cnnx.cli import options
from cnnx.cli.console import EXIT_INVALID_INPUT, open_reporter

_DATA_HELP = (
    "Images, directories of images, or .npy, .npz, IDX or CSV files. "
    "For several inputs: one file for each, in order, or one .npz."
)


def run_model(
    context: Context,
    model: options.Model,
    data: Annotated[list[Path], Argument(help=_DATA_HELP, show_default=False)],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the results: .npz, .csv or .json.")
    ] = None,
    top: Annotated[
        int | None, Option(min=1, metavar="K", help="Print the top K classes of each sample.")
    ] = None,
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="Class names: one per line, CSV or JSON.")
    ] = None,
    pixel_scale: options.PixelScale = None,
    image_size: Annotated[
        str | None, Option(metavar="HxW", help="Resize images, for an input of dynamic size.")
    ] = None,
    resize: Annotated[
        str | None,
        Option(
            metavar="stretch|center-crop|letterbox", help="How to fit images. Default: stretch."
        ),
    ] = None,
    interpolation: Annotated[
        str | None,
        Option(metavar="antialiased|bilinear|nearest", help="For images. Default: antialiased."),
    ] = None,
    batch: Annotated[
        int | None, Option(min=1, metavar="N", help="The batch size, if it is dynamic.")
    ] = None,
    provider: Annotated[str, Option(help="cpu, cuda, tensorrt, or reference for NumPy.")] = "cpu",
    threads: options.Threads = None,
    tf32: options.Tf32 = False,
    json: options.Json = False,
) -> None:
    """Run a file on samples."""
    from cnnx.cli.run_summary import RunSummary  # NumPy would slow down `cnnx --help`.

    with open_reporter(context) as (reporter, arguments):
        arguments["image_size"] = None if image_size is None else _parse_image_size(image_size)
        stream = cnnx.Stream(**arguments)
        summary = RunSummary(stream, output, json)
        reporter.print_result(summary.to_dict(), summary.format_lines())
    if stream.skipped:
        raise Exit(EXIT_INVALID_INPUT)


def _parse_image_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,4})(?:[x,](\d{1,4}))?", text.lower())):
        raise cnnx.CnnxError(f"--image-size must be HxW, up to 9999x9999, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])
