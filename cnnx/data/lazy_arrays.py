"""Arrays whose samples are read on demand."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class LazyArray(ABC):
    """Supports indexing along axis 0, which reads the samples and returns a NumPy array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    # If true, `shape` describes only the first sample, and samples are read one at a time.
    is_ragged = False

    @abstractmethod
    def read_samples(self, indices: np.ndarray) -> np.ndarray: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray | list[int]) -> np.ndarray:
        if isinstance(index, slice):
            return self.read_samples(np.arange(*index.indices(len(self))))
        if isinstance(index, (int, np.integer)):
            return self.read_samples(np.array([range(len(self))[index]]))[0]
        return self.read_samples(np.asarray(index))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


type Array = np.ndarray | LazyArray
type _Transform = Callable[[np.ndarray], np.ndarray]


def is_ragged(array: Array) -> bool:
    return isinstance(array, LazyArray) and array.is_ragged


class TransformedArray(LazyArray):
    """Applies `function` to the samples of `base` when they are read."""

    def __init__(self, base: Array, function: _Transform, shape: tuple[int, ...], dtype: np.dtype):
        self._base, self._function = base, function
        self.shape, self.dtype, self.is_ragged = shape, dtype, is_ragged(base)

    def read_samples(self, indices: np.ndarray) -> np.ndarray:
        return self._function(self._base[indices])


class ConcatenatedArray(LazyArray):
    """The concatenation of `parts` along axis 0."""

    def __init__(self, parts: Sequence[Array]):
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self.shape = (int(self._starts[-1]), *parts[0].shape[1:])
        self.dtype = np.result_type(*{part.dtype for part in parts})
        self.is_ragged = any(is_ragged(p) or p.shape[1:] != self.shape[1:] for p in parts)

    def read_samples(self, indices: np.ndarray) -> np.ndarray:
        part_ids = np.searchsorted(self._starts, indices, side="right") - 1
        offsets, splits = indices - self._starts[part_ids], np.flatnonzero(np.diff(part_ids)) + 1
        runs = zip(np.split(part_ids, splits), np.split(offsets, splits), strict=True)
        return np.concatenate([self._parts[ids[0]][run] for ids, run in runs])


def reshape_array(array: Array, shape: tuple[int, ...]) -> Array:
    """Reshape `array`. A lazy array stays lazy if the size of axis 0 is unchanged."""
    if shape == array.shape:
        return array
    if isinstance(array, LazyArray) and shape[:1] == array.shape[:1]:
        return TransformedArray(array, lambda x: x.reshape(len(x), *shape[1:]), shape, array.dtype)
    return np.asarray(array).reshape(shape)
