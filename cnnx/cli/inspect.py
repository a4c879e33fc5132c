"""`cnnx inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import cnnx
from cnnx.cli import options
from cnnx.cli.console import open_reporter
from cnnx.cli.formatting import Lines, format_notes, format_ops, format_shapes, format_table
from cnnx.messages import format_count
from cnnx.options import TargetName

if TYPE_CHECKING:
    from cnnx.api.inspect import Inspection


def inspect_model(
    context: Context,
    model: Annotated[str, Argument(help="An ONNX file, or a source model.", show_default=False)],
    size: options.Size = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    shape: options.Shape = None,
    set: options.Set = None,
    signature: options.Signature = None,
    call_only: options.CallOnly = False,
    weights: options.Weights = None,
    custom_objects: options.CustomObjects = None,
    trust: options.Trust = False,
    data: Annotated[Path | None, Option(help="Samples, for a model with no input shapes.")] = None,
    json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs, parameters and multiply-adds."""
    with open_reporter(context) as (reporter, arguments):
        inspection = cnnx.inspect(**arguments)
        reporter.print_result(inspection.to_dict(), _format_inspection(inspection))


def _format_inspection(model: Inspection) -> Lines:
    yield model.origin, "bold"
    fields: list[tuple[str, object]] = [
        *(("input", s) for s in model.inputs),
        *(("output", s) for s in model.outputs),
    ]
    fields += [("state", f"{output} feeds {name}") for name, output in model.state.items()]
    fields += [("opset", model.opset), ("pixels", model.pixel_scale), ("target", model.target)]
    if model.target == TargetName.CUDA:
        fields.append(("options", f"providers={[('CUDAExecutionProvider', model.cuda_options)]}"))
    for label, value in fields:
        if value:
            yield f"  {label:<7} {value}", ""
    rows = [
        (layer.name, format_ops(layer.ops), *_format_costs(layer.parameters, layer.multiply_adds))
        for layer in model.layers
        if layer.parameters or layer.multiply_adds != 0
    ]
    if model.layers:
        total = ("Total", "", *_format_costs(model.parameters, model.multiply_adds))
        yield from format_table(("Layer", "Ops", "Parameters", "Multiply-adds"), [*rows, total])
    if model.counted_at:
        yield f"Multiply-adds are for inputs of shape {format_shapes(model.counted_at)}.", ""
        if count := len(model.layers) - len(rows):
            yield f"Not listed: {format_count(count, 'layer')} without either cost.", ""
    yield from format_notes(model.notes)
    if model.problem:
        verb = "verify" if model.can_export is None else "export"
        yield f"cnnx cannot {verb} it. {model.problem}", "bold red"
    elif model.can_export:
        yield "cnnx can export it: every op translates. Export verifies the result.", "bold green"
    else:
        yield "cnnx can verify it: onnxruntime loads it.", "bold green"


def _format_costs(*counts: int | None) -> list[str]:
    return ["?" if count is None else f"{count:,}" for count in counts]
