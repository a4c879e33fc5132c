"""Build the preprocessing or the post-processing as a model of its own."""

from collections.abc import Callable

import onnx_ir as ir

from cnnx.graphs import IR_VERSION, OPSET
from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import remove_dead_code
from cnnx.passes.convert_opset import convert_opset
from cnnx.passes.finalize_names import assign_names

# The layer names of the steps' nodes, and the names of the values between a step and the network.
PREPROCESSING_LAYER, POSTPROCESSING_LAYER = "cnnx.preprocessing", "cnnx.postprocessing"
NETWORK_INPUT, NETWORK_OUTPUT = f"{PREPROCESSING_LAYER}/output", f"{POSTPROCESSING_LAYER}/input"


def build_step_model(
    layer: str, x: ir.Value, emit_outputs: Callable[[Builder], dict[str, ir.Value]], opset: int
) -> ir.Model:
    """Return a model with the input `x`, which must belong to no graph."""
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": OPSET})
    model = ir.Model(graph, ir_version=IR_VERSION)
    outputs = emit_outputs(Builder(graph, [layer]))
    graph.outputs.extend(outputs.values())
    remove_dead_code(model)
    if opset < OPSET:  # No later opset changes the meaning of the steps' ops.
        convert_opset(model, opset)
    assign_names(model, list(outputs), {})
    return model
