"""Apply `SignatureOptions` to the declared inputs and outputs of a source's function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.io_names import deduplicate_names
from cnnx.sources.load_options import (
    Shape,
    SignatureOptions,
    make_unknown_name_error,
    resolve_input_names,
)

type ModelFunction = Callable[..., Mapping[str, Any]]

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class SignatureAdapter:
    """Map the inputs and outputs of the ONNX file to those of the source's function."""

    def __init__(self, declared: Sequence[tf.TensorSpec], overrides: SignatureOptions):
        self._overrides = overrides
        names = deduplicate_names(spec.name for spec in declared)
        self._declared = dict(zip(names, declared, strict=True))
        values = resolve_input_names(overrides.values, names)
        self._values = {k: convert_fixed_value(k, v, self._declared[k]) for k, v in values.items()}
        unbound = [name for name in self._declared if name not in self._values]
        self._names = list(resolve_input_names(dict.fromkeys(overrides.inputs), unbound)) or unbound
        if missing := [name for name in unbound if name not in self._names]:
            raise CnnxError(
                f"The model also requires {', '.join(missing)}. Add each to "
                f"{format_option('inputs')}, or bind it with {format_option('set', 'NAME=VALUE')}."
            )
        if not unbound:
            raise CnnxError("The model has no remaining inputs, so there is nothing to export.")
        shapes = resolve_input_names(overrides.shapes, unbound)
        self.signature: list[tf.TensorSpec] = []
        self.axis_names: list[Shape] = []  # The user-specified shape of each input, or ().
        self._nchw_inputs: set[str] = set()
        for name in self._names:
            spec, shape = self._declared[name], shapes.get(name)
            sizes = spec.shape if shape is None else _refine_shape(name, spec, shape)
            if overrides.nchw and sizes.rank == len(TO_NCHW):
                self._nchw_inputs.add(name)
                sizes = [sizes[axis] for axis in TO_NCHW]
                shape = shape and tuple(shape[axis] for axis in TO_NCHW)
            self.signature.append(tf.TensorSpec(sizes, spec.dtype, name))
            self.axis_names.append(shape or ())
        if overrides.nchw and not self._nchw_inputs:
            raise CnnxError(f"{format_option('nchw')} requires a 4-D input; the model has none.")

    def call(self, function: ModelFunction, tensors: Sequence[Any]) -> dict[str, Any]:
        feeds = dict(zip(self._names, tensors, strict=True))
        feeds |= {name: tf.transpose(feeds[name], TO_NHWC) for name in sorted(self._nchw_inputs)}
        feeds |= {name: tf.constant(value) for name, value in self._values.items()}
        results = function(*(feeds[name] for name in self._declared))
        outputs = {}
        for name in self._overrides.outputs or results:
            if name not in results:
                raise make_unknown_name_error(name, results, "output")
            result = tf.convert_to_tensor(results[name])
            is_nchw = self._overrides.nchw and result.shape.rank == len(TO_NCHW)
            outputs[name] = tf.transpose(result, TO_NCHW) if is_nchw else result
        return outputs


def to_tensor_shape(shape: Shape) -> tf.TensorShape:
    return tf.TensorShape([size if isinstance(size, int) else None for size in shape])


def convert_fixed_value(name: str, value: Any, spec: tf.TensorSpec) -> np.ndarray:
    array = np.asarray(value)
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype.as_numpy_dtype)
    is_valid = spec.dtype.is_floating or (converted == array).all()
    if not is_valid or not spec.shape.is_compatible_with(array.shape):
        expected = f"{spec.dtype.name} of shape {spec.shape}"
        raise CnnxError(f"Cannot set {name} to {value}: expected {expected}.")
    return converted


def _refine_shape(name: str, spec: tf.TensorSpec, shape: Shape) -> tf.TensorShape:
    sizes = to_tensor_shape(shape)
    if not sizes.is_subtype_of(spec.shape):
        raise CnnxError(
            f"Input {name!r} has shape {spec.shape}, which {format_option('shape')} cannot change "
            f"to {sizes}. Keep its rank and its static dimensions."
        )
    return sizes
