"""Record how a constant is computed from the array that the file stores.

The passes see a narrow or shared weight as an ordinary constant. Its encoding is metadata of its
tensor, and `passes.weights.storage` writes it as nodes that a runtime folds when it loads the file.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_KEY = "cnnx.weight_encoding"
_NARROW_DTYPES = frozenset(
    map(np.dtype, ("int8", "uint8", "int16", "uint16", "float16", ml_dtypes.bfloat16))
)
# Below these element counts, the nodes that decode a constant cost about as much as they save.
_MIN_MATRIX_SIZE, _MIN_VECTOR_SIZE = 256, 8192


class Step(NamedTuple):
    """An ONNX op with its constant: an array, or a dtype, permutation, shape or pad widths.

    "Lookup" is a Gather from a table, with the weight as the indices.
    """

    op_type: str
    operand: Any
    axis: int = 0  # Used only by Gather.

    @property
    def is_layout(self) -> bool:
        return self.op_type in ("Transpose", "Reshape", "Pad", "Gather")

    def apply(self, x: np.ndarray) -> np.ndarray:
        match self.op_type:
            case "Cast":
                return x.astype(self.operand)
            case "Lookup":
                return self.operand[x]
            case "Transpose":
                return x.transpose(self.operand)
            case "Reshape":
                return x.reshape(self.operand)
            case "Pad":
                return np.pad(x, self.operand)
            case "Gather":
                return x.take(self.operand, self.axis)
        with np.errstate(all="ignore"):
            return ARITHMETIC[self.op_type](x, self.operand)


@dataclass(frozen=True, eq=False)
class WeightEncoding:
    stored: np.ndarray
    steps: tuple[Step, ...] = ()
    is_shared: bool = False  # Whether another consumer reads `stored` too.

    def append_steps(self, *steps: Step) -> WeightEncoding:
        return WeightEncoding(self.stored, (*self.steps, *steps), self.is_shared)

    def decode_array(self) -> np.ndarray:
        array = self.stored
        for step in self.steps:
            array = step.apply(array)
        return array


def list_dtype_values(dtype: np.dtype) -> np.ndarray:
    """Return each value of an 8-bit or 16-bit `dtype`, ordered by its bits, as a Lookup's table."""
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def is_weight_shape(shape: tuple[int, ...]) -> bool:
    """Return whether a constant of `shape` is large enough to be stored narrow or shared."""
    is_matrix = sum(size > 1 for size in shape) > 1
    return bool(np.prod(shape) >= (_MIN_MATRIX_SIZE if is_matrix else _MIN_VECTOR_SIZE))


def is_narrow_weight(array: np.ndarray) -> bool:
    return array.dtype in _NARROW_DTYPES and is_weight_shape(array.shape)


def get_encoding(value: ir.Value | None) -> WeightEncoding | None:
    tensor = None if value is None or value.is_graph_input() else value.const_value
    return None if tensor is None else tensor.meta.get(_KEY)


def set_encoding(value: ir.Value, encoding: WeightEncoding) -> ir.Value:
    """Give the constant `value` a new tensor, since the clones of a model share the old one."""
    assert value.const_value is not None
    value.const_value = ir.Tensor(value.const_value.numpy(), name=value.name)
    value.const_value.meta[_KEY] = encoding
    return value


def get_narrow_encoding(value: ir.Value | None) -> WeightEncoding | None:
    """Return the encoding of `value`, which has no steps if `value` is itself a narrow weight."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    if encoding := get_encoding(value):
        return encoding
    tensor = value.const_value
    is_narrow = tensor.dtype.numpy() in _NARROW_DTYPES and is_narrow_weight(tensor.numpy())
    return WeightEncoding(tensor.numpy()) if is_narrow else None
