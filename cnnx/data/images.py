"""Read image files and directories, and convert the images to the layout of a model's input."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError

from cnnx.data.feeds import UnreadableSampleError
from cnnx.data.image_resizing import Extent, Size, resize_image
from cnnx.data.lazy_arrays import LazyArray
from cnnx.data.parallel import count_usable_cores, map_in_order
from cnnx.data.pixel_scale import ImageLayout
from cnnx.data.processing_record import Interpolation, ResizeMode
from cnnx.errors import CnnxError, summarize_error
from cnnx.messages import format_count

# A subset of Pillow's formats: some of the other decoders start external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_SUFFIXES = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|p[bgnp]m|tiff?|webp|avif|hei[cf])$", re.I)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_NEAR_WHITE = 240
# A JPEG is downscaled during decoding, to no less than this multiple of the target size.
_DRAFT_MARGIN = 3
_NATIVE_LAYOUT = ImageLayout(None, None, None, -1)


def is_image(path: str | Path) -> bool:
    """Check the suffix too, so that a corrupt image is reported as unreadable and not ignored."""
    if _SUFFIXES.search(os.fspath(path)):
        return True
    try:
        Image.open(path, formats=_FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError:
        return False
    return True


def open_image_directory(directory: Path) -> ImageArray:
    """Open all images under `directory` recursively, in path order, ignoring hidden files."""
    paths: list[str] = []
    other_paths: list[str] = []
    for path in _iterate_files(directory):
        (paths if is_image(path) else other_paths).append(path)
    if not paths:
        raise CnnxError(f"The directory {directory} has no images. Pass other files individually.")
    images = ImageArray(paths)
    if other_paths:
        count = format_count(len(other_paths), "non-image file")
        images.notes.append(f"Skipped {count}, such as {other_paths[0]}.")
    return images


def _iterate_files(directory: Path) -> Iterator[str]:
    def raise_error(error: OSError) -> None:
        raise CnnxError(f"Cannot read the directory {error.filename}: {error.strerror}.")

    visited = set()
    for parent, children, names in os.walk(directory, onerror=raise_error, followlinks=True):
        visited.add(Path(parent).resolve())
        visible = (name for name in children if not name.startswith((".", "__MACOSX")))
        children[:] = sorted(d for d in visible if Path(parent, d).resolve() not in visited)
        for name in sorted(names):
            path = Path(parent, name)
            if not name.startswith(".") and (path.is_file() or not path.exists()):
                yield str(path)


class ImageArray(LazyArray):
    """Pixels in 0..255, with EXIF orientation applied, resized to the static sizes of `layout`.

    Pixels are read as uint8, unless they have fractions: those of 16-bit or bilinear images.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        paths: Sequence[str],
        layout: ImageLayout = _NATIVE_LAYOUT,
        resize: ResizeMode = ResizeMode.STRETCH,
        interpolation: Interpolation = Interpolation.ANTIALIASED,
    ):
        self._resize, self._interpolation = resize, interpolation
        self.paths, self._layout = paths, layout
        self.is_ragged = None in (layout.height, layout.width, layout.channels)
        self.notes: list[str] = []

    @cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        reasons = []
        for path in self.paths:
            try:
                return (len(self.paths), *self._read_image(path).shape)
            except UnreadableSampleError as error:
                reasons.append(str(error))
        raise CnnxError(f"No image could be read. {reasons[0]}")

    def read_samples(self, indices: np.ndarray) -> np.ndarray:
        paths = [self.paths[index] for index in indices]
        images = list(map_in_order(self._read_image, paths, min(len(paths), count_usable_cores())))
        if len({image.shape for image in images}) > 1:
            raise CnnxError("The images differ in size, and the input is dynamic. Resize them.")
        return images[0][None] if len(images) == 1 else np.stack(images)

    def _read_image(self, path: str) -> np.ndarray:
        try:
            with Image.open(path, formats=_FORMATS) as image:
                pixels = _convert_image(image, self._layout, self._resize, self._interpolation)
        except Exception as error:  # Pillow's decoders raise many exception types.
            reason = getattr(error, "strerror", None) or summarize_error(error).rstrip(".")
            if isinstance(error, UnidentifiedImageError):
                reason = f"it is corrupt, or its format is not one of {', '.join(_FORMATS)}"
            raise UnreadableSampleError(f"Cannot read the image {path}: {reason}.") from error
        if self._layout.channel_axis is None:
            return pixels[..., 0]
        return np.moveaxis(pixels, -1, self._layout.channel_axis)


def _convert_image(
    image: Image.Image, layout: ImageLayout, resize: ResizeMode, interpolation: Interpolation
) -> np.ndarray:
    """Return `image` as an array of shape (height, width, channels)."""
    stored_size, reduction = image.size, 1
    if layout.height and layout.width and interpolation is Interpolation.ANTIALIASED:
        draft = image.draft(None, (_DRAFT_MARGIN * max(layout.height, layout.width),) * 2)
        reduction = round(stored_size[0] / draft[1][2]) if draft else 1
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ValueError("its 32-bit pixels have no fixed range, so save them with numpy.save")
    extent = _locate_reduced_image(image, stored_size, reduction) if reduction > 1 else None
    ImageOps.exif_transpose(image, in_place=True)
    extent = extent or Extent(image.size)
    channels = layout.channels or (1 if Image.getmodebase(image.mode) == "L" else 3)
    size = _get_target_size(image, layout)
    if not (layout.height and layout.width):
        resize = ResizeMode.STRETCH  # `size` already has the image's aspect ratio.
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grayscale, not scale it.
        gray = Image.fromarray(np.asarray(image, np.float32) / 257)
        plane = resize_image(gray, extent, size, resize, interpolation)
        return np.dstack([plane, plane, plane, np.full_like(plane, 255)][:channels])
    if image.mode == "P":
        image = image.convert("RGBA")
    if image.has_transparency_data and channels < 4:
        image = _composite_on_background(image.convert("RGBA"))
    if image.mode != _MODES[channels]:
        image = image.convert(_MODES[channels])
    return resize_image(image, extent, size, resize, interpolation)


def _locate_reduced_image(image: Image.Image, stored_size: Size, reduction: int) -> Extent:
    """The last row and column are partial, and the EXIF orientation may make them the first."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    width, height = stored_size[::-1] if orientation in (5, 6, 7, 8) else stored_size
    left = -width % reduction / reduction if orientation in (2, 3, 6, 7) else 0
    top = -height % reduction / reduction if orientation in (3, 4, 7, 8) else 0
    return Extent((width, height), reduction, (left, top))


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite `image` on white, or on black if its visible pixels are nearly white."""
    alpha = image.getchannel("A")
    min_alpha, max_alpha = alpha.getextrema()
    if min_alpha == 255:
        return image
    is_white = max_alpha and ImageStat.Stat(image.convert("L"), alpha).mean[0] > _NEAR_WHITE
    background = Image.new("RGBA", image.size, "black" if is_white else "white")
    return Image.alpha_composite(background, image)


def _get_target_size(image: Image.Image, layout: ImageLayout) -> Size:
    """Return (width, height). If `layout` fixes only one, preserve the aspect ratio."""
    scale = (layout.height or 0) / image.height or (layout.width or 0) / image.width or 1
    width, height = (max(1, round(size * scale)) for size in image.size)
    return layout.width or width, layout.height or height
