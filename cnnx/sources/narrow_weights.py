"""Identify the float32 weights that a source file stores in a narrower dtype."""

import hashlib
from typing import NamedTuple

import numpy as np

type WeightKey = tuple[tuple[int, ...], bytes]


class NarrowWeight(NamedTuple):
    """The weight `stored * scale + offset`."""

    stored: np.ndarray
    scale: float
    offset: float


def compute_weight_key(array: np.ndarray) -> WeightKey:
    """Identify a weight by its content, which tracing preserves, unlike its name."""
    return array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()
