"""Convert string tensors. cnnx and onnxruntime hold them as object arrays of `str`."""

from typing import Any

import numpy as np

from cnnx.errors import CnnxError


def to_string_array(data: Any) -> np.ndarray:
    """Return `data`, whose elements are `str` or UTF-8 `bytes`, as an object array of `str`."""
    array = np.array(data, object)
    array.flat[:] = [_decode_element(element) for element in array.flat]
    return array


def _decode_element(element: object) -> str:
    if isinstance(element, str):
        return str(element)
    if not isinstance(element, bytes):
        raise CnnxError(f"Expected a string, but got the {type(element).__name__} {element!s:.40}.")
    try:
        return element.decode()
    except UnicodeDecodeError:
        raise CnnxError(f"ONNX strings are UTF-8, but {element[:20]!r} is not.") from None
