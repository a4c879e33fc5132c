"""Reject a Keras configuration that would run code or read other files, before Keras loads it.

Keras's safe mode is insufficient: Keras 2 ignores it for `.h5` files, and imports any
module that a `.keras` file references.
"""

from pathlib import Path
from types import ModuleType
from typing import Any

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.keras import allowed_symbols as symbols
from cnnx.sources.keras.config_entries import iterate_entries

_USER_MODULES = (None, "__main__", "builtins")  # What Keras records for the author's objects.
_OP_LAMBDAS = ("TFOpLambda", "SlicingOpLambda")
_DATA_KINDS = ("bytes", "ellipsis", "keras_tensor", "numpy", "slice", "tensor", "tuple")
_DATA_CLASSES = {"TensorShape", *(f"__{kind}__" for kind in _DATA_KINDS)}


def remove_compile_configs(config: Any) -> Any:
    """Return a copy of `config` without the `compile_config` of any model, at any depth."""
    if isinstance(config, list):
        return list(map(remove_compile_configs, config))
    if not isinstance(config, dict):
        return config
    keys = [key for key in config if key != "compile_config" or "class_name" not in config]
    return {key: remove_compile_configs(config[key]) for key in keys}


def check_config(path: Path, config: Any, keras: ModuleType) -> None:
    if (violation := find_violation(config, keras)) is None:
        return
    layer_name, entry, reason = violation
    custom_option = format_option("custom_objects", "FILE.py")
    is_function = entry["class_name"] == "function"
    # Trusting the file would not help, because it names no module that Keras could import.
    if entry.get("module") in _USER_MODULES and (is_function or is_user_class(entry, keras)):
        missing = (
            f"function {entry.get('config')}" if is_function else f"class {entry['class_name']}"
        )
        raise CnnxError(
            f"{path} was not loaded: {layer_name!r} requires the {missing}, and the file does not "
            f"contain its code.\nDefine it in {custom_option}."
        )
    raise CnnxError(
        f"{path} was not loaded: {layer_name!r} {reason}, and cnnx runs no code from a "
        f"model file.\nDefine custom layers in {custom_option}"
        f", or pass {format_option('trust', True)} if you trust the file."
    )


def find_violation(config: Any, keras: ModuleType) -> tuple[str, dict[str, Any], str] | None:
    """Return the first unsafe entry of `config`, between its layer's name and the reason."""
    for layer_name, entry in iterate_entries(config):
        if reason := _check_entry(entry, keras):
            return layer_name, entry, reason
    return None


def is_user_class(entry: dict[str, Any], keras: ModuleType) -> bool:
    """Return whether the class of `entry` is neither Keras's own nor a defined custom object."""
    name = str(entry["class_name"])
    is_known = name in ("function", "__lambda__") or _get_custom_class(entry, keras) is not None
    return not is_known and not symbols.is_library_class(name, keras)


def _check_entry(entry: dict[str, Any], keras: ModuleType) -> str | None:
    """Return the reason why `entry` is unsafe, or None."""
    class_name, arguments, module = entry["class_name"], entry.get("config"), entry.get("module")
    registered_name = entry.get("registered_name")
    if class_name in _DATA_CLASSES and module is None and registered_name is None:
        return None
    if class_name == "__lambda__":
        return "contains Python bytecode"
    if class_name == "function":
        # Keras 2 falls back to `registered_name` as a name in the module.
        is_builtin = registered_name in (None, class_name, arguments) and module is not None
        is_builtin = is_builtin and symbols.is_allowed_function(arguments, module, keras)
        is_allowed = is_builtin or _get_custom_object(arguments, keras) is not None
        return None if is_allowed else f"calls the function {arguments} from {module}"
    custom_class = _get_custom_class(entry, keras)
    is_builtin = custom_class is None and registered_name in (None, class_name)
    is_builtin = is_builtin and symbols.is_allowed_class(class_name, module, keras)
    if custom_class is None and not is_builtin:
        return f"requires the class {class_name}, which is not an allow-listed Keras class"
    if not isinstance(arguments, dict):
        return None
    is_lambda_subclass = keras.layers.Lambda in getattr(custom_class, "__mro__", ())
    if class_name == "Lambda" or is_lambda_subclass:
        return _check_lambda(arguments, keras)
    return _check_arguments(class_name, arguments)


def _get_custom_class(entry: dict[str, Any], keras: ModuleType) -> Any:
    """Return the class if `class_name` (legacy loader) and `registered_name` resolve alike."""
    class_name, registered_name = entry["class_name"], entry.get("registered_name")
    # With a module and no registered name, Keras 2 imports the module.
    if registered_name is None and entry.get("module") is None:
        registered_name = class_name
    custom_class = _get_custom_object(registered_name, keras)
    is_same_class = custom_class is _get_custom_object(class_name, keras)
    is_same_name = getattr(custom_class, "__name__", None) == class_name
    return custom_class if is_same_class or is_same_name else None


def _check_lambda(arguments: dict[str, Any], keras: ModuleType) -> str | None:
    function_types = [item for key, item in arguments.items() if key.endswith("_type")]
    if "lambda" in function_types or isinstance(arguments.get("function"), list):
        return "contains Python bytecode"
    # Early Keras 2 stores a named function as its bare name.
    for name in map(arguments.get, ("function", "output_shape", "mask")):
        is_unregistered = isinstance(name, str) and _get_custom_object(name, keras) is None
        if is_unregistered and not symbols.is_allowed_function(name, None, keras):
            return f"calls the function {name}"
    return None


def _check_arguments(class_name: str, config: dict[str, Any]) -> str | None:
    vocabulary = config.get("vocabulary")
    is_bytes = isinstance(vocabulary, dict) and vocabulary.get("class_name") == "__bytes__"
    if isinstance(vocabulary, str) or is_bytes:  # A lookup layer treats a string as a file path.
        return "reads its vocabulary from another file"
    if class_name in _OP_LAMBDAS and not symbols.is_allowed_tf_function(config["function"]):
        return f"calls tf.{config['function']}"
    if class_name != "TensorFlowOpLayer" or symbols.is_allowed_layer_op(config["node_def"]["op"]):
        return None
    return f"runs the op {config['node_def']['op']}"


def _get_custom_object(name: Any, keras: ModuleType) -> Any:
    """Return the object that the caller's code has registered as `name`, or None."""
    return keras.saving.get_registered_object(name) if isinstance(name, str) else None
