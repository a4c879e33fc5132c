"""Name the layer that does not run on the TensorFlow backend, or computes other values there."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import keras
import ml_dtypes
import numpy as np
import tensorflow as tf

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.keras.backends.model_transfer import describe_layer
from cnnx.sources.keras.backends.remote_model import RemoteModel, override_method
from cnnx.sources.keras.backends.remote_source import FILE_ADVICE, compute_difference

_MAX_COMPARED_CALLS = 4  # For each layer. A recurrent cell is called at every time step.
# The attributes that select a behavior in which backends differ.
_REPORTED_ATTRIBUTES = ("interpolation", "antialias", "fill_mode", "padding", "strides")


def explain_tracing_error(remote: RemoteModel, error: CnnxError) -> CnnxError:
    """Return `error` with the backend's limits, if the model's code raised it while tracing."""
    cause: BaseException = error
    while isinstance(cause, CnnxError) and cause.__cause__ is not None:
        cause = cause.__cause__
    if isinstance(cause, CnnxError):
        return error
    # Keras names the innermost layer last.
    names = re.findall(r"when calling (\w+)\.call\(\)", str(cause))[-1:]
    layers = [x for x in remote.model._flatten_layers() if type(x).__name__ in names]
    subject = f"The {names[0]} layer" if names else "The model"
    subject = (
        describe_layer(layers[0]).replace("layer", "Layer", 1) if len(layers) == 1 else subject
    )
    return CnnxError(
        f"{subject} cannot run on Keras's TensorFlow backend, on which cnnx traces the model. "
        f"Write it with keras.ops, not with {remote.backend} functions or tensor methods. Read "
        f"dynamic sizes with keras.ops.shape, or make them static with {format_option('shape')}."
        f"\n{error}"
    )


def describe_backend_difference(remote: RemoteModel) -> str:
    """Describe the first layer that gives other values on the two backends, or return ""."""
    if remote.rerun_worst_case is None:
        return ""
    mismatches: list[tuple[Any, float]] = []
    with ExitStack() as stack, suppress(CnnxError):
        for operation in remote.objects:
            if isinstance(operation, keras.Operation):
                call = _create_comparing_call(remote, operation, mismatches)
                stack.enter_context(override_method(operation, call))
        remote.rerun_worst_case()
    backends = f"Keras's {remote.backend} and TensorFlow backends"
    if not mismatches and remote.max_difference <= _get_threshold(tf.float32):
        return ""
    if not mismatches:
        amount = f"{remote.max_difference:.1e}"
        return f"The model's outputs on {backends} have a relative difference of {amount}."
    layer, difference = mismatches[0]
    attributes = [f"{k}={vars(layer)[k]!r}" for k in _REPORTED_ATTRIBUTES if k in vars(layer)]
    details = ", ".join([*attributes, f"relative difference {difference:.1e}"])
    return (
        f"The cause is {describe_layer(layer)}, which computes different values on {backends} "
        f"({details}). Change that layer, or {FILE_ADVICE}."
    )


def _create_comparing_call(
    remote: RemoteModel, operation: Any, mismatches: list[tuple[Any, float]]
) -> Callable[..., Any]:
    """Return a `call` that gives both backends the same arguments, so errors do not accumulate."""
    local_call, call_count = operation.call, 0

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal call_count
        call_count += 1
        expected = None
        if not mismatches and call_count <= _MAX_COMPARED_CALLS and tf.executing_eagerly():
            with suppress(CnnxError):
                expected = remote.call_operation(operation, args, kwargs, update=False)
        actual = local_call(*args, **kwargs)
        for first, second in zip(*map(tf.nest.flatten, (actual, expected)), strict=False):
            if isinstance(first, tf.Tensor) and isinstance(second, tf.Tensor):
                difference = compute_difference(np.asarray(first), np.asarray(second))
                if difference > _get_threshold(first.dtype):
                    mismatches.append((operation, difference))
        return actual

    return call


def _get_threshold(dtype: tf.DType) -> float:
    """Return a relative difference that exceeds the rounding error of one layer."""
    return float(ml_dtypes.finfo(dtype.as_numpy_dtype).eps) ** (2 / 3) if dtype.is_floating else 0
