"""Keep the samples with the highest scores, and create their thumbnails."""

import base64
import heapq
import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cnnx.data import Feeds
from cnnx.data.pixel_scale import ImageLayout
from cnnx.errors import CnnxError
from cnnx.evaluation.results import Example

MAX_EXAMPLE_COUNT = 24
_THUMBNAIL_SIZE = 128


class _Entry(NamedTuple):
    score: float
    negated_index: int  # Of equal scores, the earlier sample is kept.
    example: Example


class ExampleHeap:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add(
        self, scores: np.ndarray, indices: np.ndarray, create: Callable[[int], Example]
    ) -> None:
        """Offer the rows with a positive score. `create` describes the sample in one row."""
        for row in np.flatnonzero(scores > 0).tolist():
            is_full = len(self._entries) == MAX_EXAMPLE_COUNT
            if not is_full or scores[row] > self._entries[0].score:
                entry = _Entry(float(scores[row]), -int(indices[row]), create(row))
                (heapq.heapreplace if is_full else heapq.heappush)(self._entries, entry)

    def list_examples(self) -> list[Example]:
        return [entry.example for entry in sorted(self._entries, reverse=True)]

    def add_thumbnails(self, feeds: Feeds, offset: int) -> None:
        """Create the thumbnails of the samples in `feeds`, whose first has the index `offset`."""
        for entry in self._entries:
            if (index := -entry.negated_index - offset) >= 0:
                entry.example.thumbnail = _create_thumbnail(feeds, index)


def _create_thumbnail(feeds: Feeds, index: int) -> str | None:
    from PIL import Image

    if (pixels := _read_pixels(feeds, index)) is None:
        return None
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3])
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image_format = "jpeg" if max(image.size) == _THUMBNAIL_SIZE else "png"
    image.save(buffer := io.BytesIO(), image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _read_pixels(feeds: Feeds, index: int) -> np.ndarray | None:
    """Return uint8[height, width, channels], or None if no input is an image."""
    if feeds.files:
        from cnnx.data.images import ImageArray

        try:
            return ImageArray([feeds.files[index]], ImageLayout(None, None, 3, -1))[0].astype(
                "uint8"
            )
        except CnnxError:
            return None
    for spec in feeds.inputs:
        if (layout := ImageLayout.from_spec(spec)) is None or spec.dtype.hasobject:
            continue
        sample = feeds.arrays[spec.name][index]
        if layout.channel_axis is None:
            sample = sample[..., None]
        sample = np.moveaxis(sample.reshape(sample.shape[-3:]), layout.channel_axis or -1, -1)
        if sample.shape[2] not in (1, 3, 4):
            continue
        if sample.dtype == np.uint8:
            return sample
        sample = np.nan_to_num(sample.astype(np.float32))  # Its scale is unknown: use its range.
        return np.rint((sample - sample.min()) / (np.ptp(sample) or 1) * 255).astype(np.uint8)
    return None
