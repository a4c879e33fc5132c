"""The global state of Keras that affects loading and inference."""

import pickle
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import keras
from keras.src.backend.common import global_state

from cnnx.sources.keras.backends.pickling import serialize_value

_CONFIG_NAMES = ("floatx", "epsilon", "image_data_format", "dtype_policy")


@dataclass(frozen=True)
class KerasSettings:
    config: dict[str, Any]
    custom_objects: dict[str, bytes]

    @classmethod
    def capture(cls, *, include_custom_objects: bool) -> KerasSettings:
        scope = global_state.get_global_attribute("custom_objects_scope_dict") or {}
        objects = scope | keras.saving.get_custom_objects() if include_custom_objects else {}
        pickled = {}
        for name, item in objects.items():
            with suppress(Exception):  # If the file needs this object, loading reports it missing.
                pickled[name] = serialize_value(item)
        return cls({name: getattr(keras.config, name)() for name in _CONFIG_NAMES}, pickled)

    def apply(self) -> None:
        for name, value in self.config.items():
            getattr(keras.config, f"set_{name}")(value)
        for name, payload in self.custom_objects.items():
            with suppress(Exception):
                keras.saving.get_custom_objects()[name] = pickle.loads(payload)
