"""Compare two runs of one model, whose kernels may round differently."""

import numpy as np


def are_floats_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """`tolerance` is relative to the largest finite magnitude of `expected`."""
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
