"""Describe the inputs of a case, and draw arrays for them."""

import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

_SIZES = (0, 1, 1, 2, 3, 4, 5, 9, 17)
_SMALL_FLOATS = [0.0, 0.5, 1, 1.5, 2, 2.5, 3, 6, 30]
_EXTREME_FLOATS = [1e-30, 1e-8, 1e-3, 0.999, 12, 17, 21, 50, 100, 1e4, 2**23 + 1, 1e10, 1e30, 3e38]
_NON_FINITE = [np.nan, np.inf, -np.inf]


class ValueDomain(enum.Enum):
    EXTREME = "The full range of the dtype, with NaN and infinity."
    MODERATE = "With NaN and infinity, but small enough that no sum overflows."
    FINITE = "Moderate and finite, for ops whose result on NaN TensorFlow leaves unspecified."
    DISTINCT = "Finite and without ties."
    UNIT = "From 0 to 1."


@dataclass(frozen=True)
class Operand:
    """The specification of one input. `axes` is a string such as "n,H,3,m?".

    A number is a static size. A letter is a dynamic size, which is never 0 if it is uppercase.
    With "?", the axis has that size or 1, so that it broadcasts.
    """

    axes: str
    dtype: str = "float32"
    values: ValueDomain = ValueDomain.MODERATE

    def create_spec(self, name: str) -> tf.TensorSpec:
        shape = [int(axis) if axis.isdigit() else None for axis in self._split_axes()]
        return tf.TensorSpec(shape, np.dtype(self.dtype), name)

    def list_boundary_values(self, allow_non_finite: bool = True) -> np.ndarray:
        dtype, is_extreme = np.dtype(self.dtype), self.values is ValueDomain.EXTREME
        if dtype.hasobject:
            return np.array(["", " ", "a", "A", "a\0", "ab", "é", "青"], object)
        if dtype.kind == "b":
            return np.array([False, True])
        if dtype.kind in "iu":
            limits, values = np.iinfo(dtype), [0, 1, 2, 3, 7, -1, -2, -7]
            if is_extreme:
                values += [limits.min, limits.min + 1, limits.max, limits.max - 1]
                values += [2**24 + 1, -(2**31) - 1, 2**32, 2**53 + 1, -(2**53) - 1]
            return np.array([v for v in values if limits.min <= v <= limits.max], dtype)
        if self.values is ValueDomain.UNIT:
            return np.array([0, 0.5, 1], dtype)
        values = _SMALL_FLOATS + _EXTREME_FLOATS * is_extreme
        has_non_finite = allow_non_finite and self.values in (
            ValueDomain.EXTREME,
            ValueDomain.MODERATE,
        )
        return np.array([*values, *np.negative(values), *_NON_FINITE * has_non_finite], dtype)

    def draw_array(
        self, rng: np.random.Generator, sizes: dict[str, int], set_index: int
    ) -> np.ndarray:
        """Return a random array. `sizes` stores each letter's size, shared between the operands."""
        shape = [self._draw_size(rng, sizes, axis) for axis in self._split_axes()]
        boundary = rng.choice(self.list_boundary_values(allow_non_finite=False), shape)
        if np.dtype(self.dtype).kind != "f":
            return np.asarray(boundary, self.dtype)
        samples = rng.random(shape) if self.values is ValueDomain.UNIT else rng.normal(size=shape)
        fraction = 0 if self.values is ValueDomain.DISTINCT else rng.choice([0, 0.3, 1])
        array = np.where(rng.random(shape) < fraction, boundary, samples).astype(self.dtype)
        if (
            array.size
            and set_index % 2
            and self.values in (ValueDomain.EXTREME, ValueDomain.MODERATE)
        ):
            array.flat[rng.integers(array.size)] = rng.choice([np.nan, *_NON_FINITE])
        return array

    def _split_axes(self) -> list[str]:
        return self.axes.split(",") if self.axes else []

    @staticmethod
    def _draw_size(rng: np.random.Generator, sizes: dict[str, int], axis: str) -> int:
        if axis.isdigit():
            return int(axis)
        size = sizes.setdefault(axis[0], int(rng.choice(_SIZES[axis[0].isupper() :])))
        return 1 if axis.endswith("?") and rng.random() < 0.4 else size


def draw_input_sets(
    operands: Sequence[Operand], seed: int, count: int
) -> Iterator[list[np.ndarray]]:
    rng = np.random.default_rng(seed)
    for set_index in range(count):
        sizes: dict[str, int] = {}
        yield [operand.draw_array(rng, sizes, set_index) for operand in operands]


def combine_boundary_values(operands: Sequence[Operand]) -> Iterator[list[np.ndarray]]:
    """Yield every combination, for elementwise operands of rank 2.

    Each value of the last operand is in a separate input set, since TensorFlow rejects some values,
    such as a divisor of 0.
    """
    *first_values, last_values = (operand.list_boundary_values() for operand in operands)
    if not first_values:
        yield [last_values[None]]
        return
    grids = [grid.reshape(1, -1) for grid in np.meshgrid(*first_values)]
    for value, shape in itertools.product(last_values, [(1, 1), grids[0].shape]):
        yield [*grids, np.full(shape, value)]
