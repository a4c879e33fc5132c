"""Split data that matches a model's inputs into batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cnnx.data.dtype_conversion import convert_dtype
from cnnx.data.lazy_arrays import Array, is_ragged
from cnnx.errors import CnnxError, InputShapeError
from cnnx.tensor_spec import Arrays, TensorSpec


class UnreadableSampleError(CnnxError):
    """One sample cannot be read; the other samples remain usable."""


@dataclass(frozen=True)
class Batch:
    """`indices` identifies the samples in `feeds`, excluding padding for a fixed batch size."""

    feeds: Arrays
    indices: np.ndarray


@dataclass(frozen=True)
class Feeds:
    """One array per input, with samples along axis 0.

    For an unbatched input, a sample is a complete feed, and a single sample is used in every batch.
    """

    inputs: tuple[TensorSpec, ...]
    arrays: dict[str, Array]
    unused_names: tuple[str, ...] = ()
    files: Sequence[str] = ()  # The path of each sample, if the samples are images.
    reader_notes: tuple[str, ...] = ()
    skipped: dict[int, str] = field(default_factory=dict)  # The error for each skipped index.
    # Raises InputShapeError for images with an unsupported shape, which are then skipped.
    check_shapes: Callable[[Arrays], None] | None = None

    @property
    def notes(self) -> list[str]:
        """Notes on how the data was read, including the samples skipped so far."""
        unused = [f"Arrays that match no input: {', '.join(self.unused_names)}."]
        return [*(unused if self.unused_names else []), *self.reader_notes, *self.skip_reasons]

    @property
    def skip_reasons(self) -> list[str]:
        """The values of `skipped` in sample order, although threads add them in any order."""
        return [reason for _, reason in sorted(self.skipped.copy().items())]

    @cached_property
    def sample_count(self) -> int:
        if len(set(self._counts.values())) == 1 or not self._counts:
            return max(self._counts.values(), default=1)
        if self._is_single_feed:
            return 1
        counts = ", ".join(f"{count} for {name!r}" for name, count in self._counts.items())
        raise CnnxError(f"All inputs must have the same sample count, but there are {counts}.")

    @cached_property
    def batch_size(self) -> int | None:
        """The required batch size, or None if the inputs accept any batch size."""
        if self._is_single_feed or self._unbatched & self._counts.keys() or not self._counts:
            return 1
        if any(map(is_ragged, self.arrays.values())):
            return 1
        sizes = (_get_batch_size(spec) for spec in self.inputs if spec.name not in self._unbatched)
        return min(filter(None, sizes), default=None)

    @property
    def has_batch_axis(self) -> bool:
        return not self._is_single_feed and len(self._unbatched) < len(self.inputs)

    @property
    def is_signal(self) -> bool:
        """True if every array is a vector of numbers, whose elements are not separate samples."""
        is_numeric = not any(spec.dtype.hasobject for spec in self.inputs)
        return is_numeric and all(array.ndim == 1 for array in self.arrays.values())

    def iterate_feeds(self, sizes: Iterator[int]) -> Iterator[Arrays]:
        return (batch.feeds for batch in self.iterate_batches(sizes))

    def iterate_batches(self, sizes: Iterator[int]) -> Iterator[Batch]:
        """Yield batches of `sizes`, or of `batch_size` if set, until all samples are read."""
        start = 0
        while start < self.sample_count and (size := next(sizes, None)):
            stop = min(start + (self.batch_size or size), self.sample_count)
            if batch := self.read_batch(np.arange(start, stop)):
                yield batch
            start = stop

    def read_batch(self, indices: np.ndarray) -> Batch | None:
        """Read the samples at `indices`, at most `batch_size`, and skip the unreadable ones."""
        indices = np.asarray(indices)
        try:
            return Batch(self._read_feeds(indices), indices)
        except UnreadableSampleError as error:
            if len(indices) == 1:
                self.skipped[int(indices[0])] = str(error)
                return None
        readable = [index for index in indices if self.read_batch(np.array([index]))]
        return self.read_batch(np.array(readable)) if readable else None

    def _read_feeds(self, indices: np.ndarray) -> Arrays:
        feeds = {spec.name: self._read_feed(spec, indices) for spec in self.inputs}
        if self.files and self.check_shapes is not None:
            try:
                self.check_shapes(feeds)
            except InputShapeError as error:
                path = self.files[indices[0]]
                raise UnreadableSampleError(f"Cannot run the image {path}. {error}") from error
        return feeds

    def _read_feed(self, spec: TensorSpec, indices: np.ndarray) -> np.ndarray:
        array = self.arrays[spec.name]
        if spec.name in self._unbatched:
            return convert_dtype(array[min(int(indices[0]), len(array) - 1)], spec)
        if self._is_single_feed:
            return convert_dtype(array[:], spec)
        feed = convert_dtype(array[indices], spec)
        padding = (_get_batch_size(spec) or 0) - len(feed)
        return np.concatenate([feed, feed[[-1] * padding]]) if padding > 0 else feed

    @cached_property
    def _unbatched(self) -> set[str]:
        ranks = {spec.name: len(spec.shape) for spec in self.inputs if spec.shape is not None}
        return {name for name, rank in ranks.items() if self.arrays[name].ndim > rank}

    @cached_property
    def _counts(self) -> dict[str, int]:
        lengths = {name: len(array) for name, array in self.arrays.items()}
        return {name: n for name, n in lengths.items() if name not in self._unbatched or n > 1}

    @cached_property
    def _is_single_feed(self) -> bool:
        """True if the lengths along axis 0 differ and the model declares no shared batch axis."""
        specs = [spec for spec in self.inputs if spec.name in self._counts]
        axes = {spec.shape[0] if spec.shape else spec.name for spec in specs}
        return (
            len(set(self._counts.values())) > 1
            and (len(axes) > 1 or axes == {"?"})
            and all(spec.accepts_shape(self.arrays[spec.name].shape) for spec in specs)
        )


def _get_batch_size(spec: TensorSpec) -> int | None:
    return spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else None
