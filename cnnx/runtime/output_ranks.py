"""Declare a rank for each output that has none, since a valid ONNX file requires one."""

import onnx_ir as ir

from cnnx import reference
from cnnx.errors import CnnxError
from cnnx.messages import format_list, format_option
from cnnx.runtime.synthetic_inputs import DEFAULT_SIZE, generate_feeds, resolve_input_shapes


def declare_output_ranks(model: ir.Model) -> list[str]:
    """Use the rank at sizes above 1, which a Squeeze without axes keeps. Return a note, if any."""
    if not (outputs := {str(v.name): v for v in model.graph.outputs if v.shape is None}):
        return []
    try:
        feeds = generate_feeds(model, resolve_input_shapes(model, 2, DEFAULT_SIZE))
        results = reference.Executor(model, None).run(feeds, outputs)
    except CnnxError as error:
        raise CnnxError(
            f"The rank of {format_list(list(outputs))} is unknown, and a test run failed: {error}\n"
            f"No file was written. Make the input shapes static with {format_option('shape')}."
        ) from error
    for name, value in outputs.items():
        value.shape = ir.Shape([f"{name}_dim{axis}" for axis in range(results[name].ndim)])
    return [f"The rank of {format_list(list(outputs))} can vary; the file declares its usual rank."]
