"""Infer the value range that each input expects from its consumers."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.random import Generator

from cnnx.graphs.lookup_tables import list_table_keys
from cnnx.graphs.op_traits import DATA_MOVEMENT_OPS
from cnnx.graphs.values import get_attribute, get_constant, get_dims, get_input, get_scalar

_PASS_THROUGH = DATA_MOVEMENT_OPS | {"Where", "Add", "Sub"}
_UNKNOWN_STRINGS = np.array(["", " ", "0", "unknown", "Unknown word", "ünknown", "未知"], object)
_MAX_DEPTH = 8
_MIN_PIXEL_SCALE = 30


@dataclass(frozen=True)
class ValueRange:
    low: float
    high: float
    is_integer: bool = False  # An integer range includes `high`.
    keys: tuple[int | str, ...] = ()  # The keys of the lookup tables that read the input.
    unknown_fraction: float = 0.25  # How many elements are not drawn from `keys`.

    def __str__(self) -> str:
        if self.keys:
            return "table keys"
        return "strings" if self is STRING_RANGE else f"{self.low:g}..{self.high:g}"

    def sample_array(
        self, rng: Generator, shape: tuple[int, ...], dtype: np.dtype, vary_samples: bool = False
    ) -> np.ndarray:
        """Sample uniformly. `vary_samples` varies the channel means, so pooled samples differ."""
        if self.keys:
            others = replace(self, keys=()).sample_array(rng, shape, dtype, vary_samples)
            keys = np.array(self.keys, dtype)[rng.integers(len(self.keys), size=shape), ...]
            return np.where(rng.random(shape) < self.unknown_fraction, others, keys)
        if dtype.hasobject:
            return _UNKNOWN_STRINGS[rng.integers(len(_UNKNOWN_STRINGS), size=shape), ...]
        if self.is_integer:
            return rng.integers(int(self.low), int(self.high) + 1, shape).astype(dtype)
        unit = np.asarray(rng.random(shape))
        if vary_samples and len(shape) > 2:
            size = (shape[0], *[1] * (len(shape) - 2), shape[-1])
            contrast = rng.uniform(0.4, 1, size)
            unit = unit * contrast + (1 - contrast) * rng.random(size)
        return np.asarray(self.low + (self.high - self.low) * unit).astype(dtype)


SIGNED_RANGE, UNIT_RANGE, PIXEL_RANGE = ValueRange(-1, 1), ValueRange(0, 1), ValueRange(0, 255)
STRING_RANGE = ValueRange(0, 0)
INTEGER_RANGE = ValueRange(-9, 9)  # For a wide integer input whose consumers imply no range.


def infer_input_range(value: ir.Value) -> ValueRange:
    """Return valid indices for a Gather, 0..255 for a rescaling, or the dtype's default range."""
    dtype: np.dtype = np.dtype(value.dtype.numpy() if value.dtype else "float32")
    if dtype.kind == "b":
        return ValueRange(0, 1, is_integer=True)
    if dtype.kind in "Oiu" and (keys := _list_valid_keys(value, dtype)):
        return ValueRange(0, INTEGER_RANGE.high, is_integer=True, keys=keys)
    if dtype.hasobject:
        return STRING_RANGE
    inferred = _infer_from_consumers(value, 0)
    if dtype.kind not in "iu":
        return inferred or SIGNED_RANGE
    limits = np.iinfo(dtype)
    default = ValueRange(limits.min, limits.max) if dtype.itemsize == 1 else INTEGER_RANGE
    bounds = inferred or (UNIT_RANGE if _is_mask(value, 0) else default)
    return ValueRange(max(bounds.low, limits.min), min(bounds.high, limits.max), is_integer=True)


def _list_valid_keys(value: ir.Value, dtype: np.dtype) -> tuple[int | str, ...]:
    keys = list_table_keys(value)
    if dtype.hasobject:
        return tuple(key for key in keys if isinstance(key, str))
    limits = np.iinfo(dtype)
    return tuple(key for key in keys if isinstance(key, int) and limits.min <= key <= limits.max)


def is_loop_control_input(value: ir.Value) -> bool:
    """Return whether `value` is a float scalar or vector that may keep a Loop from terminating."""
    shape = get_dims(value)
    is_parameter = shape is not None and len(shape) < 2 and all(isinstance(n, int) for n in shape)
    if not is_parameter or value.dtype is None or not value.dtype.is_floating_point():
        return False
    seen, pending = {value}, [value]
    while pending:
        for consumer, index in pending.pop().uses():
            if consumer.op_type == "Loop" and index < 2:
                return True
            if consumer.op_type not in ("Shape", "Size"):
                pending += [output for output in consumer.outputs if output not in seen]
                seen.update(consumer.outputs)
    return False


def _infer_from_consumers(value: ir.Value, depth: int) -> ValueRange | None:
    ranges = []
    for consumer, index in value.uses():
        if consumer.op_type == "Gather" and index == 1:
            rows = (get_dims(get_input(consumer, 0)) or (None,))[get_attribute(consumer, "axis", 0)]
            ranges.append(ValueRange(0, rows - 1 if isinstance(rows, int) else 0, is_integer=True))
        elif _is_pixel_rescaling(consumer):
            ranges.append(PIXEL_RANGE)
        elif consumer.op_type in _PASS_THROUGH and depth < _MAX_DEPTH:
            ranges += filter(None, [_infer_from_consumers(consumer.outputs[0], depth + 1)])
    return min(ranges, key=lambda option: (not option.is_integer, option.high), default=None)


def _is_mask(value: ir.Value, depth: int) -> bool:
    """Return whether `value` is cast to bool or subtracted from 1."""
    return any(
        (node.op_type == "Cast" and get_attribute(node, "to") == ir.DataType.BOOL)
        or (node.op_type == "Sub" and get_scalar(node.inputs[0]) == 1)
        or (
            node.op_type in DATA_MOVEMENT_OPS
            and not index
            and depth < _MAX_DEPTH
            and _is_mask(node.outputs[0], depth + 1)
        )
        for node, index in value.uses()
    )


def _is_pixel_rescaling(node: ir.Node) -> bool:
    if node.op_type not in ("Mul", "Div", "Sub", "Add"):
        return False
    constant = next((a for a in map(get_constant, node.inputs) if a is not None and a.size), None)
    if constant is None or constant.dtype.kind != "f":
        return False
    size = np.abs(constant).mean()
    return bool(_MIN_PIXEL_SCALE <= (1 / max(size, 1e-9) if node.op_type == "Mul" else size) <= 256)
