"""Build a Keras model that reuses another model's layers with other inputs, outputs or shapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import tensorflow as tf

from cnnx.errors import CnnxError, summarize_error
from cnnx.messages import format_option
from cnnx.sources.keras.layer_copies import NODE_LISTS
from cnnx.sources.load_options import SignatureOptions, resolve_input_names
from cnnx.sources.random_state import preserve_random_state
from cnnx.sources.signature_overrides import to_tensor_shape


@dataclass(frozen=True)
class Submodel:
    model: Any
    input_names: list[str]
    output_names: list[str]
    overrides: SignatureOptions  # The options that remain to be applied.


def get_producer_layer(tensor: Any) -> Any:
    return tensor._keras_history[0]


def get_layer_outputs(model: Any) -> dict[str, Any]:
    """Return the output of each layer that `model` calls once and that returns one tensor."""
    graph = getattr(model, "_functional", None) or model
    calls: dict[str, list[Any]] = {}
    nodes = [node for level in getattr(graph, "_nodes_by_depth", {}).values() for node in level]
    for tensor in tf.nest.flatten([node.outputs for node in nodes]):
        calls.setdefault(get_producer_layer(tensor).name, []).append(tensor)
    return {name: tensors[0] for name, tensors in calls.items() if len(tensors) == 1}


def extract_submodel(
    model: Any, keras: ModuleType, outputs: dict[str, Any], overrides: SignatureOptions
) -> Submodel | None:
    """Return None if `overrides` names an input or output that is not a layer of `model`."""
    tensors = get_layer_outputs(model) | outputs
    if any(name not in tensors for name in (*overrides.inputs, *overrides.outputs)):
        return None
    outputs = {name: tensors[name] for name in overrides.outputs} or outputs
    cut_names = [name for name in (*overrides.inputs, *overrides.values) if name in tensors]
    cuts = {name: tensors[name] for name in cut_names}
    reachable = _find_ancestor_ids(list(outputs.values()), list(cuts.values()))
    advice = f"Check {format_option('inputs')} and {format_option('outputs')}"
    if unused := [name for name in overrides.inputs if id(cuts[name]) not in reachable]:
        raise CnnxError(f"The outputs do not depend on {', '.join(unused)}. {advice}.")
    inputs = {get_producer_layer(tensor).name: tensor for tensor in model.inputs} | cuts
    inputs = {name: tensor for name, tensor in inputs.items() if id(tensor) in reachable}
    shapes = resolve_input_names(overrides.shapes, [k for k in inputs if k not in overrides.values])
    sizes = {k: to_tensor_shape(shapes[k]) if k in shapes else t.shape for k, t in inputs.items()}
    try:
        with preserve_random_state(), _discard_new_nodes(model):
            submodel = keras.Model(list(inputs.values()), list(outputs.values()), name=model.name)
            if shapes:
                new_inputs = [
                    keras.Input(batch_shape=tuple(sizes[name]), dtype=tensor.dtype, name=name)
                    for name, tensor in inputs.items()
                ]
                submodel = keras.models.clone_model(submodel, new_inputs, lambda layer: layer)
    except Exception as error:
        message = f"The model's layers reject these inputs: {summarize_error(error)}"
        raise CnnxError(f"{message}\n{advice}, and {format_option('shape')}.") from error
    return Submodel(submodel, list(inputs), list(outputs), replace(overrides, outputs=()))


@contextmanager
def _discard_new_nodes(model: Any) -> Iterator[None]:
    """Remove the nodes that symbolic calls add, which would change the caller's `layer.output`."""
    layers = [*model._flatten_layers(), *getattr(model, "operations", ())]
    node_lists = [vars(layer).get(name, []) for layer in layers for name in NODE_LISTS]
    lengths = list(map(len, node_lists))
    try:
        yield
    finally:
        for nodes, length in zip(node_lists, lengths, strict=True):
            del nodes[length:]


def _find_ancestor_ids(outputs: list[Any], cuts: list[Any]) -> set[int]:
    visited: set[int] = set()
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        if id(tensor) not in visited and hasattr(tensor, "_keras_history"):
            visited.add(id(tensor))
            layer, index, _ = tensor._keras_history
            if not any(tensor is cut for cut in cuts):
                node = layer._inbound_nodes[index]
                keras2_inputs = getattr(node, "keras_inputs", None)
                pending += keras2_inputs or tf.nest.flatten(node.input_tensors)
    return visited
