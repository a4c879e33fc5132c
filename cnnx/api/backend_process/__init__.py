"""Run a command in a child process if this process's Keras does not use the TensorFlow backend.

Keras selects its backend once, on import, and importing TensorFlow imports Keras.
"""

import functools
import inspect
import os
from collections.abc import Callable

from cnnx import sources
from cnnx.data import Samples
from cnnx.data.batch_iterables import MAX_EXAMPLE_SAMPLES, is_batch_iterable
from cnnx.errors import CnnxError
from cnnx.sources.keras.backends.selection import TENSORFLOW, get_keras_backend, is_keras3_layer
from cnnx.sources.load_options import LoadOptions, SignatureOptions


def require_tensorflow_backend[**P, R](
    source_parameter: str, reads_all_samples: bool = True
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a public command that loads the model or models in `source_parameter`."""

    def decorate_command(command: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(command)
        def run_command(*args: P.args, **kwargs: P.kwargs) -> R:
            if get_keras_backend() != TENSORFLOW:
                arguments = inspect.signature(command).bind(*args, **kwargs).arguments
                if _requires_keras(arguments.get(source_parameter), arguments.get("weights")):
                    from cnnx.api.backend_process.parent import run_in_child_process

                    if is_batch_iterable(arguments.get("data")):  # It may not be picklable.
                        max_samples = None if reads_all_samples else MAX_EXAMPLE_SAMPLES
                        arguments["data"] = Samples.from_data(arguments["data"], max_samples)
                    return run_in_child_process(command.__name__, arguments, source_parameter)
            return command(*args, **kwargs)

        return run_command

    return decorate_command


def _requires_keras(source: object, weights: str | None) -> bool:
    if isinstance(source, (list, tuple)):
        return any(_requires_keras(item, weights) for item in source)
    if not isinstance(source, (str, os.PathLike)):
        return is_keras3_layer(source)
    try:
        sources.detect_model(
            source, LoadOptions.from_arguments(source, SignatureOptions(), weights)
        )
    except CnnxError:  # An ONNX file or invalid input, which the command handles without Keras.
        return False
    return True
