"""`cnnx optimize`."""

from typer import Context

import cnnx
from cnnx.cli import options, processing_options
from cnnx.cli.console import open_reporter


def optimize_model(
    context: Context,
    model: options.Model,
    output: options.Output,
    target: options.FileTarget = None,
    tune: options.Tune = False,
    threads: options.Threads = None,
    batch: options.TuneBatch = None,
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
    json: options.Json = False,
) -> None:
    """Optimize any exporter's ONNX file, and verify the result."""
    with open_reporter(context) as (reporter, arguments):
        reporter.print_report(cnnx.optimize(**arguments), is_written=True)
