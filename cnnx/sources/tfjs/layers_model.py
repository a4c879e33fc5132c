"""Load a TensorFlow.js layers model with the major version of Keras that defines its layers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from cnnx.errors import CnnxError
from cnnx.sources.formats import DetectedModel, ModelFormat
from cnnx.sources.in_memory import trace_object
from cnnx.sources.keras.config_entries import iterate_entries
from cnnx.sources.keras.layer_arguments import TRAINING_ARGUMENT_SUFFIXES
from cnnx.sources.keras.loader import deserialize_model
from cnnx.sources.load_options import LoadOptions
from cnnx.sources.tfjs.layer_weights import assign_weights
from cnnx.sources.tfjs.manifest import Weight
from cnnx.sources.traced_source import TracedSource
from cnnx.sources.user_modules import load_custom_objects

_MAX_UNSAVED_ELEMENTS = 1 << 16  # Of variables that are not weights, such as random seeds.


def load_layers_model(
    path: Path, topology: dict[str, Any], weights: Mapping[str, Weight], options: LoadOptions
) -> TracedSource:
    config = topology.get("model_config", topology)
    version = str(topology.get("keras_version") or config.get("keras_version"))
    is_keras3 = version.startswith("3.")
    custom_objects, notes = load_custom_objects(options.custom_objects), []
    for _, entry in iterate_entries(config):
        _normalize_entry(entry, is_written_by_tfjs=version.startswith("tfjs"))
    if not is_keras3:
        from cnnx.sources.tfjs import keras2_layers

        notes = keras2_layers.substitute_layers(config)
        custom_objects = keras2_layers.CUSTOM_OBJECTS | custom_objects
    file = DetectedModel(
        ModelFormat.KERAS_JSON, path, keras_version="3" if is_keras3 else "2", keras_config=config
    )
    with tf.variable_creator_scope(_create_size_guard(path, weights)):
        model = deserialize_model(file, replace(options, custom_objects=custom_objects))
    assign_weights(model, weights)
    source = trace_object(model, options)
    source.description = "TensorFlow.js layers model"
    source.notes += notes
    return source


def _normalize_entry(entry: dict[str, Any], is_written_by_tfjs: bool) -> None:
    arguments = entry.get("config")
    if entry["class_name"] == "Sequential" and isinstance(arguments, list):
        entry["config"] = {"name": "sequential", "layers": arguments}
    if not isinstance(arguments, dict) or entry["class_name"].startswith("__"):
        return
    for key, value in list(arguments.items()):
        # TensorFlow.js writes null for a default, but a null `merge_mode` is not the default.
        is_default = is_written_by_tfjs and value is None and key != "merge_mode"
        if is_default or key.endswith(TRAINING_ARGUMENT_SUFFIXES):
            del arguments[key]
    # TensorFlow.js also accepts this spelling, which is a common manual fix for Keras 3 files.
    if "batchInputShape" in arguments:
        arguments["batch_input_shape"] = arguments.pop("batchInputShape")
    if is_written_by_tfjs and entry["class_name"] in ("RNN", "ConvLSTM2D"):
        # It repeats the arguments of the cell among those of the layer.
        _remove_cell_arguments(entry["class_name"], arguments)


def _remove_cell_arguments(class_name: str, arguments: dict[str, Any]) -> None:
    names = arguments["cell"]["config"].keys() - {"name"} if class_name == "RNN" else {"cell"}
    for name in names & arguments.keys():
        del arguments[name]


def _create_size_guard(path: Path, weights: Mapping[str, Weight]) -> Callable[..., Any]:
    """Return a variable creator that allocates no more elements than `weights` has."""
    stored_count = sum(weight.stored.size for weight in weights.values())
    created_count = 0

    def create_variable(create_next: Callable[..., Any], **arguments: Any) -> Any:
        nonlocal created_count
        if callable(initializer := arguments["initial_value"]):
            shape = arguments.get("shape") or getattr(initializer, "args", [()])[0]
            created_count += math.prod(shape)
        if created_count > stored_count + _MAX_UNSAVED_ELEMENTS:
            raise CnnxError(
                f"The layers of {path} have more parameters than the {stored_count:,} in its "
                "shards. Save or download the model again."
            )
        return create_next(**arguments)

    return create_variable
