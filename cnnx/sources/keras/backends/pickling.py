"""Pickle values for a process that has neither the caller's `__main__` nor its tensor library."""

import io
import linecache
import marshal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np

_LOCK = threading.RLock()  # cloudpickle's registry of modules is global.


class PortablePickler(cloudpickle.Pickler):
    """Pickles a tensor as a NumPy array, and code that cannot be imported by value."""

    def reducer_override(self, value: Any) -> Any:
        if is_backend_tensor(value):
            return np.asarray, (convert_to_numpy(value),)
        if isinstance(value, BaseException):  # The constructor's parameters may not be `args`.
            return _restore_exception, (type(value), value.args), vars(value)
        if isinstance(value, CodeType):  # AutoGraph needs the source, which cloudpickle drops.
            return _restore_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if isinstance(value, (type, FunctionType)):
            with _register_if_unimportable(value.__module__):
                return super().reducer_override(value)
        return super().reducer_override(value)


def serialize_value(value: Any) -> bytes:
    PortablePickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def is_backend_tensor(value: Any) -> bool:
    tensor_classes = ("jax", "Array"), ("torch", "Tensor"), ("tensorflow", "Tensor")
    return any(
        isinstance(value, getattr(sys.modules.get(module), name, ()))
        for module, name in tensor_classes
    )


def convert_to_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach") and (keras := sys.modules.get("keras")) is not None:
        tensor = tensor.detach().cpu()
        if keras.backend.backend() == "torch":  # PyTorch itself cannot convert bfloat16.
            return np.array(keras.ops.convert_to_numpy(tensor))
    return np.asarray(tensor)


def _restore_code(bytecode: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(bytecode)
    if lines:  # A notebook's cell has no file.
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


def _restore_exception(error_class: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = error_class.__new__(error_class)
    error.args = args
    return error


@contextmanager
def _register_if_unimportable(module_name: str) -> Iterator[None]:
    """Pickle by value from a module that was loaded from a path, as pytest and plugins do."""
    with _LOCK, ExitStack() as stack:
        module = sys.modules.get(module_name)
        is_registered = module_name in cloudpickle.list_registry_pickle_by_value()
        if module is not None and not is_registered and not _is_importable(module_name):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_importable(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return any(finder.find_spec(package, None) is not None for finder in sys.meta_path)
