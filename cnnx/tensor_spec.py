"""The types that describe and hold the inputs and outputs of a model."""

from dataclasses import dataclass

import numpy as np

type Arrays = dict[str, np.ndarray]


def format_dtype(dtype: np.dtype) -> str:
    return "string" if dtype.hasobject else str(dtype)


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dynamic dimension is a string; `shape` is None for an unknown rank."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        shape = "?" if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.name}: {format_dtype(self.dtype)}[{shape}]"

    def accepts_shape(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(isinstance(d, str) or d == n for d, n in pairs)
