"""The error function, absent from NumPy, as a Taylor series around the nearest grid point."""

import math
from functools import cache
from typing import Any

import numpy as np

from cnnx.reference.ops.arguments import preserve_dtype
from cnnx.reference.ops.registry import Array, op

_MAX_INPUT = 6  # For larger arguments, erf rounds to 1 in float64.
_POINTS_PER_UNIT = 4096
_CHUNK_SIZE = 16384  # The temporary arrays for this many elements fit in the CPU cache.


@op()
@preserve_dtype
def Erf(x: Array) -> Array:
    if x.dtype.kind != "f":
        return Erf(x.astype(np.float64))
    terms = _compute_taylor_terms(x.dtype)
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.nditer([x, None], flags, buffersize=_CHUNK_SIZE) as chunks:
        for chunk, out in chunks:
            offset = np.clip(chunk, -_MAX_INPUT, _MAX_INPUT) * _POINTS_PER_UNIT
            nearest = np.rint(offset)
            offset -= nearest
            index = (nearest + _MAX_INPUT * _POINTS_PER_UNIT).astype(np.intp)
            # For a NaN input, `index` is arbitrary but `offset` propagates the NaN.
            total = terms[-1].take(index, mode="clip")
            for term in terms[-2::-1]:
                total *= offset
                total += term.take(index, mode="clip")
            out[...] = total
        return chunks.operands[1]


@cache
def _compute_taylor_terms(dtype: np.dtype) -> list[Array]:
    """Return the Taylor coefficients at every grid point, for offsets measured in grid steps."""
    step = 1 / _POINTS_PER_UNIT
    grid = np.arange(-_MAX_INPUT * _POINTS_PER_UNIT, _MAX_INPUT * _POINTS_PER_UNIT + 1) * step
    slope = 2 / math.sqrt(math.pi) * np.exp(-grid * grid)
    derivatives = [np.array([math.erf(point) for point in grid]), slope, -2 * grid * slope]
    derivatives.append((4 * grid * grid - 2) * slope)
    # Half a step is 1.2e-4, so the first omitted term is under 1e-8 in float32, 1e-16 in float64.
    return [
        (derivative * step**order / math.factorial(order)).astype(dtype)
        for order, derivative in enumerate(derivatives[: 4 if dtype == np.float64 else 2])
    ]
