"""Compute with Pillow what a file's preprocessing must compute. It shares no code with that."""

import math
from fractions import Fraction

import numpy as np
from PIL import Image

from cnnx.data.processing_record import ImageInput, Interpolation, ResizeMode

# Within float32 rounding of a border, both pixels are the nearest. These offsets select each.
_TIE_OFFSETS = [(y, x) for y in (-1e-3, 1e-3) for x in (-1e-3, 1e-3)]


def compute_expected_pixels(images: np.ndarray, step: ImageInput) -> np.ndarray:
    """Resize uint8[batch, height, width, channels]. A new axis 0 lists the valid results."""
    offsets = _TIE_OFFSETS if step.interpolation is Interpolation.NEAREST else [(0.0, 0.0)]
    planes = np.moveaxis(images, 3, 1)
    results = [[[_resize_plane(p, step, o) for p in image] for image in planes] for o in offsets]
    return np.moveaxis(np.array(results), 2, -1)


def _resize_plane(plane: np.ndarray, step: ImageInput, offset: tuple[float, float]) -> np.ndarray:
    image = Image.fromarray(plane.astype(np.float32))
    if not (step.height and step.width):
        scale = Fraction(step.height or 0, image.height) or Fraction(step.width or 0, image.width)
        width, height = (max(1, round(size * (scale or 1))) for size in image.size)
        return np.asarray(_resample(image, (width, height), step, offset))
    target = step.width, step.height
    scales = Fraction(step.width, image.width), Fraction(step.height, image.height)
    if step.resize is ResizeMode.LETTERBOX:
        exact = [size * min(scales) for size in image.size]
        width, height = (max(1, math.floor(size)) for size in exact)
        left, top = ((outer - inner) // 2 for outer, inner in zip(target, exact, strict=True))
        canvas = Image.new("F", target)
        canvas.paste(_resample(image, (width, height), step, offset), (left, top))
        return np.asarray(canvas)
    if step.resize is ResizeMode.CENTER_CROP:
        width, height = (max(1, math.floor(size / max(scales))) for size in target)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    return np.asarray(_resample(image, target, step, offset))


def _resample(
    image: Image.Image, size: tuple[int, int], step: ImageInput, offset: tuple[float, float]
) -> Image.Image:
    if image.size == size:
        return image
    if step.interpolation is Interpolation.ANTIALIASED:
        return image.resize(size, Image.Resampling.BILINEAR)
    # Unlike `resize`, `transform` has no antialiasing. A border keeps shifted points inside.
    padded = Image.fromarray(np.pad(np.asarray(image), 1, "edge"))
    top, left = 1 + offset[0], 1 + offset[1]
    box = left, top, left + image.width, top + image.height
    resampling = Image.Resampling[step.interpolation.name]
    return padded.transform(size, Image.Transform.EXTENT, box, resampling)
