"""Remove the arguments of built-in layers that inference does not need or Keras no longer has."""

from types import ModuleType
from typing import Any

from cnnx.sources.keras.config_entries import iterate_entries

# They often name the author's own classes, or classes that Keras has since renamed.
TRAINING_ARGUMENT_SUFFIXES = ("_initializer", "_regularizer", "_constraint")
_UNUSED_ARGUMENTS = {"RandomRotation": "value_range"}


def remove_unused_arguments(config: Any, keras: ModuleType, custom_objects: dict[str, Any]) -> None:
    for _, entry in iterate_entries(config):
        class_name, arguments = str(entry["class_name"]), entry.get("config")
        names = (class_name, str(entry.get("registered_name")))
        is_custom = any(keras.saving.get_registered_object(n, custom_objects) for n in names)
        if is_custom or not hasattr(keras.layers, class_name) or not isinstance(arguments, dict):
            continue
        for key in list(arguments):
            if key.endswith(TRAINING_ARGUMENT_SUFFIXES) or key == _UNUSED_ARGUMENTS.get(class_name):
                del arguments[key]
