"""Load a Keras file with the major version of Keras that saved it."""

import importlib
import json
import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from cnnx.errors import CnnxError, summarize_error
from cnnx.messages import format_option
from cnnx.sources.command_suggestion import format_export_command
from cnnx.sources.formats import DetectedModel, ModelFormat
from cnnx.sources.in_memory import trace_object
from cnnx.sources.keras.file_formats import copy_with_config
from cnnx.sources.keras.hub_classes import load_hub_classes
from cnnx.sources.keras.lambdas import resolve_activations, resolve_lambdas
from cnnx.sources.keras.layer_arguments import remove_unused_arguments
from cnnx.sources.keras.legacy_config import repair_legacy_config
from cnnx.sources.keras.model_optimization import load_optimization_classes
from cnnx.sources.keras.output_heads import replace_unselected_heads, suggest_omitting_heads
from cnnx.sources.keras.safety import check_config, is_user_class, remove_compile_configs
from cnnx.sources.keras.weights import flip_theano_kernels, load_weights
from cnnx.sources.load_options import LoadOptions
from cnnx.sources.random_state import preserve_random_state
from cnnx.sources.traced_source import TracedSource
from cnnx.sources.user_modules import load_custom_objects

# No fallback: the other major version may load the file and compute a different function.
_LIBRARIES = {"2": "tf_keras", "3": "keras"}
_WRAPPER_ERROR = re.compile("could not be deserialized|Error when deserializing")
_MISSING_OBJECT = re.compile(r"Unknown \w+|Could not (locate|interpret)|not defined")


def load_keras_file(file: DetectedModel, options: LoadOptions) -> TracedSource:
    model = deserialize_model(file, options)
    notes = []
    if file.weights is not None:
        notes += load_weights(model, file.weights)
    elif file.format is ModelFormat.KERAS_HDF5:
        notes += flip_theano_kernels(model, file.path)
    if file.weights is not None and options.weights is None:
        notes.append(f"Loaded the weights from {file.weights.name} in the model's directory.")
    source = trace_object(model, options)
    source.description = f"Keras {file.keras_version} {file.format.value}"
    source.notes[:0] = notes
    return source


def deserialize_model(file: DetectedModel, options: LoadOptions) -> Any:
    """Check `file.keras_config`, and return its model with the weights that `file.path` embeds."""
    keras = importlib.import_module(_LIBRARIES[file.keras_version.split(".")[0]])
    config = remove_compile_configs(file.keras_config)
    with preserve_random_state():
        custom = load_custom_objects(options.custom_objects)
        custom = load_hub_classes(file.path, config, keras, options.trust) | custom
        custom = load_optimization_classes(file, custom) | custom
        custom |= resolve_activations(config, keras, custom)
        remove_unused_arguments(config, keras, custom)
        with keras.saving.custom_object_scope(custom):
            custom |= replace_unselected_heads(config, keras, options.overrides.outputs)
        custom |= resolve_lambdas(file.path, config, keras, custom, options.trust)
        custom |= repair_legacy_config(config, keras, custom)
        with keras.saving.custom_object_scope(custom):
            if not options.trust:
                _check_config(file, config, keras, options)
            return _load_model(replace(file, keras_config=config), keras, custom, options.trust)


def _check_config(
    file: DetectedModel, config: Any, keras: ModuleType, options: LoadOptions
) -> None:
    try:
        check_config(file.path, config, keras)
    except CnnxError as error:
        advice = suggest_omitting_heads(config, keras, options)
        if file.format is not ModelFormat.KERAS_JSON and is_user_class(config, keras):
            # The configuration of a subclassed model usually lacks its constructor's arguments.
            command = format_export_command("FILE.py", {"weights": str(file.path)})
            advice = f"\nOr return the built model from build() in FILE.py:\n  {command}"
        raise CnnxError(f"{error}{advice}") from None


def _load_model(file: DetectedModel, keras: ModuleType, custom: dict[str, Any], trust: bool) -> Any:
    """Deserialize `file.keras_config`, never the unchecked configuration in `file.path`."""
    config, custom = file.keras_config, dict(custom)
    try:
        if file.format is ModelFormat.KERAS_JSON and "module" in config:
            return keras.saving.deserialize_keras_object(config, custom, safe_mode=not trust)
        if file.format is ModelFormat.KERAS_JSON:
            return keras.models.model_from_json(json.dumps(config), custom)
        with copy_with_config(file) as path:
            return keras.models.load_model(str(path), custom, compile=False, safe_mode=not trust)
    except CnnxError:
        raise
    except Exception as error:
        raise make_load_error(file.path, error) from error


def make_load_error(path: Path, error: BaseException) -> CnnxError:
    while error.__context__ is not None and _WRAPPER_ERROR.search(str(error)):
        error = error.__context__
    advice = (
        "If the Keras version that saved the file loads it, save a SavedModel there and export "
        "that. Otherwise it is corrupt or truncated: save or download it again."
    )
    if _MISSING_OBJECT.search(str(error)):
        advice = f"If that is a custom object, define it with {format_option('custom_objects')}."
    return CnnxError(f"Keras cannot load {path}: {summarize_error(error)}\n{advice}")
