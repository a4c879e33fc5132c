"""Resolve the functions of Lambdas and activations, which Keras saves without their globals."""

import base64
import builtins
import dis
import importlib
import marshal
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.util import tf_export

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.keras.allowed_symbols import is_allowed_tf_function
from cnnx.sources.keras.config_entries import iterate_entries

# The arguments that may be functions, and the keys under which Keras 2 stores their modules.
_MODULE_KEYS = {"function": "module", "output_shape": "output_shape_module", "mask": "mask_module"}
_APPLICATION_MODULE = re.compile(r"(tf_|tensorflow\.python\.)?keras(\.src)?[._]applications\.(\w+)")
# Keras 2 saves only a function's name. Other names than these could be the author's functions.
_KERAS2_ACTIVATIONS = {"softmax_v2": tf.nn.softmax, "log_softmax_v2": tf.nn.log_softmax}
_PREPROCESS_INPUT = "preprocess_input"
_INSTRUCTIONS_OFFSET = 26  # In a marshaled code object: its type, 5 counts and a bytes header.
_PROLOGUE_OPS = {dis.opmap[name] for name in ("COPY_FREE_VARS", "MAKE_CELL")}


def resolve_lambdas(
    path: Path, config: Any, keras: ModuleType, custom_objects: dict[str, Any], trust: bool
) -> dict[str, Any]:
    """Edit `config` to refer to the functions of its Lambdas by name, and return them by name.

    A function that is not resolved stays in `config`, for the safety check to reject.
    """
    functions: dict[str, Any] = {}
    for layer_name, entry in iterate_entries(config):
        arguments = entry.get("config")
        if entry["class_name"] != "Lambda" or not isinstance(arguments, dict):
            continue
        for key, module_key in _MODULE_KEYS.items():
            saved, module = arguments.get(key), arguments.get(module_key)
            bytecode = _get_bytecode(saved, arguments.get(f"{key}_type"))
            override = custom_objects.get(
                layer_name if key == "function" else f"{layer_name}_{key}"
            )
            function: Any = override if bytecode and isinstance(override, FunctionType) else None
            function = function or _find_library_function(saved, bytecode, module, keras)
            if function is None and bytecode and trust:
                namespace = _create_globals(keras, module) | custom_objects
                label = f"Lambda {layer_name!r} in {path}"
                _check_python_version(bytecode[0], label, layer_name, key)
                function = _load_function(bytecode, namespace, label, keras)
            if function is not None:
                name = f"cnnx_lambda_{len(functions)}"
                functions[name] = function
                arguments |= _create_reference(key, name, keras)
    return functions


def resolve_activations(
    config: Any, keras: ModuleType, custom_objects: dict[str, Any]
) -> dict[str, Any]:
    """Edit `config` to refer to activations such as `tf.nn.relu` by name, and return them."""
    functions: dict[str, Any] = {}
    for _, entry in iterate_entries(config):
        if not isinstance(arguments := entry.get("config"), dict):
            continue
        for key in ("activation", "recurrent_activation"):
            saved = arguments.get(key)
            name = str(saved.get("config") if isinstance(saved, dict) else saved)
            function = _find_library_function(saved, None, None, keras)
            if isinstance(saved, dict) and saved.get("module") == "builtins":
                function = custom_objects.get(name)  # Keras 2 does not find it for an `.h5` file.
            if function is None and name not in custom_objects:
                function = _KERAS2_ACTIVATIONS.get(name)
            if function is not None:
                functions[name := f"cnnx_activation_{len(functions)}"] = function
                arguments[key] = _create_reference("function", name, keras)["function"]
    return functions


def _get_bytecode(saved: Any, keras2_type: Any) -> tuple[bytes, Any, Any] | None:
    """Return the marshaled code of `saved`, its serialized defaults and its serialized closure."""
    if keras2_type == "lambda":
        code, defaults, closure = _unwrap_tuple(saved)
    elif isinstance(saved, dict) and saved.get("class_name") == "__lambda__":
        code, defaults, closure = map(saved["config"].get, ("code", "defaults", "closure"))
    else:
        return None
    try:
        return base64.b64decode(code), defaults, closure
    except TypeError, ValueError:  # Keras 2.0 did not use base64.
        return b"", defaults, closure


def _unwrap_tuple(value: Any) -> Any:
    is_tuple = isinstance(value, dict) and value.get("class_name") == "__tuple__"
    return value.get("items", value.get("config")) if is_tuple else value


