"""Downsample the errors of a tensor into a heat map for the HTML report."""

import math
from dataclasses import dataclass

import numpy as np

_MAX_SIDE, _MAX_CHANNELS = 56, 128
_MAX_ERROR = 1e30  # JSON cannot represent infinity.


@dataclass(frozen=True)
class HeatMap:
    """The maximum error in each cell, in multiples of the rounding error."""

    shape: tuple[int, ...]  # The tensor's shape, channels last.
    rows: str
    columns: str
    cells: list[list[float]]
    channels: list[float]

    @classmethod
    def from_errors(cls, errors: np.ndarray) -> HeatMap:
        shape, errors = errors.shape, np.minimum(np.atleast_2d(errors), _MAX_ERROR)
        channels = errors.reshape(-1, errors.shape[-1]).max(0)
        if errors.ndim > 3:
            names = "image row", "image column"
            grid = errors.max(-1).reshape(-1, *errors.shape[-3:-1]).max(0)
        elif errors.ndim == 3:
            names, grid = ("channel", "step"), errors.max(0).T
        else:
            names, grid = ("sample", "channel"), errors
        cells = _pool_rows(_pool_rows(grid, _MAX_SIDE).T, _MAX_SIDE).T
        return cls(shape, *names, cells.tolist(), _pool_rows(channels, _MAX_CHANNELS).tolist())


def _pool_rows(array: np.ndarray, max_count: int) -> np.ndarray:
    starts = range(0, len(array), math.ceil(len(array) / max_count))
    return np.maximum.reduceat(array, starts).round(1)
