"""Infer the likely cause of a mismatch from the pattern of its errors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cnnx.messages import format_list
from cnnx.verification.diagnostics.heat_map import HeatMap
from cnnx.verification.report.results import MAX_ERROR_RATIO, Check
from cnnx.verification.tolerance import error_metrics

# The fraction of the error that a fitted model may leave unexplained.
_MAX_RESIDUAL, _MAX_ROUGH_RESIDUAL = 0.05, 0.5
_MIN_VALUE_COUNT = 4  # For each fitted parameter; fewer values would fit by chance.
_MAX_LISTED_CHANNELS = 8
_FLOAT16_ERROR_RANGE = (3e-5, 1e-3)  # Rounding to 11 bits gives a relative error of 2e-4.
_MAX_BORDER_WIDTH = 3


@dataclass(frozen=True)
class TensorDifference:
    """Two channels-last arrays. An error up to `tolerance` is rounding error."""

    actual: np.ndarray
    expected: np.ndarray
    tolerance: float

    @cached_property
    def absolute_error(self) -> np.ndarray:
        return error_metrics.compute_absolute_error(self.actual, self.expected)

    @cached_property
    def mismatch_mask(self) -> np.ndarray:
        return self.absolute_error > self.tolerance

    @cached_property
    def error(self) -> np.ndarray:
        return self.actual.astype("float64") - self.expected

    @cached_property
    def active_mask(self) -> np.ndarray:
        """A (positions, channels) mask without a Relu's zeros, which carry no information."""
        if min(self.actual.min(), self.expected.min()) < 0:
            return np.ones(_to_rows(self.expected).shape, bool)
        return _to_rows((self.actual != 0) & (self.expected != 0))

    def get_regression_terms(self, centered: bool) -> list[np.ndarray]:
        """Return the active expected values and errors; if `centered`, minus the channel means."""
        mask, counts = self.active_mask, np.maximum(self.active_mask.sum(0), 1)
        terms = [mask * _to_rows(x).astype("float64") for x in (self.expected, self.error)]
        return [mask * (x - x.sum(0) / counts) for x in terms] if centered else terms

    def is_negligible(self, residual: np.ndarray) -> bool:
        error = self.get_regression_terms(centered=False)[1]
        return _compute_rms(residual) < _MAX_RESIDUAL * _compute_rms(error)

    @property
    def can_fit_per_channel(self) -> bool:
        return bool(self.active_mask.sum() >= _MIN_VALUE_COUNT * self.active_mask.any(0).sum())


def diagnose_mismatch(difference: TensorDifference) -> str:
    """Return the likely cause of `difference`, or "" if no pattern matches."""
    if not np.isfinite(difference.absolute_error).all():
        return "One output has NaN or infinity where the other has a finite value."
    if difference.expected.dtype.kind != "f" or not difference.mismatch_mask.any():
        return ""
    return next(filter(None, (detect(difference) for detect in _DETECTORS)), "")


def _compute_rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype="float64"))))


def _to_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)


def _format_channels(d: TensorDifference) -> str:
    """List the mismatching channels, or return "" if most channels mismatch."""
    rows = _to_rows(d.mismatch_mask)
    indices = list(map(str, np.flatnonzero(rows.any(0))))
    if 2 * len(indices) > max(int(_to_rows(d.expected).any(0).sum()), 2):
        return ""
    noun = "channels" if len(indices) > 1 else "channel"
    return f"{noun} {format_list(indices, _MAX_LISTED_CHANNELS)} (of {rows.shape[1]})"


def _detect_permutation(d: TensorDifference) -> str:
    actual, expected = (np.sort(array[d.mismatch_mask]) for array in (d.actual, d.expected))
    if _compute_rms(actual - expected) > 1e-3 * _compute_rms(d.error[d.mismatch_mask]):
        return ""
    if channels := _format_channels(d):
        return f"The values of {channels} are permuted, which suggests swapped filters."
    return "The values are correct but permuted, which suggests a wrong layout."


def _detect_border(d: TensorDifference) -> str:
    mask = d.mismatch_mask
    for width in range(1, _MAX_BORDER_WIDTH + 1) if mask.ndim > 2 else ():
        inner = mask[:, *(slice(width, -width) if n > 1 else slice(None) for n in mask.shape[1:-1])]
        if 0 < inner.size < mask.size and not inner.any():
            return "Only border pixels differ, which suggests wrong padding."
    return ""


