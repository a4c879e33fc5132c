"""Measure errors, magnitudes and rounding error estimates of arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cnnx.verification.tolerance.rounding_model import EPSILON

_MIN_PROBABILITY = 1e-30
_DENORMAL_ERROR = 1e-35  # TensorFlow flushes denormals to zero, which changes a sum by up to this.
_ZERO_THRESHOLD = 1e-30
_MAX_MASK_VALUE = -9000


@dataclass(frozen=True)
class ErrorNorms:
    """The root mean square and the maximum of absolute values."""

    rms: float
    peak: float

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> ErrorNorms:
        values = np.concatenate([np.abs(array).ravel() for array in arrays])
        peak = float(values.max(initial=0))
        if not 0 < peak < math.inf:
            return cls(peak, peak)
        return cls(peak * math.sqrt(np.mean(np.square(values / peak))), peak)

    def divide(self, other: ErrorNorms) -> tuple[float, float]:
        return _compute_ratio(self.rms, other.rms), _compute_ratio(self.peak, other.peak)


@dataclass(frozen=True)
class ErrorStatistics:
    error: ErrorNorms
    magnitude: ErrorNorms

    SHAPE_MISMATCH: ClassVar[ErrorStatistics]

    @classmethod
    def from_arrays(cls, actual: np.ndarray, expected: np.ndarray) -> ErrorStatistics:
        is_float = expected.dtype.kind == "f"
        if is_float and expected.size:  # A fast path for finite values: this runs for every layer.
            statistics = cls(_compute_norms(expected - actual), _compute_norms(expected))
            if math.isfinite(statistics.error.rms + statistics.magnitude.rms):
                return statistics
        magnitude = compute_magnitude([expected]) if is_float else ErrorNorms(0, 0)
        return cls(ErrorNorms.from_arrays([compute_absolute_error(actual, expected)]), magnitude)

    @property
    def relative_error(self) -> float:
        return self.error.divide(self.magnitude)[0]


ErrorStatistics.SHAPE_MISMATCH = ErrorStatistics(ErrorNorms(math.inf, math.inf), ErrorNorms(1, 1))


def _compute_norms(array: np.ndarray) -> ErrorNorms:
    flat = array.ravel("K")
    return ErrorNorms(math.sqrt(flat @ flat / flat.size), float(max(flat.max(), -flat.min())))


def replace_nonfinite(array: np.ndarray) -> np.ndarray:
    if array.dtype.hasobject:  # With a magnitude of 1, the relative error of a wrong string is 1.
        return np.ones(array.shape)
    return np.nan_to_num(array.astype("float64"), nan=0, posinf=0, neginf=0)


def compute_magnitude(arrays: Sequence[np.ndarray]) -> ErrorNorms:
    return ErrorNorms.from_arrays(list(map(replace_nonfinite, arrays)))


def is_zero(array: np.ndarray) -> bool:
    """Return whether all values are zero, or so small that they are partly flushed to zero."""
    if array.dtype.hasobject:
        return False
    return all(np.abs(x).max(initial=0) <= _ZERO_THRESHOLD for x in (_sample_values(array), array))


def is_degenerate(array: np.ndarray) -> bool:
    """Return whether `array` is zero, or has several elements that are all equal."""
    is_equal = ((x == array.flat[0]).all() for x in (_sample_values(array), array))
    return is_zero(array) or (array.size > 1 and all(is_equal))


def has_additive_mask(array: np.ndarray) -> bool:
    """Return whether huge negative elements, as before a masked softmax, dominate the norm."""
    sample = array.flat[:: array.size // 251 + 1]
    low = sample.min(initial=0)
    return bool(-np.inf < low <= _MAX_MASK_VALUE and np.any(abs(sample[sample != 0]) < -1e-3 * low))


def _sample_values(array: np.ndarray) -> np.ndarray:
    """Return about 60 elements, which usually avoid a scan of the whole array."""
    return array.flat[:: array.size // 61 + 1]


def compute_noise_floor(norms: ErrorNorms, ratio: float = EPSILON) -> ErrorNorms:
    return ErrorNorms(ratio * norms.rms + _DENORMAL_ERROR, ratio * norms.peak + _DENORMAL_ERROR)


def _compute_ratio(error: float, noise: float) -> float:
    return error / noise if noise else math.inf if error else 0.0


def to_logits(probabilities: np.ndarray) -> np.ndarray:
    """Return log probabilities, which expose the errors that a saturated softmax suppresses."""
    return np.log(np.maximum(probabilities.astype("float64"), _MIN_PROBABILITY))


def compute_absolute_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return |actual - expected|: 0 for two NaNs, and infinity for one NaN or unequal shapes."""
    if actual.shape != expected.shape:
        return np.array([np.inf])
    if expected.dtype.hasobject:
        return np.asarray(actual != expected, "float64")
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(actual.astype("float64") - expected)
    if actual.dtype.kind != "f" and expected.dtype.kind != "f":
        error = np.maximum(error, 1)  # Distinct large integers can be equal in float64.
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(is_equal, 0, np.where(np.isnan(error), np.inf, error))


def measure_max_errors(actual: list[np.ndarray], expected: list[np.ndarray]) -> tuple[float, float]:
    """Return the maximum absolute error, and its ratio to the largest finite `expected` value."""
    errors = map(compute_absolute_error, actual, expected, strict=True)
    peak = max(float(error.max(initial=0)) for error in errors)
    return peak, _compute_ratio(peak, compute_magnitude(expected).peak)


def estimate_rounding_noise(outputs: list[np.ndarray], deviations: list[np.ndarray]) -> ErrorNorms:
    """Return the norms of `deviations`: at least the noise floor, or 0 for integer `outputs`."""
    if outputs[0].dtype.kind != "f":
        return ErrorNorms(0, 0)
    noise, floor = compute_magnitude(deviations), compute_noise_floor(compute_magnitude(outputs))
    return ErrorNorms(max(noise.rms, floor.rms), max(noise.peak, floor.peak))
