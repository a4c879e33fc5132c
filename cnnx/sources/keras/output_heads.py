"""Load a model without the output layers that need code, such as a loss layer that takes labels."""

from types import ModuleType
from typing import Any

from cnnx.sources.keras.file_formats import PLACEHOLDER_CLASS
from cnnx.sources.keras.safety import find_violation, is_user_class
from cnnx.sources.load_options import LoadOptions


def replace_unselected_heads(
    config: Any, keras: ModuleType, outputs: tuple[str, ...]
) -> dict[str, Any]:
    """Replace the heads that `outputs` excludes with a placeholder, and return it by name.

    Removing them would reorder the other layers, and Keras assigns the weights by that order.
    """
    layers, heads = _get_layers(config), _find_rejected_heads(config, keras)
    if not heads or not outputs or not set(outputs) <= layers.keys() - set(heads):
        return {}
    for name in heads:
        layers[name].pop("build_config", None)
        layers[name] |= {"class_name": PLACEHOLDER_CLASS, "config": {"name": name}}
        if "module" in layers[name]:
            layers[name] |= {"module": None, "registered_name": PLACEHOLDER_CLASS}

    def call(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return inputs[0] if isinstance(inputs, list | tuple) else inputs

    return {PLACEHOLDER_CLASS: type(PLACEHOLDER_CLASS, (keras.layers.Layer,), {"call": call})}


def suggest_omitting_heads(config: Any, keras: ModuleType, options: LoadOptions) -> str:
    """Return advice with a command, if heads are the only rejected layers; otherwise ""."""
    layers, heads = _get_layers(config), _find_rejected_heads(config, keras)
    if not heads or any(find_violation(layers[name], keras) for name in layers.keys() - set(heads)):
        return ""
    names = []
    for name in _list_references(config["config"]["output_layers"]):
        names += _list_references(layers[name]["inbound_nodes"]) if name in heads else [name]
    outputs = [n for n in dict.fromkeys(names) if layers[n]["class_name"] != "InputLayer"]
    if not outputs:
        return ""
    command = options.format_command(outputs=tuple(outputs))
    return f"\nIf only training needs that layer, as with a loss, export without it:\n  {command}"


def _get_layers(config: Any) -> dict[str, Any]:
    """Return the layers of a functional model by name."""
    arguments = config.get("config")
    is_functional = isinstance(arguments, dict) and "output_layers" in arguments
    return {layer["name"]: layer for layer in arguments["layers"]} if is_functional else {}


def _find_rejected_heads(config: Any, keras: ModuleType) -> list[str]:
    layers = _get_layers(config)
    consumed = set(_list_references([layer.get("inbound_nodes") for layer in layers.values()]))
    return [
        name
        for name, layer in layers.items()
        if name not in consumed
        and (layer["class_name"] == "Lambda" or is_user_class(layer, keras))
        and find_violation(layer, keras)
    ]


def _list_references(value: Any) -> list[str]:
    """Return the layer name of each `[name, node index, tensor index]` in `value`."""
    if not isinstance(value, dict | list):
        return []
    match value:
        case [str(name), int(), int(), *keywords] if name != "_CONSTANT_VALUE":
            return [name, *_list_references(keywords)]
    items = value.values() if isinstance(value, dict) else value
    return [name for item in items for name in _list_references(item)]
