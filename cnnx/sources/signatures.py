"""Convert between nested call arguments and the flat list of an ONNX file's inputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cnnx.data import Array, Samples
from cnnx.errors import CnnxError
from cnnx.sources.io_names import flatten_with_names


def flatten_specs(arguments: Mapping[str, Any]) -> list[tf.TensorSpec]:
    """Return the specs in `arguments`, in the order in which `substitute_tensors` replaces them."""
    specs = []
    for parameter, argument in arguments.items():
        names = {id(leaf): name for name, leaf in flatten_with_names(argument, parameter)}
        for leaf in tf.nest.flatten(argument):
            if isinstance(leaf, tf.TensorSpec):
                specs.append(tf.TensorSpec(leaf.shape, leaf.dtype, leaf.name or names[id(leaf)]))
            elif isinstance(leaf, tf.TypeSpec):
                raise CnnxError(f"Input {parameter!r} is sparse or ragged. Use a dense tensor.")
    return specs


def substitute_tensors(arguments: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Return `arguments` with each `tf.TensorSpec` replaced by the next item of `tensors`."""
    remaining = iter(tensors)
    return tf.nest.map_structure(
        lambda leaf: next(remaining) if isinstance(leaf, tf.TensorSpec) else leaf, arguments
    )


def list_required_parameters(function: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return [p.name for p in required if p.name not in ("training", "mask")] or ["inputs"]


def infer_argument_specs(function: Callable[..., Any], samples: Samples) -> dict[str, Any]:
    """Return specs for the parameters of `function` from `samples`, with a dynamic axis 0."""
    names = list_required_parameters(function)
    specs = [_infer_spec(array) for array in samples.arrays]
    by_name = dict(zip(samples.names, specs, strict=False))
    if all(name in by_name for name in names):
        return {name: by_name[name] for name in names}
    if len(names) == len(specs):
        return dict(zip(names, specs, strict=True))
    if len(names) == 1:
        return {names[0]: by_name or specs}
    expected = f"The model takes {len(names)} inputs ({', '.join(names)})"
    raise CnnxError(f"{expected}, but the data has {len(specs)}. Pass one array per input.")


def _infer_spec(array: Array) -> tf.TensorSpec:
    # float64 is usually just NumPy's default dtype, and Keras also casts it to float32.
    dtype = "float32" if array.dtype == np.float64 else array.dtype
    return tf.TensorSpec((None, *array.shape[1:]) if array.ndim else (), dtype)