def _detect_shift(d: TensorDifference) -> str:
    axes = range(1, d.expected.ndim - 1)
    inner = (slice(None), *(slice(1, -1) if d.expected.shape[a] > 1 else slice(None) for a in axes))
    for shifts in np.ndindex(*[3] * len(axes)) if 0 < len(axes) < 4 else ():
        shifted = np.roll(d.expected, [shift - 1 for shift in shifts], tuple(axes))
        is_same = abs(d.actual[inner] - shifted[inner]) <= d.tolerance
        if set(shifts) != {1} and is_same.size and is_same.all() and d.mismatch_mask[inner].any():
            return "The values are shifted by one pixel, which suggests padding on the wrong side."
    return ""


def _detect_offset(d: TensorDifference) -> str:
    error = d.get_regression_terms(centered=False)[1]
    offset = error.sum() / max(d.active_mask.sum(), 1)
    if d.active_mask.sum() < 2 or not d.is_negligible(error - offset * d.active_mask):
        return ""
    return f"Every value is off by {offset:+.4g}, which suggests a wrong bias or constant."


def _fit_slope(x: np.ndarray, y: np.ndarray, axis: int | None = None) -> np.ndarray:
    return (x * y).sum(axis) / np.maximum(np.square(x).sum(axis), 1e-300)


def _detect_scale(d: TensorDifference, limit: float = _MAX_RESIDUAL) -> str:
    """Fit one factor to the values, or else to their deviations from each channel's mean."""
    if d.active_mask.sum() < _MIN_VALUE_COUNT:
        return ""
    for centered in (False, True) if d.can_fit_per_channel else (False,):
        x, error = d.get_regression_terms(centered)
        slope = _fit_slope(x, error)
        is_fit = _compute_rms(error - slope * x) < limit * _compute_rms(error)
        if is_fit and not d.is_negligible(error):
            factor = f"{1 + slope:.6g}" if limit == _MAX_RESIDUAL else f"about {1 + slope:.5g}"
            ratio = f"{factor} times the expected value{', apart from the bias' * centered}"
            return f"Every value is {ratio}, which suggests a wrong scale."
    return ""


def _detect_rough_scale(d: TensorDifference) -> str:
    """Allow a larger residual, because one sample cannot separate a scale from a bias."""
    has_enough_values = d.active_mask.sum() >= 2 * _MIN_VALUE_COUNT
    return _detect_scale(d, _MAX_ROUGH_RESIDUAL) if has_enough_values else ""


def _detect_negative_slope(d: TensorDifference) -> str:
    is_positive = d.expected > d.tolerance
    if is_positive.sum() < 4 * _MIN_VALUE_COUNT or d.mismatch_mask[is_positive].any():
        return ""
    return "Only values at or below zero differ, which suggests a wrong activation slope."


def _detect_channels(d: TensorDifference) -> str:
    channels = _format_channels(d)
    return channels and f"The error is only in {channels}, which suggests wrong weights."


def _detect_affine(d: TensorDifference) -> str:
    if not d.can_fit_per_channel:
        return ""
    x, error = d.get_regression_terms(centered=True)
    if d.is_negligible(error):
        return "Each channel has its own constant offset, which suggests a wrong bias."
    if d.is_negligible(error - _fit_slope(x, error, axis=0) * x):
        cause = "a wrong normalization epsilon or statistics"
        return f"Each channel has its own scale and offset, which suggests {cause}."
    return ""


def _detect_float16(d: TensorDifference) -> str:
    low, high = (ratio * _compute_rms(d.expected) for ratio in _FLOAT16_ERROR_RANGE)
    if d.mismatch_mask.sum() < 0.3 * d.active_mask.sum() or not low < _compute_rms(d.error) < high:
        return ""
    return "Many values have errors the size of float16 rounding, which suggests rounded weights."


_DETECTORS: list[Callable[[TensorDifference], str]] = [_detect_shift, _detect_permutation]
_DETECTORS += [_detect_border, _detect_offset, _detect_scale, _detect_negative_slope]
_DETECTORS += [_detect_channels, _detect_affine, _detect_rough_scale, _detect_float16]


def attach_diagnosis(
    check: Check, actual: np.ndarray, expected: np.ndarray, channels_first: bool
) -> Check:
    if actual.shape != expected.shape or not expected.size:
        return check
    if channels_first and expected.ndim > 2:
        actual, expected = np.moveaxis(actual, 1, -1), np.moveaxis(expected, 1, -1)
    norms = error_metrics.compute_magnitude([expected])
    noise = max(
        error_metrics.compute_noise_floor(norms).peak, np.nan_to_num(check.noise) * norms.peak
    )
    with np.errstate(all="ignore"):
        difference = TensorDifference(actual, expected, MAX_ERROR_RATIO * noise)
        heat_map = HeatMap.from_errors(difference.absolute_error / noise)
        return replace(check, pattern=diagnose_mismatch(difference), heat_map=heat_map)
