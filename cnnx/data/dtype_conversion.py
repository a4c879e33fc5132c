"""Convert arrays to an input's dtype without changing their values."""

from typing import Any

import numpy as np

from cnnx.errors import CnnxError
from cnnx.strings import to_string_array
from cnnx.tensor_spec import TensorSpec


def to_ndarray(data: Any) -> np.ndarray:
    try:
        return np.asarray(data)
    except ValueError as error:
        raise CnnxError("The data is not a rectangular array of numbers.") from error


def check_dtype(dtype: np.dtype, spec: TensorSpec) -> None:
    if dtype != spec.dtype and dtype.kind not in ("OSTU" if spec.dtype.hasobject else "biuf"):
        raise CnnxError(f"Input {spec} does not accept data of dtype {dtype}. Convert the data.")


def convert_dtype(data: Any, spec: TensorSpec) -> np.ndarray:
    """Cast `data` to `spec.dtype`, and reject any change of value except float rounding."""
    array = to_ndarray(data)
    check_dtype(array.dtype, spec)
    if spec.dtype.hasobject:  # onnxruntime would convert bytes and numbers with str().
        return to_string_array(data)
    if array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
    if spec.dtype.kind == "f":
        changed = np.isinf(converted)
        changed = changed & np.isfinite(array) if changed.any() else changed
    else:
        changed = converted != array
    if changed.any():
        raise CnnxError(
            f"Input {spec} cannot hold the {array.dtype} value {array[changed].flat[0]}. "
            f"Convert the data to {spec.dtype} first."
        )
    return converted
