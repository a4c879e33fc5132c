"""Import TensorFlow with its startup log messages suppressed."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from cnnx.sources.random_state import preserve_python_random_state
from cnnx.stderr_redirection import suppress_native_stderr

_LOCK = threading.RLock()
_LIBRARIES = ("tensorflow", "keras", "tf_keras")


def import_tensorflow() -> None:
    with _LOCK:
        if "tensorflow" in sys.modules:
            return
        defaults = {"TF_CPP_MIN_LOG_LEVEL": "3", "KERAS_BACKEND": "tensorflow"}
        added = {name: value for name, value in defaults.items() if name not in os.environ}
        os.environ.update(added)
        try:
            # TensorFlow logs its first messages before it reads the log level. Its logger retains
            # the current `sys.stderr`, so that stream must stay open.
            with suppress_native_stderr(keep_python=False):
                importlib.import_module("tensorflow")
                if "KERAS_BACKEND" in added:
                    importlib.import_module("keras")
        finally:
            for name in added:  # Both libraries read these variables only on import.
                os.environ.pop(name, None)


@contextmanager
def defer_tensorflow_import(on_import: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Call `import_tensorflow` and `on_import` once, when this thread first imports TensorFlow.

    Until then, user code can set the environment variables that TensorFlow and Keras read on
    import. The yielded function makes both calls immediately, unless they have been made.
    """
    with ExitStack() as pending:
        # Hold the lock, so that an export in another thread cannot import TensorFlow first.
        pending.enter_context(_LOCK)

        def complete_import() -> None:
            if hook in sys.meta_path:
                sys.meta_path.remove(hook)
                if "KERAS_BACKEND" in os.environ and "tensorflow" not in sys.modules:
                    os.environ["KERAS_BACKEND"] = "tensorflow"  # The file may have changed it.
                with preserve_python_random_state():  # The import draws random numbers.
                    import_tensorflow()
                pending.close()
                on_import()

        hook = _ImportHook(complete_import)
        sys.meta_path.insert(0, hook)
        try:
            if "tensorflow" in sys.modules:
                complete_import()
            yield complete_import
        finally:
            if hook in sys.meta_path:
                sys.meta_path.remove(hook)


class _ImportHook(MetaPathFinder, Loader):
    """Calls `callback`, which must remove this hook, in place of importing one of `_LIBRARIES`."""

    def __init__(self, callback: Callable[[], None]):
        self._callback, self._thread = callback, threading.current_thread()

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname not in _LIBRARIES or threading.current_thread() is not self._thread:
            return None
        # Act in the loader, because libraries also call `find_spec` to test for a package.
        if (spec := PathFinder.find_spec(fullname, path)) is not None:
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]  # The import statement returns the module's replacement.
        self._callback()
        importlib.import_module(module.__name__)
