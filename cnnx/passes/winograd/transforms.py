"""Winograd's minimal filtering algorithm: y = A [(G w) * (B x)] computes one tile of outputs.

A tile of m outputs with r taps needs m + r - 1 products instead of m r. The matrices evaluate
and interpolate polynomials at m + r - 1 points, one of which is infinity.
"""

from functools import cache, reduce
from typing import NamedTuple

import numpy as np

# Finite interpolation points with low rounding error, by product count. They are short binary
# fractions, so that A and B are exact in float32.
_INTERPOLATION_POINTS = {
    1: (),
    2: (0,),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, -1, 0.625, 1.75),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0, 1, -1, 1.75, -1.75, 0.375),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
    9: (0, 0.75, -0.75, 1.25, -1.25, 2.5, -2.5, 0.25),
    10: (0, 0.375, -0.375, 0.75, -0.75, 1.25, -1.25, 2.5, -2.5),
}
MAX_PRODUCT_COUNT = max(_INTERPOLATION_POINTS)


class WinogradTransforms(NamedTuple):
    outputs: np.ndarray  # A
    kernel: np.ndarray  # G
    inputs: np.ndarray  # B


@cache
def compute_transforms(tiles: tuple[int, ...], taps: tuple[int, ...]) -> WinogradTransforms:
    """Return the transforms for tile sizes `tiles` and kernel sizes `taps`, in row-major order."""
    per_axis = zip(*map(_compute_1d_transforms, tiles, taps, strict=True), strict=True)
    return WinogradTransforms(*(reduce(np.kron, matrices) for matrices in per_axis))


def _compute_1d_transforms(tile: int, taps: int) -> WinogradTransforms:
    count = tile + taps - 1
    points = np.array(_INTERPOLATION_POINTS[count], float)

    def build_vandermonde(degrees: int) -> np.ndarray:
        return np.vstack([points[:, None] ** np.arange(degrees), np.eye(degrees)[-1]])

    # Each row of B is the polynomial whose roots are all the other points.
    other_points = [np.delete(points, index) for index in range(len(points))]
    roots = [*other_points, points]
    inputs = np.array([np.resize(np.r_[np.atleast_1d(np.poly(r))[::-1], 0], count) for r in roots])
    scales = [np.prod(point - other) for point, other in zip(points, other_points, strict=True)]
    kernel = build_vandermonde(taps) / np.array([*scales, 1])[:, None]
    return WinogradTransforms(build_vandermonde(tile).T, kernel, inputs)


@cache
def measure_rounding_error(tiles: tuple[int, ...], taps: tuple[int, ...]) -> float:
    """Return the largest relative RMS float32 error of any tile position, up to twice the mean.

    The error is measured on random data with a typical channel count.
    """
    a, g, b = compute_transforms(tiles, taps)
    rng, channels = np.random.default_rng(0), 128
    x = rng.normal(size=(len(b), 16 * channels)).astype("float32")
    kernel = rng.normal(size=(g.shape[1], channels * 16)).astype("float32")

    def convolve_tiles(dtype: str) -> np.ndarray:
        transformed = (b.astype(dtype) @ x).reshape(len(b), 16, channels)
        weights = (g.astype(dtype) @ kernel).reshape(len(g), channels, 16)
        return a.astype(dtype) @ (transformed @ weights).reshape(len(b), -1)

    expected = convolve_tiles("float64")
    return float(np.std(convolve_tiles("float32") - expected, axis=1).max() / np.std(expected))
