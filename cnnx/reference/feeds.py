"""Validate feeds against the dtypes and shapes that the graph declares."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.onnx_io.loading import to_read_only
from cnnx.reference.precision import WIDE_FLOATS
from cnnx.strings import to_string_array

type SymbolBindings = dict[str, tuple[int, str | None]]  # dimension name: (size, feed name)


def check_feeds(feeds: Mapping[ir.Value, Any], dtype: np.dtype | None) -> dict[ir.Value, Any]:
    """Return `feeds` as read-only arrays of the declared dtypes, or of `dtype` for floats."""
    arrays = {value: _convert_feed(value, value.type, feed, dtype) for value, feed in feeds.items()}
    symbols: SymbolBindings = {}
    for value, feed in arrays.items():
        if isinstance(feed, np.ndarray):
            _check_shape(value, feed.shape, symbols)
    return arrays


def _convert_feed(value: ir.Value, declared: Any, feed: Any, dtype: np.dtype | None) -> Any:
    if isinstance(declared, ir.OptionalType):
        return None if feed is None else _convert_feed(value, declared.elem_type, feed, dtype)
    if isinstance(declared, ir.SequenceType):
        return [_convert_feed(value, declared.elem_type, item, dtype) for item in feed]
    if declared is None and isinstance(feed, list) and not value.is_graph_input():
        return [_convert_feed(value, None, item, dtype) for item in feed]
    if declared is not None and declared.dtype == ir.DataType.STRING:
        return to_read_only(to_string_array(feed))
    try:
        array = np.asarray(feed)
    except ValueError as error:
        raise CnnxError(f"The feed {value.name!r} is not an array: {error}") from error
    if declared is None or declared.dtype == ir.DataType.UNDEFINED:
        return to_read_only(array)
    expected = declared.dtype.numpy()
    mismatch = f"The feed {value.name!r} is {array.dtype}, but the model expects {expected}"
    if array.dtype.kind in "OSU" or (array.dtype.kind == "c" and expected.kind != "c"):
        raise CnnxError(f"{mismatch}.")
    if dtype is not None and expected in WIDE_FLOATS:
        return to_read_only(array.astype(dtype, copy=False))
    converted = array.astype(expected, copy=False)
    allows_rounding = declared.dtype.is_floating_point() or expected.kind == "c"
    if converted is not array and not allows_rounding and not np.array_equal(converted, array):
        raise CnnxError(f"{mismatch}, which cannot represent the feed's values.")
    return to_read_only(converted)


def _check_shape(value: ir.Value, shape: tuple[int, ...], symbols: SymbolBindings) -> None:
    if value.shape is None:
        return
    # Some exporters write -1 for a dynamic dimension.
    if len(shape) != len(value.shape) or any(
        isinstance(dim, int) and 0 <= dim != size
        for dim, size in zip(value.shape, shape, strict=True)
    ):
        raise CnnxError(f"The feed {value.name!r} has shape {list(shape)}; expected {value.shape}.")
    if not value.is_graph_input():
        return
    for dim, size in zip(value.shape, shape, strict=True):
        if isinstance(dim, ir.SymbolicDim) and dim.value and dim.value.isidentifier():
            bound_size, first_name = symbols.setdefault(dim.value, (size, value.name))
            if bound_size != size:
                sizes = f"{bound_size} in the feed {first_name!r}, but {size} in {value.name!r}"
                raise CnnxError(f"The dimension {dim.value!r} is {sizes}.")
