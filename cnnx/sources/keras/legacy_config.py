"""Repair the Keras 3 configurations of earlier versions, `.h5` files and TensorFlow.js models."""

import inspect
import sys
from types import ModuleType
from typing import Any

from cnnx.sources.keras.config_entries import iterate_entries

_ELLIPSIS_NAME = "cnnx_ellipsis"
_MODEL_MODULES = {"Functional": "keras.src.models.functional", "Sequential": "keras"}
_WRAPPED_LAYER_KEYS = {"layer", "backward_layer", "cell", "cells"}


def repair_legacy_config(
    config: dict[str, Any], keras: ModuleType, custom_objects: dict[str, Any]
) -> dict[str, Any]:
    """Restore the module names that `config` omits, and return the custom objects that it needs.

    Keras loads an entry that has a module as it would from a `.keras` file.
    """
    if keras.__name__ != "keras":
        return {}
    for _, entry in iterate_entries(config):
        _update_entry(entry, keras)
    if "module" in config:
        return {}

    def restore_layer_module(entry: dict[str, Any]) -> None:
        is_custom = keras.saving.get_registered_object(entry["class_name"], custom_objects)
        if not is_custom and hasattr(keras.layers, entry["class_name"]):
            entry.setdefault("module", "keras.layers")

    if config.get("class_name") in _MODEL_MODULES:
        config["module"] = _MODEL_MODULES[config["class_name"]]
    for _, entry in iterate_entries(config):
        class_name, arguments = entry["class_name"], entry.get("config")
        if class_name == "__ellipsis__":  # Keras would decode it twice, and fail the second time.
            entry |= {"class_name": "function", "config": _ELLIPSIS_NAME, "module": "builtins"}
        if not isinstance(arguments, dict):
            continue
        for key in _WRAPPED_LAYER_KEYS & arguments.keys():
            for _, wrapped in iterate_entries(arguments[key]):
                restore_layer_module(wrapped)
        # An op, such as the Add of `x + 1`, may have the name of a layer but is not trainable.
        if "trainable" not in arguments and "inbound_nodes" in entry and "module" not in entry:
            if (operation := _find_operation(class_name, keras)) is not None:
                entry["module"] = operation.__module__
        elif not isinstance(arguments.get("axis", 0), int) or "score_mode" in arguments:
            # The legacy loader would silently replace several axes, or None, with the default,
            # and the score mode "dot" with the function `keras.layers.dot`.
            restore_layer_module(entry)
    return {_ELLIPSIS_NAME: Ellipsis}


def _update_entry(entry: dict[str, Any], keras: ModuleType) -> None:
    """Edit what early Keras 3 versions saved and the installed version reads differently."""
    class_name, arguments = str(entry["class_name"]), entry.get("config")
    module = str(entry.get("module"))
    if module.startswith("keras.src.layers.") and hasattr(keras.layers, class_name):
        entry |= {"module": "keras.layers", "registered_name": None}  # Private modules have moved.
    if not isinstance(arguments, dict):
        return
    if module.startswith("keras.src.ops.") and class_name == "Reshape" and "new_shape" in arguments:
        arguments["newshape"] = arguments.pop("new_shape")
    # A single tensor was saved as a list, which the next layer of a Sequential rejects.
    layers = arguments.get("layers", ()) if class_name == "Sequential" else [arguments.get("layer")]
    for inner in (layer.get("config") for layer in layers if isinstance(layer, dict)):
        for key in ("input_layers", "output_layers"):
            if (
                isinstance(inner, dict)
                and isinstance(inner.get(key), list)
                and len(inner[key]) == 1
            ):
                inner[key] = inner[key][0]


def _find_operation(class_name: str, keras: ModuleType) -> type | None:
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("keras.src.ops.")]
    classes = filter(inspect.isclass, (vars(module).get(class_name) for module in modules))
    return next((item for item in classes if issubclass(item, keras.Operation)), None)
