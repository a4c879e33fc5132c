"""The working dtype: the float type that a run computes in, overriding the declared dtypes."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from cnnx.errors import CnnxError

# Narrower floats are storage types, and the quantization ops depend on their exact dtype.
WIDE_FLOATS = frozenset(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))


def parse_working_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise CnnxError(
            f"The reference executor computes in float32 or float64, not {np.dtype(dtype)}. "
            "Pass dtype=None to use the model's declared dtypes."
        )
    return np.dtype(dtype)


def to_working_dtype(value: Any, dtype: np.dtype) -> Any:
    """Cast the `WIDE_FLOATS` arrays in a tensor, sequence or optional `value` to `dtype`."""
    if isinstance(value, np.ndarray):
        return value.astype(dtype) if value.dtype != dtype and value.dtype in WIDE_FLOATS else value
    if isinstance(value, list):
        return [to_working_dtype(item, dtype) for item in value]
    return value


def resolve_target_dtype(to: int, dtype: np.dtype) -> int:
    """Return the working `dtype` if `to` is float32 or float64; else return `to`."""
    is_full_width = to in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return ir.DataType.from_numpy(dtype) if is_full_width else to
