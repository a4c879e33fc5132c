"""One module for each library.

A module defines `ARCHITECTURES`, which maps a name to a model factory, and `USES_LEGACY_KERAS`.
Only the factories import the library, so the names are available without it.
"""

import importlib
import pkgutil
from types import ModuleType


def list_libraries() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load_library(library: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{library}")