def _find_library_function(
    saved: Any, bytecode: tuple[bytes, Any, Any] | None, module: Any, keras: ModuleType
) -> Callable[..., Any] | None:
    """Return the installed `preprocess_input` or allow-listed TensorFlow function for `saved`."""
    if bytecode:  # Keras 2 saves every function as bytecode, which is neither parsed nor run.
        name = _PREPROCESS_INPUT if _PREPROCESS_INPUT.encode() in bytecode[0] else ""
    elif isinstance(saved, dict) and saved.get("class_name") == "function":
        name, module = str(saved.get("config")), saved.get("module")
    else:
        return None
    if name == _PREPROCESS_INPUT and (match := _APPLICATION_MODULE.fullmatch(str(module))):
        return getattr(getattr(keras.applications, match[3], None), name, None)
    if str(module).startswith("tensorflow.python.ops.") and module in sys.modules:
        function = vars(sys.modules[module]).get(name)
        symbol_name = tf_export.get_canonical_name_for_symbol(function, add_prefix_to_v1_names=True)
        if symbol_name and is_allowed_tf_function(symbol_name):
            return tf_export.get_symbol_from_name(symbol_name)
    return None


def _create_globals(keras: ModuleType, module: Any) -> dict[str, Any]:
    """Return the customary imports of a notebook, and the globals of `module` if it is loaded."""
    is_keras3 = keras.__name__ == "keras"
    # In Keras 3, only `tensorflow.keras.backend` has functions such as `K.mean`.
    backend = (
        importlib.import_module("keras._tf_keras.keras").backend if is_keras3 else keras.backend
    )
    namespace = {"tf": tf, "tensorflow": tf, "np": np, "numpy": np, "math": math}
    namespace |= {"keras": keras, keras.__name__: keras, "K": backend, "backend": backend}
    namespace |= {name: getattr(keras, name) for name in ("layers", "ops") if hasattr(keras, name)}
    return namespace | (vars(sys.modules[module]) if module in sys.modules else {})


def _check_python_version(code: bytes, label: str, layer_name: str, key: str) -> None:
    """Reject another Python's bytecode, which would crash the process or compute other values.

    The code records no version, but it starts with RESUME, whose opcode differs among versions.
    """
    opcodes = (opcode for opcode in code[_INSTRUCTIONS_OFFSET::2] if opcode not in _PROLOGUE_OPS)
    has_bytes_header = code[21:22] in (b"s", b"\xf3")
    if not has_bytes_header or next(opcodes, None) != dis.opmap["RESUME"]:
        name = layer_name if key == "function" else f"{layer_name}_{key}"
        raise CnnxError(
            f"The {label} has the bytecode of another Python version, which Python "
            f"{sys.version_info.major}.{sys.version_info.minor} cannot run.\nDefine its {key} as "
            f"`custom_objects = {{{name!r}: lambda x: ...}}` in "
            f"{format_option('custom_objects', 'FILE.py')}."
        )


def _load_function(
    bytecode: tuple[bytes, Any, Any], namespace: dict[str, Any], label: str, keras: ModuleType
) -> FunctionType:
    code = marshal.loads(bytecode[0])
    if names := sorted(set(_iterate_globals(code)) - namespace.keys() - vars(builtins).keys()):
        items = ", ".join(f"{name!r}: ..." for name in names)
        raise CnnxError(
            f"The {label} uses globals that the file does not contain.\nDefine them as "
            f"`custom_objects = {{{items}}}` in {format_option('custom_objects', 'FILE.py')}."
        )

    def deserialize_value(value: Any) -> Any:
        if (items := _unwrap_tuple(value)) is not value:
            return tuple(map(deserialize_value, items))
        is_object = isinstance(value, dict | list)
        return keras.saving.deserialize_keras_object(value, safe_mode=False) if is_object else value

    defaults, closure = (tuple(deserialize_value(values) or ()) for values in bytecode[1:])
    return FunctionType(code, namespace, None, defaults, tuple(map(CellType, closure)))


def _iterate_globals(code: CodeType) -> Iterator[str]:
    yield from (item.argval for item in dis.get_instructions(code) if item.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_globals(constant)


def _create_reference(key: str, name: str, keras: ModuleType) -> dict[str, Any]:
    if keras.__name__ == "keras":
        return {key: {"class_name": "function", "config": name, "module": "builtins"}}
    return {key: name, f"{key}_type": "function", _MODULE_KEYS[key]: None}
