"""ONNX ops as NumPy functions, each in its newest version: `ops.Conv(x, w, pads=[1] * 4)`."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from cnnx.reference.ops import registry

for _module in iter_modules(__path__):  # Importing a module registers its ops.
    import_module(f"{__name__}.{_module.name}")


def __getattr__(name: str) -> Callable[..., Any]:
    definition = registry.find_op(name)
    if definition is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return definition.function


def __dir__() -> list[str]:
    return registry.list_op_names()
