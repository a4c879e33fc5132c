"""The record of the preprocessing and post-processing that a file contains."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

from cnnx.data.pixel_scale import IDENTITY_SCALE, PixelScale
from cnnx.errors import CnnxError
from cnnx.metadata_keys import PROCESSING_KEY

# The names of the outputs that `top` and `classes` add, before any renaming.
SCORES, INDICES, LABELS = "scores", "indices", "labels"


class ResizeMode(StrEnum):
    STRETCH = "stretch"
    CENTER_CROP = "center-crop"
    LETTERBOX = "letterbox"


class Interpolation(StrEnum):
    ANTIALIASED = "antialiased"  # Pillow's BILINEAR.
    BILINEAR = "bilinear"  # The default of `tf.image.resize`: half-pixel centers, no antialiasing.
    NEAREST = "nearest"


@dataclass(frozen=True)
class ImageInput:
    """An input of type uint8[batch, height, width, channels] that the file resizes and scales."""

    name: str  # The input's name in the file.
    # The network's size. If one axis is None, it follows the aspect ratio.
    height: int | None
    width: int | None
    channels: int | None
    resize: ResizeMode = ResizeMode.STRETCH
    interpolation: Interpolation = Interpolation.ANTIALIASED
    pixel_scale: str = IDENTITY_SCALE  # The file applies it, so a caller feeds 0..255.
    is_scale_folded: bool = False  # The first convolution applies the factor and channel order.

    @property
    def is_resized(self) -> bool:
        return bool(self.height or self.width)


@dataclass(frozen=True)
class ProcessingRecord:
    """The default instance describes a file that contains only its network."""

    image: ImageInput | None = None
    softmax: bool = False
    top: int | None = None  # If set, SCORES and INDICES replace the network's scores.
    classes: tuple[str, ...] | None = None  # If set, LABELS names the `top or 1` best classes.
    class_count: int | None = None  # The network's, if `top` or `classes` is set and it is static.
    scores_output: str | None = None  # The network's output that is post-processed.
    rename: Mapping[str, str] = field(default_factory=dict)  # New names by old name.
    class_axis: int = -1
    is_softmax_added: bool = False  # False if the network's scores are already probabilities.

    @property
    def is_empty(self) -> bool:
        return self == ProcessingRecord()

    @property
    def has_postprocessing_nodes(self) -> bool:
        return bool(self.is_softmax_added or self.top or self.classes)

    def get_network_name(self, file_name: str) -> str:
        """Invert `get_file_name`."""
        return next((old for old, new in self.rename.items() if new == file_name), file_name)

    def get_file_name(self, name: str) -> str:
        """Return the name in the file of an input or output, such as INDICES, after renaming."""
        return self.rename.get(name, name)

    def to_metadata(self) -> dict[str, str]:
        if self.is_empty:
            return {}
        return {PROCESSING_KEY: json.dumps(asdict(self), ensure_ascii=False)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> ProcessingRecord:
        if PROCESSING_KEY not in metadata:
            return cls()
        try:
            return _parse_record(**json.loads(metadata[PROCESSING_KEY]))
        except (TypeError, ValueError, RecursionError, CnnxError) as error:
            raise CnnxError(
                f"The file's {PROCESSING_KEY} metadata is invalid: {str(error).rstrip('.')}. "
                "Export the model again."
            ) from None


def _parse_record(**fields: Any) -> ProcessingRecord:
    record = ProcessingRecord(**fields)
    image = None if record.image is None else _parse_image_input(**fields["image"])
    classes = None if record.classes is None else tuple(record.classes)
    rename = dict(record.rename)
    _check_sizes(record.top, record.class_count, -record.class_axis)
    _check_names(*(classes or ()), *rename, *rename.values())
    if record.has_postprocessing_nodes:
        _check_names(record.scores_output)
    return replace(record, image=image, classes=classes, rename=rename)


def _parse_image_input(**fields: Any) -> ImageInput:
    image = ImageInput(**fields)
    _check_sizes(image.height, image.width, image.channels)
    _check_names(image.name, image.pixel_scale)
    PixelScale.parse(image.pixel_scale)
    resize, interpolation = ResizeMode(image.resize), Interpolation(image.interpolation)
    return replace(image, resize=resize, interpolation=interpolation)


def _check_sizes(*sizes: object) -> None:
    for size in sizes:
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"{size!r} is not a positive integer")


def _check_names(*names: object) -> None:
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{name!r} is not a string")
