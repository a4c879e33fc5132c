"""Load a graph's weights once, and convert them once if they are small."""

import numpy as np
import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.onnx_io.loading import to_array, to_read_only
from cnnx.reference.ops.convolution_kernels import arrange_filters
from cnnx.reference.precision import to_working_dtype

# The limit for a graph's weights in float64, and for the values that are computed from them alone.
MAX_CACHED_BYTES = 2**22


class WeightCache:
    def __init__(self, graph: ir.Graph):
        tensors = [value.const_value for value in graph.initializers.values()]
        self.is_small = sum(8 * x.size for x in tensors if x is not None) <= MAX_CACHED_BYTES
        self._arrays: dict[ir.Value, np.ndarray] = {}
        self._converted: dict[tuple[ir.Value, str | None, bool], np.ndarray] = {}

    def load(self, value: ir.Value) -> np.ndarray:
        if value not in self._arrays:
            if value.const_value is None:
                raise CnnxError(f"The graph uses the undefined value {value.name!r}.")
            self._arrays[value] = to_array(value.const_value)
        return self._arrays[value]

    def convert(self, value: ir.Value, dtype: np.dtype | None, is_filter: bool) -> np.ndarray:
        """Return `value` in the working `dtype`, and in Conv's memory layout if `is_filter`."""
        key = value, None if dtype is None else dtype.char, is_filter  # NumPy: float64 == None.
        if key not in self._converted:
            array = self.load(value)
            array = array if dtype is None else to_working_dtype(array, dtype)
            array = arrange_filters(array) if is_filter and array.ndim > 2 else array
            self._converted[key] = to_read_only(array)
        return self._converted[key]
