"""Join a finalized network and its processing steps into one model, and separate them again.

The network's nodes and internal names are the same in both, so its record of origins stays valid.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from cnnx.data.pixel_scale import IDENTITY_SCALE
from cnnx.data.processing_record import INDICES, LABELS, SCORES, ProcessingRecord
from cnnx.errors import CnnxError
from cnnx.graphs.editing import remove_dead_code
from cnnx.messages import format_option
from cnnx.metadata_keys import PIXEL_SCALE_KEY, PROCESSING_KEY
from cnnx.processing.postprocessing import build_postprocessing
from cnnx.processing.preprocessing import build_preprocessing, get_image_value
from cnnx.processing.step_model import NETWORK_INPUT, NETWORK_OUTPUT
from cnnx.state import parse_state, serialize_state


def add_processing(network: ir.Model, record: ProcessingRecord) -> ir.Model:
    """Return a copy of `network` with the steps of `record`, or `network` if there are none."""
    if record.is_empty:
        return network
    model = network.clone()
    model.meta.update(network.meta)
    graph, interface = model.graph, {*model.graph.inputs, *model.graph.outputs}
    new_names = set(record.rename.values())
    for value in _list_values(graph):
        if value.name in new_names and value not in interface:
            raise CnnxError(
                f"An internal value is named {value.name!r}. "
                f"Pass another name to {format_option('rename')}."
            )
    preprocessing = build_preprocessing(model, record) if record.image else None
    x = get_image_value(model, record) if record.image else None
    scores = next((y for y in graph.outputs if y.name == record.scores_output), None)
    _rename_interface(model, record.get_file_name)
    if preprocessing is not None and x is not None:
        (image,), nodes, (y,) = _move_contents(preprocessing.graph, graph)
        graph.insert_before(graph[0], nodes)
        x.replace_all_uses_with(y, replace_graph_outputs=True)
        graph.inputs[graph.inputs.index(x)] = image
        model.metadata_props[PIXEL_SCALE_KEY] = IDENTITY_SCALE
    if scores is not None and record.has_postprocessing_nodes:
        postprocessing = build_postprocessing(scores, record, model.opset_imports[""])
        (step_input,), nodes, results = _move_contents(postprocessing.graph, graph)
        graph.extend(nodes)
        step_input.replace_all_uses_with(scores)
        outputs = [new for old in graph.outputs for new in (results if old is scores else [old])]
        _replace_outputs(graph, outputs)
        scores.name = NETWORK_OUTPUT
    model.metadata_props.update(record.to_metadata())
    return model


def extract_network(model: ir.Model, record: ProcessingRecord) -> ir.Model:
    """Invert `add_processing`. A pixel scale that was folded into the weights remains there."""
    if record.is_empty:
        return model
    network = model.clone()
    graph = network.graph
    del network.metadata_props[PROCESSING_KEY]
    scores = None
    if record.has_postprocessing_nodes:
        scores = _find_value(_list_values(graph), NETWORK_OUTPUT)
        names = [SCORES, INDICES] if record.top else [str(record.scores_output)]
        names += [LABELS] * bool(record.classes)
        results = [_find_value(graph.outputs, record.get_file_name(name)) for name in names]
        kept = [y for y in graph.outputs if y not in results[1:]]
        _replace_outputs(graph, [scores if y is results[0] else y for y in kept])
    if record.image is not None:
        image = _find_value(graph.inputs, record.image.name)
        y = _find_value(_list_values(graph), NETWORK_INPUT)
        x = ir.Value(name=image.name, type=y.type, shape=y.shape)
        y.replace_all_uses_with(x, replace_graph_outputs=True)
        remove_dead_code(network)
        if image.uses():
            raise _create_mismatch_error(f"the network reads {image.name!r} directly")
        graph.inputs[graph.inputs.index(image)] = x
        network.metadata_props[PIXEL_SCALE_KEY] = record.image.pixel_scale
    remove_dead_code(network)
    _rename_interface(network, record.get_network_name)
    if scores is not None:
        scores.name = record.scores_output
    return network


def extract_preprocessing(model: ir.Model) -> ir.Model:
    """Return the nodes of `model` that compute NETWORK_INPUT."""
    result = model.clone()
    graph = result.graph
    _replace_outputs(graph, [_find_value(_list_values(graph), NETWORK_INPUT)])
    remove_dead_code(result)
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    result.metadata_props.clear()
    return result


def _list_values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def _find_value(values: Sequence[ir.Value], name: str) -> ir.Value:
    value = next((value for value in values if value.name == name), None)
    if value is None or value.type is None:
        raise _create_mismatch_error(f"it has no value {name!r} with a declared type")
    return value


def _create_mismatch_error(reason: str) -> CnnxError:
    return CnnxError(
        f"The graph does not match its {PROCESSING_KEY} metadata: {reason}. "
        "It was edited after the export. Export the model again."
    )


def _replace_outputs(graph: ir.Graph, outputs: list[ir.Value]) -> None:
    graph.outputs.clear()
    graph.outputs.extend(outputs)


def _move_contents(
    step: ir.Graph, graph: ir.Graph
) -> tuple[list[ir.Value], list[ir.Node], list[ir.Value]]:
    """Move the initializers of `step` to `graph`, and release its inputs, nodes and outputs."""
    inputs, nodes, outputs = list(step.inputs), list(step), list(step.outputs)
    initializers = list(step.initializers.values())
    for container in (step.inputs, step.outputs, step.initializers):
        container.clear()
    step.remove(nodes)
    for value in initializers:
        graph.register_initializer(value)
    return inputs, nodes, outputs


def _rename_interface(model: ir.Model, get_name: Callable[[str], str]) -> None:
    for value in {*model.graph.inputs, *model.graph.outputs}:
        value.name = get_name(str(value.name))
    state = parse_state(model.metadata_props)
    state = tuple(replace(v, input=get_name(v.input), output=get_name(v.output)) for v in state)
    model.metadata_props.update(serialize_state(state))
