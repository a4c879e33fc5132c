"""Run a Python file that the user specified, and trace the model that its function returns.

The file may configure TensorFlow through the environment, so this module does not import it.
"""

import os
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.formats import DetectedModel
from cnnx.sources.load_options import LoadOptions
from cnnx.sources.random_state import preserve_python_random_state, preserve_tensorflow_random_state
from cnnx.sources.tensorflow_import import defer_tensorflow_import
from cnnx.sources.user_modules import run_user_module

if TYPE_CHECKING:
    from cnnx.sources.traced_source import TracedSource

BUILD_SEED = 0
_IMPORT_TIME_VARIABLES = ("TF_USE_LEGACY_KERAS", "TF_ENABLE_ONEDNN_OPTS")

type _Checksums = dict[int, tuple[Any, int]]  # Each variable and its initial checksum, by `id`.


def load_python_file(file: DetectedModel, function: str, options: LoadOptions) -> TracedSource:
    initial: _Checksums = {}
    advice = f"Fix the file so that {function}() returns the model."
    with (
        _report_late_variables() as notes,
        _seed_build(initial) as complete_import,
        run_user_module(file.path, advice) as namespace,
    ):
        if not callable(namespace.get(function)):
            raise CnnxError(
                f"{file.path} defines no {function}(). Add one that returns a Keras model or "
                f"a tf.function, or specify another function: {file.path}:FUNCTION."
            )
        model = namespace[function]()
        complete_import()
        from cnnx.sources.in_memory import trace_object
        from cnnx.sources.keras.weights import load_weights

        if file.weights is not None:
            if not getattr(model, "built", True):
                trace_object(model, options)  # Only a built model has weights to load.
            notes += load_weights(model, file.weights)
        source = trace_object(model, options)
    source.description += f" from {function}()"
    source.notes += notes
    if file.weights is None:
        source.notes.append(_describe_weights(source, initial, function))
    return source


@contextmanager
def _seed_build(initial: _Checksums) -> Iterator[Callable[[], None]]:
    """Make the initial weights and the automatic layer names deterministic, and fill `initial`."""

    def record_checksum(create: Callable[..., Any], **kwargs: Any) -> Any:
        import tensorflow as tf

        variable = create(**kwargs)
        with tf.init_scope():
            # Skip constant-initialized variables such as biases: training may not change them.
            if variable.dtype.is_floating and _is_nonuniform(variable.numpy()):
                initial[id(variable)] = variable, _compute_checksum(variable)
        return variable

    def seed_tensorflow() -> None:
        import keras
        import tensorflow as tf
        from keras.src.backend.common import global_state

        stack.enter_context(preserve_tensorflow_random_state())
        stack.enter_context(tf.variable_creator_scope(record_checksum))
        global_state.set_global_attribute("object_name_uids", None)
        if (keras2_backend := sys.modules.get("tf_keras.src.backend")) is not None:
            keras2_backend._SEED_GENERATOR.generator = None  # Keras 2 then draws from `random`.
        with preserve_python_random_state():  # The file may have seeded these before its import.
            keras.utils.set_random_seed(BUILD_SEED)

    with (
        preserve_python_random_state(),
        ExitStack() as stack,
        defer_tensorflow_import(seed_tensorflow) as complete_import,
    ):
        random.seed(BUILD_SEED)
        np.random.seed(BUILD_SEED)
        yield complete_import


@contextmanager
def _report_late_variables() -> Iterator[list[str]]:
    """Add a note, or extend the error, if the file configures an already imported TensorFlow."""
    names = _IMPORT_TIME_VARIABLES if "tensorflow" in sys.modules else ()
    previous = {name: os.environ.get(name) for name in names}

    def list_notes() -> list[str]:
        return [
            f"The file sets {name}, but this process had already imported TensorFlow. "
            "Set it before that import, or run `cnnx export`."
            for name, value in previous.items()
            if os.environ.get(name, value) != value
        ]

    notes: list[str] = []
    try:
        yield notes
    except CnnxError as error:
        if not list_notes():
            raise
        raise CnnxError("\n".join([str(error), *list_notes()])) from error
    notes += list_notes()


def _describe_weights(source: TracedSource, initial: _Checksums, function: str) -> str:
    kernels = [initial[id(capture)] for capture in source.captures if id(capture) in initial]
    unchanged = sum(_compute_checksum(variable) == checksum for variable, checksum in kernels)
    if unchanged:
        is_all = unchanged == len(kernels)
        subject = "The weights" if is_all else f"{unchanged} of {len(kernels)} kernels"
        return (
            f"{subject} are untrained: {function}() left them at their initial values "
            f"(seed {BUILD_SEED}). Pass trained weights with {format_option('weights')}."
        )
    origin = "set by" if source.function.variables else "constants from"
    note = f"The weights are {origin} {function}(): untrained (seed {BUILD_SEED})"
    return f"{note}, unless that function loads or trains them."


def _is_nonuniform(values: Any) -> bool:
    return values.size > 1 and values.min() != values.max()


def _compute_checksum(variable: Any) -> int:
    return zlib.crc32(variable.numpy().tobytes())
