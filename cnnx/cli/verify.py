"""`cnnx verify`."""

from typing import Annotated

from typer import Context, Exit, Option

import cnnx
from cnnx.cli import options
from cnnx.cli.console import EXIT_CHECK_FAILED, open_reporter


def verify_model(
    context: Context,
    model: options.Model,
    source: Annotated[str | None, Option(help=options.SOURCE_HELP)] = None,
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
    metric: options.Metric = "auto",
    seed: options.Seed = 0,
    provider: options.Provider = "cpu",
    report: options.Report = None,
    repro: options.Repro = None,
    json: options.Json = False,
) -> None:
    """Compare a file's source, the reference executor and onnxruntime."""
    with open_reporter(context) as (reporter, arguments):
        result = cnnx.verify(**arguments)
        reporter.print_report(result)
    if not result.passed:
        raise Exit(EXIT_CHECK_FAILED)
