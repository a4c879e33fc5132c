"""Convert pixels in 0..255 to the value range that a model was trained on."""

from dataclasses import dataclass

import numpy as np

from cnnx.errors import CnnxError
from cnnx.tensor_spec import TensorSpec

IDENTITY_SCALE = "0..255"
SCALE_CHOICES = "0..1, -1..1, 0..255 or another range; a factor such as 1/255; torch; or caffe"
_CHANNEL_COUNTS = (1, 3, 4)
_MIN_SPATIAL_SIZE = 8


class UnknownPixelScaleError(CnnxError):
    """The data is pixels, but neither the model nor the caller specifies the pixel scale."""


@dataclass(frozen=True)
class PixelScale:
    """Computes `pixel * factor + offset`. Each tuple has one element, or one per channel."""

    factor: tuple[float, ...]
    offset: tuple[float, ...] = (0.0,)
    is_bgr: bool = False

    @classmethod
    def parse(cls, scale: str | float) -> PixelScale:
        text = str(scale).strip().lower()
        if text in _PRESETS:
            return _PRESETS[text]
        try:
            if ".." in text:
                low, high = map(float, text.split(".."))
                parsed = cls(((high - low) / 255,), (low,))
            else:
                numerator, _, denominator = text.partition("/")
                parsed = cls((float(numerator) / float(denominator or 1),))
                if parsed.factor[0] > 1:
                    raise CnnxError(
                        f"The pixel scale {text} could be a divisor or the upper bound of a range. "
                        f"Write 1/{text} or 0..{text}."
                    )
        except ValueError, ZeroDivisionError:
            parsed = cls((0.0,))
        if not parsed.factor[0] or not np.isfinite(parsed.factor + parsed.offset).all():
            raise CnnxError(f"{scale!r} is not a pixel scale. Use {SCALE_CHOICES}.")
        return parsed

    def apply(
        self, pixels: np.ndarray, channel_axis: int | None, dtype: np.dtype | None = None
    ) -> np.ndarray:
        """Compute in float64. For uint8 pixels, round that to a float `dtype` in the same pass."""
        shape = [1] * pixels.ndim
        if len(self.offset) > 1:
            if channel_axis is None or pixels.shape[channel_axis] != len(self.offset):
                raise CnnxError("The pixel scales torch and caffe need 3 channels. Use a range.")
            shape[channel_axis] = -1
            pixels = np.flip(pixels, channel_axis) if self.is_bgr else pixels
        if pixels.dtype == np.uint8 and dtype is not None:
            if self == _IDENTITY and np.can_cast(np.uint8, dtype):
                return pixels.astype(dtype, copy=False)
            if dtype == np.float32:
                return self._look_up(pixels, channel_axis)
        return pixels * np.reshape(self.factor, shape) + np.reshape(self.offset, shape)

    def _look_up(self, pixels: np.ndarray, channel_axis: int | None) -> np.ndarray:
        tables = (np.arange(256)[:, None] * self.factor + self.offset).T.astype(np.float32)
        if channel_axis is None or len(tables) == 1:
            return tables[0].take(pixels, mode="wrap")  # The default mode checks every index.
        planes = zip(tables, np.moveaxis(pixels, channel_axis, 0), strict=True)
        return np.stack([table.take(plane, mode="wrap") for table, plane in planes], channel_axis)


_IDENTITY = PixelScale((1.0,))
# The modes of keras.applications.imagenet_utils.preprocess_input.
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_PRESETS = {
    "torch": PixelScale(tuple(1 / 255 / _DEVIATION), tuple(-_MEAN / _DEVIATION)),
    "caffe": PixelScale((1.0,), (-103.939, -116.779, -123.68), is_bgr=True),
}


@dataclass(frozen=True)
class ImageLayout:
    """The image dimensions of an input. A dynamic dimension is None."""

    height: int | None
    width: int | None
    channels: int | None
    channel_axis: int | None  # A negative index, or None for grayscale without a channel axis.

    @classmethod
    def from_spec(cls, spec: TensorSpec) -> ImageLayout | None:
        """Return None unless `spec` has the shape of an image or a batch of images."""
        sizes = [size if isinstance(size, int) else None for size in spec.shape or ()]
        if len(sizes) not in (3, 4):
            return None
        first, second, third = sizes[-3:]
        # At rank 3, a dynamic axis 0 is the batch axis, unless axis 1 is dynamic too.
        has_channels = len(sizes) == 4 or (first is None) == (second is None)
        if has_channels and third in _CHANNEL_COUNTS and (len(sizes) == 4 or _is_spatial(first)):
            return cls(first, second, third, -1)
        if first in _CHANNEL_COUNTS and (len(sizes) == 4 or first > 1):
            return cls(second, third, first, -3)
        if len(sizes) == 4:
            return cls(first, second, None, -1) if third is None else None
        return cls(second, third, 1, None) if _is_spatial(second) and _is_spatial(third) else None


def _is_spatial(size: int | None) -> bool:
    return size is None or size >= _MIN_SPATIAL_SIZE
