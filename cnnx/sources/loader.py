"""Detect a model's format and load it, importing TensorFlow only for a source that needs it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cnnx.errors import CnnxError
from cnnx.file_io import PathLike, read_file_header
from cnnx.messages import format_option
from cnnx.sources.format_detection import detect_format
from cnnx.sources.formats import DetectedModel, ModelFormat, make_parser_error
from cnnx.sources.load_options import LoadOptions, SignatureOptions
from cnnx.sources.tensorflow_import import import_tensorflow

if TYPE_CHECKING:
    from cnnx.data import Samples
    from cnnx.sources.traced_source import TracedSource


def _split_function_suffix(source: PathLike) -> tuple[Path, str]:
    """Split `file.py:function` into the path and the function name, which defaults to `build`."""
    file, _, function = os.fspath(source).rpartition(":")
    is_python = file.lower().endswith(".py")
    return (Path(file), function or "build") if is_python else (Path(source), "build")


def detect_model(source: object, options: LoadOptions) -> DetectedModel | None:
    """Detect the format of a path without TensorFlow. Return None for an in-memory model."""
    if isinstance(options.custom_objects, Path):
        read_file_header(options.custom_objects)
    path = _split_function_suffix(source)[0] if isinstance(source, (str, os.PathLike)) else None
    detected = None if path is None else detect_format(path, options.weights)
    has_signatures = detected and detected.format in (ModelFormat.SAVED_MODEL, ModelFormat.TFLITE)
    if options.overrides.signature and not has_signatures:
        option = format_option("signature")
        raise CnnxError(f"Only SavedModels and TFLite files have signatures. Omit {option}.")
    if detected is None and options.weights is not None:
        raise CnnxError("`weights` applies only to files. Load the weights into the model first.")
    return detected


def load_source(
    source: object,
    samples: Samples | None = None,
    options: LoadOptions | None = None,
    detected: DetectedModel | None = None,
) -> TracedSource:
    """Load a path, Keras model or `tf.function`. `samples` supplies undeclared input shapes."""
    options = options or LoadOptions.from_arguments(source, SignatureOptions())
    options = replace(options, samples=samples)
    detected = detected or detect_model(source, options)
    traced = _trace_source(source, detected, options)
    from cnnx.sources.state.stateless_source import expose_state  # It imports TensorFlow.

    return expose_state(traced)


def _trace_source(
    source: object, detected: DetectedModel | None, options: LoadOptions
) -> TracedSource:
    if detected is None or detected.format is not ModelFormat.PYTHON:
        import_tensorflow()  # A Python file first sets the environment that TensorFlow reads.
    if detected is None:
        from cnnx.sources.in_memory import trace_object

        return trace_object(source, options)
    assert isinstance(source, (str, os.PathLike))
    if detected.format is ModelFormat.PYTHON:
        from cnnx.sources.python_files import load_python_file

        return load_python_file(detected, _split_function_suffix(source)[1], options)
    try:
        return _load_file(detected, options)
    except CnnxError, MemoryError:
        raise
    except Exception as error:  # A corrupt file can make its parser raise any exception.
        raise make_parser_error(detected.path, detected.format.value, error) from error


def _load_file(detected: DetectedModel, options: LoadOptions) -> TracedSource:
    if detected.format is ModelFormat.KERAS_HUB_PRESET:
        from cnnx.sources.keras.presets import load_preset

        return load_preset(detected, options)
    if detected.keras_config is not None:
        from cnnx.sources.keras.loader import load_keras_file

        return load_keras_file(detected, options)
    if detected.format is ModelFormat.TFLITE:
        from cnnx.sources.tflite.tracing import load_tflite_file

        return load_tflite_file(detected.path, options)
    if detected.format is ModelFormat.TFJS:
        from cnnx.sources.tfjs.loader import load_tfjs_model

        return load_tfjs_model(detected, options)
    from cnnx.sources.graphdef.loader import load_graph_file

    return load_graph_file(detected, options)
