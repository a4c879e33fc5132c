"""Map TensorFlow dtypes to ONNX dtypes for which onnxruntime has CPU kernels."""

from typing import Any

import numpy as np
import onnx_ir as ir

_T = ir.DataType
HALF_PRECISION = ("float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
# A complex tensor is a real one with a last axis of size 2. These ops' handlers support that.
COMPLEX_AWARE_OPS: set[str] = set()
_BY_NAME = {
    **dict.fromkeys(HALF_PRECISION, _T.FLOAT),
    **dict.fromkeys(FLOAT8, _T.FLOAT),
    "complex64": _T.FLOAT,
    "complex128": _T.DOUBLE,
    "string": _T.STRING,
    **{f"q{t.name.lower()}": t for t in (_T.INT8, _T.UINT8, _T.INT16, _T.UINT16, _T.INT32)},
    # A handle is translated to its contents, which have their own dtype.
    "resource": _T.FLOAT,
    "variant": _T.FLOAT,
}


def to_onnx_dtype(dtype: Any) -> ir.DataType:
    """Return the ONNX dtype. 16-bit floats map to float32, since few CPU kernels support them."""
    return _BY_NAME.get(dtype.name) or _T.from_numpy(np.dtype(dtype.as_numpy_dtype))
