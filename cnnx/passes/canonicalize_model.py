"""Convert a model from any exporter to the canonical form that the passes require."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import version_converter

from cnnx.errors import CnnxError, summarize_error
from cnnx.graphs import IR_VERSION, OPSET
from cnnx.graphs.builder import generate_name
from cnnx.graphs.provenance import parse_layer_name, set_layers
from cnnx.graphs.shape_inference import infer_outputs, refine_shape
from cnnx.graphs.values import get_declared_dims, get_dims


def canonicalize_onnx(original: ir.Model) -> ir.Model:
    """Return an annotated copy without functions or external data, at opset `OPSET` or later."""
    model = original.clone()
    ir.external_data.load_to_model(model)
    # Older files list their weights both as initializers and as inputs.
    common.RemoveInitializersFromInputsPass()(model)
    if model.functions:
        common.InlinePass()(model)
    _upgrade_opset(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    domains = {node.domain for node in model.graph.all_nodes()}
    for domain in set(model.opset_imports) - domains - {""}:
        del model.opset_imports[domain]
    _rename_values(model)
    _infer_shapes(model)
    return model


def _upgrade_opset(model: ir.Model) -> None:
    source_opset = model.opset_imports.get("", OPSET)
    if source_opset < OPSET:
        version_converter.convert_version(model, OPSET, fallback=True)
    if model.opset_imports.setdefault("", OPSET) < OPSET:
        raise CnnxError(
            f"Cannot convert the file from opset {source_opset} to opset {OPSET}. "
            f"No file was written. Export the model again at opset {OPSET}."
        )
    if source_opset <= OPSET:
        model.ir_version = IR_VERSION


def _rename_values(model: ir.Model) -> None:
    """Derive layers from node names, and give values names that cannot collide with new ones."""
    for node in model.graph.all_nodes():
        layer = parse_layer_name(node.name or node.op_type)
        text = node.doc_string or ""
        fused = text.removeprefix("layers: ").split(", ") if text.startswith("layers: ") else []
        set_layers(node, [layer, *fused])
    interface = {*model.graph.inputs, *model.graph.outputs}
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs if value.name)
        for value in (*graph.inputs, *list(graph.initializers.values()), *results):
            if value not in interface:
                value.name = generate_name()


def _infer_shapes(model: ir.Model) -> None:
    """Infer all shapes from the input shapes: exporters leave stale shapes on other values."""
    for graph in model.graphs():
        for value in graph.inputs:
            shape, value.shape = get_declared_dims(value), None
            refine_shape(value, shape)
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.dtype = value.const_value.dtype
            value.shape = ir.Shape(value.const_value.shape.numpy())
    for node in model.graph.all_nodes():
        declared = [get_dims(value) for value in node.outputs]
        for value in node.outputs:
            value.shape = None
        try:
            infer_outputs(node)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            message = f"Node {node.name!r} is not valid ONNX: {summarize_error(error)}"
            raise CnnxError(message) from error
        for value, shape in zip(node.outputs, declared, strict=True):
            if value in model.graph.outputs and value.shape is None:
                refine_shape(value, shape)
