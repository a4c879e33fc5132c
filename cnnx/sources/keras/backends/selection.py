"""Determine the backend that Keras uses in this process, without importing Keras."""

import json
import os
import sys
from pathlib import Path

TENSORFLOW = "tensorflow"


def get_keras_backend() -> str:
    """Return the backend that Keras has loaded, or else the one that `import keras` would load."""
    if (keras := sys.modules.get("keras")) is not None and hasattr(keras, "backend"):
        return str(keras.backend.backend())
    if backend := os.environ.get("KERAS_BACKEND"):
        return backend
    try:
        return str(json.loads(_get_config_path().read_bytes())["backend"])
    except OSError, ValueError, LookupError, TypeError:
        return TENSORFLOW


def is_keras3_layer(value: object) -> bool:
    layer_class = getattr(sys.modules.get("keras"), "Layer", None)
    return layer_class is not None and isinstance(value, layer_class)


def _get_config_path() -> Path:
    if "KERAS_HOME" in os.environ:
        return Path(os.environ["KERAS_HOME"], "keras.json").expanduser()
    home = os.path.expanduser("~")  # noqa: PTH111  Unlike `Path.home`, it does not raise.
    return Path(home if os.access(home, os.W_OK) else "/tmp", ".keras", "keras.json")
