"""The allow-lists of the classes and functions that a Keras configuration may name."""

import sys
from contextlib import suppress
from functools import cache
from operator import attrgetter
from types import ModuleType
from typing import Any

from tensorflow.python.framework import op_def_registry
from tensorflow.python.util import tf_export

from cnnx.sources.allowed_ops import ALLOWED_OPS

_BASE_CLASSES = """layers.Layer Operation initializers.Initializer regularizers.Regularizer
    constraints.Constraint mixed_precision.Policy losses.Loss metrics.Metric quantizers.Quantizer
    quantizers.QuantizationConfig""".split()  # noqa: SIM905
# Packages under `keras.src` whose classes take only numbers, names and serialized objects.
_CLASS_PACKAGES = """activations applications constraints dtype_policies initializers legacy.layers
    losses metrics mixed_precision ops premade_models quantizers regularizers""".split()  # noqa: SIM905
# Layers that saved models contain in addition to the public layers of the `layers` package.
_INTERNAL_LAYERS = """AddLoss AddMetric CuDNNGRU CuDNNLSTM Functional InputLayer Layer Model
    RandomFourierFeatures Sequential SharpnessAwareMinimization SlicingOpLambda
    SyncBatchNormalization TensorFlowOpLayer TFOpLambda""".split()  # noqa: SIM905
_FUNCTION_MODULES = ("activations", "ops", "losses", "metrics", "regularizers", "constraints")
# Modules under `tensorflow.python` whose functions are compositions of arithmetic ops.
_TENSORFLOW_MODULES = """framework.constant_op framework.tensor_conversion ops.array_ops
    ops.array_ops_stack ops.check_ops ops.clip_ops ops.embedding_ops ops.image_ops_impl
    ops.linalg.linalg_impl ops.linalg_ops ops.manip_ops ops.math_ops ops.nn_impl ops.nn_ops
    ops.numpy_ops.np_array_ops ops.numpy_ops.np_math_ops ops.ragged.ragged_array_ops
    ops.ragged.ragged_math_ops ops.signal ops.sort_ops ops.special_math_ops
    ops.tensor_getitem_override""".split()  # noqa: SIM905


def is_allowed_class(name: str, module: Any, keras: ModuleType) -> bool:
    classes = _find_allowed_classes(keras)
    if module is None:  # Keras then looks up `name` in its built-in registry.
        return any(name == allowed.__name__ for allowed in classes)
    symbol = _resolve_symbol(name, module, keras)
    return isinstance(symbol, type) and symbol in classes


def is_library_class(name: str, keras: ModuleType) -> bool:
    """Return whether a loaded module of Keras has the class `name`, allow-listed or not."""
    modules = [m for key, m in list(sys.modules.items()) if key.startswith(f"{keras.__name__}.")]
    return any(isinstance(getattr(m, "__dict__", {}).get(name), type) for m in modules)


def is_allowed_function(name: Any, module: Any, keras: ModuleType) -> bool:
    """`module` is "builtins" or None for a function that Keras finds by `name` alone."""
    if not isinstance(name, str) or name in ("get", "deserialize") or name.startswith("_"):
        return False
    namespaces = (getattr(keras, namespace, None) for namespace in _FUNCTION_MODULES)
    functions = [getattr(namespace, name, None) for namespace in namespaces]
    functions = [f for f in functions if callable(f) and not isinstance(f, type)]
    if module in (None, "builtins"):
        return bool(functions)
    symbol = _resolve_symbol(name, module, keras)
    return any(symbol is function for function in functions)


def is_allowed_tf_function(symbol_name: str) -> bool:
    """Resolve `symbol_name` with the same call as `TFOpLambda.from_config`."""
    function = tf_export.get_symbol_from_name(symbol_name)
    module = str(getattr(function, "__module__", None))
    if module.startswith("tensorflow.python.ops.gen_"):  # The generated wrapper of one op.
        op_key = function.__name__.replace("_", "").lower()
        return any(op_key == op.lower() and is_allowed_layer_op(op) for op in ALLOWED_OPS)
    return _is_in_packages(module, "tensorflow.python", _TENSORFLOW_MODULES)


def is_allowed_layer_op(op_type: str) -> bool:
    """Reject ops that reference resources or functions of the caller's eager context by name."""
    if op_type not in ALLOWED_OPS:
        return False
    attributes = op_def_registry.get(op_type).attr
    return not any("func" in formal.type or formal.name == "shared_name" for formal in attributes)


def _resolve_symbol(name: str, module: Any, keras: ModuleType) -> Any:
    """Return the symbol that Keras would load, or None if that would require an import."""
    package, dot, submodule = str(module).partition(".")
    if package not in ("keras", "tf_keras"):
        return None
    registry = sys.modules["keras.src.api_export"] if keras.__name__ == "keras" else tf_export
    if (symbol := registry.get_symbol_from_name(f"{module}.{name}")) is not None:
        return symbol
    imported_module = sys.modules.get(f"{keras.__name__}{dot}{submodule}")
    return None if imported_module is None else vars(imported_module).get(name)


@cache
def _find_allowed_classes(keras: ModuleType) -> set[type]:
    pending, classes = [], set()
    for base in _BASE_CLASSES:
        with suppress(AttributeError):  # Keras 2 and Keras 3 each lack some base classes.
            pending.append(attrgetter(base)(keras))
    root = f"{keras.__name__}.src"
    while pending:
        candidate = pending.pop()
        pending += candidate.__subclasses__()
        name, module = candidate.__name__, candidate.__module__
        is_public_layer = hasattr(keras.layers, name) and _is_in_packages(module, root, ["layers"])
        is_internal_layer = name in _INTERNAL_LAYERS and module.startswith(f"{root}.")
        if is_public_layer or is_internal_layer or _is_in_packages(module, root, _CLASS_PACKAGES):
            classes.add(candidate)
    return classes


def _is_in_packages(module: str, root: str, packages: list[str]) -> bool:
    return f"{module}.".startswith(tuple(f"{root}.{package}." for package in packages))
