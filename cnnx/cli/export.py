"""`cnnx export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import cnnx
from cnnx.cli import options, processing_options
from cnnx.cli.console import open_reporter
from cnnx.graphs import OPSET


def export_model(
    context: Context,
    source: Annotated[str, Argument(help=options.SOURCE_HELP, show_default=False)],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: the source's name with .onnx.")
    ] = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    shape: options.Shape = None,
    set: options.Set = None,
    signature: options.Signature = None,
    nchw: options.Nchw = False,
    call_only: options.CallOnly = False,
    weights: options.Weights = None,
    custom_objects: options.CustomObjects = None,
    trust: options.Trust = False,
    data: options.Data = None,
    pixel_scale: options.PixelScale = None,
    image_input: processing_options.ImageInput = False,
    resize: processing_options.Resize = None,
    interpolation: processing_options.Interpolation = None,
    softmax: processing_options.Softmax = False,
    top: processing_options.Top = None,
    classes: processing_options.Classes = None,
    rename: processing_options.Rename = None,
    seed: options.Seed = 0,
    opset: Annotated[int, Option(metavar="N", help="The ONNX opset to write.")] = OPSET,
    target: options.Target = "x86",
    optimize: Annotated[bool, Option(help="Run the optimization passes.")] = True,
    tune: options.Tune = False,
    threads: options.Threads = None,
    batch: options.TuneBatch = None,
    report: options.Report = None,
    repro: options.Repro = None,
    json: options.Json = False,
) -> None:
    """Convert, optimize and verify a model, then write it."""
    with open_reporter(context) as (reporter, arguments):
        reporter.print_report(cnnx.export(**arguments), is_written=True)
