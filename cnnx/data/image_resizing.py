"""Resize a Pillow image to a model's size, as a file with an image input does."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from PIL import Image

from cnnx.data.processing_record import Interpolation, ResizeMode

type Size = tuple[int, int]  # Width and height, as in Pillow.


class Extent(NamedTuple):
    """An image's full-resolution `size`, and its position after decoding at 1 / `reduction`."""

    size: Size
    reduction: int = 1
    origin: tuple[float, float] = (0.0, 0.0)


def resize_image(
    image: Image.Image, extent: Extent, size: Size, mode: ResizeMode, interpolation: Interpolation
) -> np.ndarray:
    """Return an array of shape (height, width, channels)."""
    (width, height), (full_width, full_height) = size, extent.size
    if mode is ResizeMode.LETTERBOX:  # The geometry of `tf.image.resize_with_pad`.
        scale = min(Fraction(width, full_width), Fraction(height, full_height))
        left, top = (width - full_width * scale) // 2, (height - full_height * scale) // 2
        fitted = int(full_width * scale) or 1, int(full_height * scale) or 1
        pixels = resize_image(image, extent, fitted, ResizeMode.STRETCH, interpolation)
        bottom, right = height - top - fitted[1], width - left - fitted[0]
        return np.pad(pixels, [(top, bottom), (left, right), (0, 0)])
    crop_width, crop_height = extent.size
    if mode is ResizeMode.CENTER_CROP:  # The geometry of Keras's `crop_to_aspect_ratio`.
        crop_width = min(full_width, full_height * width // height) or 1
        crop_height = min(full_height, full_width * height // width) or 1
    x = extent.origin[0] + (full_width - crop_width) // 2 / extent.reduction
    y = extent.origin[1] + (full_height - crop_height) // 2 / extent.reduction
    x_stop, y_stop = x + crop_width / extent.reduction, y + crop_height / extent.reduction
    if mode is ResizeMode.CENTER_CROP:  # The filter would read the pixels around `box`.
        image = image.crop((int(x), int(y), math.ceil(x_stop), math.ceil(y_stop)))
    box = x % 1, y % 1, x_stop - int(x), y_stop - int(y)
    if image.size == size:
        return np.atleast_3d(np.asarray(image))
    if interpolation is Interpolation.ANTIALIASED:  # No other is decoded at a lower resolution.
        return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR, box)))
    resample_axis = _take_nearest if interpolation is Interpolation.NEAREST else _interpolate
    return resample_axis(resample_axis(np.atleast_3d(np.asarray(image)), size[1], 0), size[0], 1)


def _compute_centers(source_length: int, length: int) -> np.ndarray:
    """Use TensorFlow's float32 arithmetic, which decides the ties between two nearest pixels."""
    step = np.float32(source_length) / np.float32(length)
    return (np.arange(length, dtype=np.float32) + np.float32(0.5)) * step


def _take_nearest(pixels: np.ndarray, length: int, axis: int) -> np.ndarray:
    return pixels.take(_compute_centers(pixels.shape[axis], length).astype(int), axis, mode="clip")


def _interpolate(pixels: np.ndarray, length: int, axis: int) -> np.ndarray:
    """Interpolate linearly. The result is not rounded, as in `tf.image.resize`."""
    fractions, indices = np.modf(np.maximum(_compute_centers(pixels.shape[axis], length) - 0.5, 0))
    low, high = (pixels.take(indices.astype(int) + i, axis, mode="clip") for i in (0, 1))
    weights = fractions.reshape(-1, *[1] * (pixels.ndim - axis - 1))
    return low + weights * np.subtract(high, low, dtype=np.float32)
