"""Load a KerasHub preset directory as its task, or as its backbone if it has no task."""

from contextlib import nullcontext
from typing import Any

import keras
from keras.src.saving.serialization_lib import SafeModeScope

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.formats import DetectedModel
from cnnx.sources.in_memory import trace_object
from cnnx.sources.keras.hub_classes import import_keras_hub, load_hub_classes
from cnnx.sources.keras.loader import make_load_error
from cnnx.sources.keras.preset_files import TASK_CONFIG, TASK_WEIGHTS
from cnnx.sources.keras.safety import check_config
from cnnx.sources.keras.weights import load_weights
from cnnx.sources.load_options import LoadOptions
from cnnx.sources.random_state import preserve_random_state
from cnnx.sources.traced_source import TracedSource
from cnnx.sources.user_modules import load_custom_objects


def load_preset(preset: DetectedModel, options: LoadOptions) -> TracedSource:
    directory, configs = preset.path.parent, preset.keras_config
    with preserve_random_state():
        import_keras_hub(directory)
        custom = load_custom_objects(options.custom_objects)
        custom = load_hub_classes(directory, configs, keras, options.trust) | custom
        # Deserialization is in safe mode by default. An explicit scope would also stop tokenizers
        # from reading the preset's own assets.
        safe_mode_scope = SafeModeScope(False) if options.trust else nullcontext()
        with keras.saving.custom_object_scope(custom), safe_mode_scope:
            for name, config in () if options.trust else configs.items():
                check_config(directory / name, config, keras)
            model = _load_model(preset, options)
    notes = [] if preset.weights is None else load_weights(model, preset.weights)
    if TASK_CONFIG not in configs:
        notes.append(f"The preset has no {TASK_CONFIG}, so the file computes its backbone.")
    source = trace_object(model, options)
    source.description = f"{preset.format.value} ({type(model).__name__})"
    source.notes[:0] = notes
    return source


def _load_model(preset: DetectedModel, options: LoadOptions) -> Any:
    """Call `from_preset`, which reads no other configuration than `preset.keras_config`."""
    directory, has_task = preset.path.parent, TASK_CONFIG in preset.keras_config
    config = preset.keras_config[TASK_CONFIG if has_task else preset.path.name]
    model_class: Any = keras.saving.get_registered_object(str(config["registered_name"]))
    models = import_keras_hub(directory).models
    base_class = models.Task if has_task else models.Backbone
    if base_class not in getattr(model_class, "__mro__", ()):
        raise CnnxError(
            f"{directory} requires {config['class_name']}, which is not a {base_class.__name__} of "
            "the installed KerasHub. Upgrade keras-hub, or define the class with "
            f"{format_option('custom_objects')}."
        )
    # A tokenizer may require a library that `model(x)` does not.
    keywords = {"preprocessor": None} if has_task and options.overrides.call_only else {}
    try:
        # KerasHub would download a built-in preset that has the name of a relative path.
        model = model_class.from_preset(
            str(directory.absolute()), load_weights=preset.weights is None, **keywords
        )
    except Exception as error:
        raise make_load_error(directory, error) from error
    needs_task_weights = has_task and preset.weights is None and model.has_task_weights()
    if needs_task_weights and not (directory / TASK_WEIGHTS).is_file():
        raise CnnxError(  # KerasHub would leave the task's own layers at their initial values.
            f"{directory} has no {TASK_WEIGHTS}, so the head of its {type(model).__name__} is "
            f"untrained. Add that file, or remove {TASK_CONFIG} to export the backbone."
        )
    return model
