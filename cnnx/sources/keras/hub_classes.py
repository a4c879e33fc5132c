"""Import KerasHub for a configuration that needs it, and allow-list its classes."""

import importlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from cnnx.errors import CnnxError, summarize_error
from cnnx.messages import format_option
from cnnx.sources.keras.preset_files import HUB_PACKAGES

# Other modules have objects that upload presets, download them or write files.
_CLASS_MODULE = re.compile(r"keras_hub\.src\.(models|layers|samplers|tokenizers)\..+")
_ACTIVATION_MODULE = "keras_hub.src.utils.keras_utils"
# A tokenizer treats a string in these arguments as a file path.
_PATH_ARGUMENTS = ("vocabulary", "merges", "proto", "special_tokens", "language_tokens")


def load_hub_classes(path: Path, config: Any, keras: ModuleType, trust: bool) -> dict[str, Any]:
    """Return the KerasHub classes in `config` as custom objects; many are not registered."""
    values = list(_iterate_values(config))
    entries = [value for value in values if isinstance(value, dict) and _is_hub_entry(value)]
    if entries:
        import_keras_hub(path)
    if not trust and "keras_hub" in sys.modules:  # The import registers all its public objects.
        for value in values:
            if violation := _check_value(value, keras):
                raise CnnxError(
                    f"{path} was not loaded: it {violation}.\n"
                    f"Pass {format_option('trust', True)} if you trust the file."
                )
    classes = {}
    for entry in entries:
        name = str(entry["class_name"])
        module = sys.modules.get(entry["module"].replace("keras_nlp", "keras_hub", 1))
        symbol = getattr(module, "__dict__", {}).get(name)
        if _is_allowed_class(symbol) and entry.get("registered_name") == name:
            classes[name] = symbol
    return classes


def _is_allowed_class(symbol: Any) -> bool:
    is_serializable = isinstance(symbol, type) and hasattr(symbol, "from_config")
    return is_serializable and bool(_CLASS_MODULE.fullmatch(symbol.__module__))


def _is_hub_entry(entry: dict[str, Any]) -> bool:
    return "class_name" in entry and str(entry.get("module")).partition(".")[0] in HUB_PACKAGES


def import_keras_hub(path: Path) -> ModuleType:
    try:
        return importlib.import_module("keras_hub")
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == "keras_hub"
        cause = "is not installed" if is_missing else f"fails on import: {summarize_error(error)}"
        raise CnnxError(
            f"{path} requires KerasHub, which {cause.rstrip('.')}.\n"
            "Install it in cnnx's environment: pip install --upgrade keras-hub"
        ) from error


def _check_value(value: Any, keras: ModuleType) -> str | None:
    """Return the reason why `value` is unsafe, or None."""
    if isinstance(value, str):
        symbol = keras.saving.get_registered_object(value)
        module = str(getattr(symbol, "__module__", ""))
        is_allowed = module == _ACTIVATION_MODULE or _is_allowed_class(symbol)
        if module.startswith("keras_hub.") and not is_allowed:
            return f"requires {value}, which is not an allow-listed KerasHub object"
    elif (
        isinstance(value, dict) and "class_name" in value and isinstance(value.get("config"), dict)
    ):
        arguments = value["config"]
        if "Tokenizer" not in f"{value['class_name']}{value.get('registered_name')}":
            return None
        for name in _PATH_ARGUMENTS:
            if isinstance(arguments.get(name), str):
                return f"reads a tokenizer's {name} from another file"
        if not re.fullmatch(r"[\w-]+\.json", str(arguments.get("config_file", "tokenizer.json"))):
            return "reads a tokenizer's assets from another directory"
    return None


def _iterate_values(config: Any) -> Iterator[Any]:
    pending = [config]
    while pending:
        yield (value := pending.pop())
        if isinstance(value, (dict, list)):
            pending += value.values() if isinstance(value, dict) else value
