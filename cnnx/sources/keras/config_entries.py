"""Traverse the serialized objects of a Keras configuration."""

from collections.abc import Iterator
from typing import Any


def iterate_entries(config: Any, layer_name: str = "model") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield every serialized object with its layer's name. The caller may edit the object."""
    if isinstance(config, dict):
        if "class_name" in config:
            arguments = config.get("config")
            layer_name = (isinstance(arguments, dict) and arguments.get("name")) or layer_name
            yield layer_name, config
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from iterate_entries(item, layer_name)
