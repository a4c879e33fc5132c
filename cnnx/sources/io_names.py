"""Names for inputs, outputs and their dynamic axes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.load_options import Shape
from cnnx.tensor_spec import TensorSpec

_SPATIAL_AXES = {3: ("length",), 4: ("height", "width"), 5: ("depth", "height", "width")}


def flatten_with_names(structure: Any, name: str, path: str = "") -> list[tuple[str, Any]]:
    """Return each leaf of `structure`, named by its keys, or by `name` and its index."""
    if structure is None:
        return []
    if hasattr(structure, "_asdict"):
        structure = structure._asdict()
    if isinstance(structure, Mapping):
        paths = {f"{path}_{key}" if path else str(key): item for key, item in structure.items()}
    elif isinstance(structure, (list, tuple)):
        paths = {f"{path or name}_{index}": item for index, item in enumerate(structure)}
    else:
        return [(path or name, structure)]
    return [leaf for inner, item in paths.items() for leaf in flatten_with_names(item, name, inner)]


def deduplicate_names(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    used, result = set(reserved), []
    for name in names:
        candidate, count = name, 0
        while candidate in used:
            count += 1
            candidate = f"{name}_{count}"
        used.add(candidate)
        result.append(candidate)
    return result


def make_input_specs(
    specs: Sequence[tf.TensorSpec], shared_batch: bool, shapes: list[Shape], unbatched: list[bool]
) -> tuple[TensorSpec, ...]:
    """Name the dynamic axes. Equal names imply equal sizes, so only `shared_batch` shares one."""
    inputs = []
    for spec, user_shape, is_unbatched in zip(specs, shapes, unbatched, strict=True):
        name = spec.name
        if spec.shape.rank is None:
            option = format_option("shape", f"{name}=N,224,224,3")
            raise CnnxError(f"Input {name!r} has unknown rank. Specify a shape, such as {option}.")
        prefix = f"{name}_" if len(specs) > 1 else ""
        is_unbatched = is_unbatched and not shared_batch
        sizes = [None] * is_unbatched + spec.shape.as_list()
        axes = [prefix + axis for axis in _name_axes(sizes)[is_unbatched:]]
        if shared_batch and axes:
            axes[0] = "batch"
        for axis, size in enumerate(user_shape):
            axes[axis] = size if isinstance(size, str) else axes[axis]
        shape = tuple(axes[i] if size is None else size for i, size in enumerate(spec.shape))
        inputs.append(TensorSpec(name, _to_io_dtype(name, spec.dtype), shape))
    return tuple(inputs)


def make_output_spec(name: str, tensor: tf.Tensor) -> TensorSpec:
    dtype = _to_io_dtype(name, tensor.dtype)
    if tensor.shape.rank is None:
        return TensorSpec(name, dtype, None)
    sizes = (f"{name}_dim{i}" if size is None else size for i, size in enumerate(tensor.shape))
    return TensorSpec(name, dtype, tuple(sizes))


def _name_axes(shape: list[int | None]) -> list[str]:
    spatial = _SPATIAL_AXES.get(len(shape))
    if spatial is None:
        return ["batch", "length", *(f"dim{axis}" for axis in range(2, len(shape)))][: len(shape)]
    if shape[1] is not None and shape[-1] is None:
        return ["batch", "channels", *spatial]
    return ["batch", *spatial, "channels"]


def _to_io_dtype(name: str, dtype: tf.DType) -> np.dtype:
    if dtype == tf.bfloat16:  # NumPy has no bfloat16, so applications could not feed or read it.
        return np.dtype("float32")
    if dtype == tf.string:
        return np.dtype(object)
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise CnnxError(
            f"{name!r} has dtype {dtype.name}. Inputs and outputs must be real numbers, "
            "booleans or strings. Export a subgraph whose inputs and outputs have such dtypes."
        )
    return np.dtype(dtype.as_numpy_dtype)
