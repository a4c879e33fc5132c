"""Run samples in batches, if the outputs of the model are independent along axis 0."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from cnnx.data import Batch, Feeds
from cnnx.data.lazy_arrays import is_ragged
from cnnx.errors import CnnxError
from cnnx.options import Provider
from cnnx.runtime import ProviderError, pipeline
from cnnx.runtime.closeness import are_floats_close
from cnnx.tensor_spec import Arrays, TensorSpec

MAX_FEED_BYTES = 1 << 31
# Small batches keep activations in the CPU caches; a GPU needs large batches for full utilization.
_CUDA_BATCH_ELEMENTS, _CPU_BATCH_ELEMENTS = 1 << 23, 1 << 19
_STREAM_BATCH_ELEMENTS = 1 << 16
_MAX_BATCH = 128
# The tolerance is loose because kernels vary with the batch size. Dependent samples far exceed it.
_RELATIVE_TOLERANCE = 0.02
_MAX_TESTED_PAIRS = 12
# If this many images fail before any succeeds, the cause is the model and not the images.
_MAX_INITIAL_FAILURES = 16


def is_gpu_provider(provider: str | None) -> bool:
    return provider in (Provider.CUDA, Provider.TENSORRT)


def select_batch_size(feeds: Feeds, provider: str, stream_count: int = 1) -> int:
    batch_elements = _CUDA_BATCH_ELEMENTS if is_gpu_provider(provider) else _CPU_BATCH_ELEMENTS
    max_size = _MAX_BATCH
    if stream_count > 1:
        batch_elements = _STREAM_BATCH_ELEMENTS
        min_batch_count = pipeline.MIN_BATCHES_PER_STREAM * stream_count
        max_size = min(max_size, feeds.sample_count // min_batch_count)
    return max(1, min(batch_elements // (pipeline.count_sample_elements(feeds) or 1), max_size))


class BatchRunner:
    """An iterable of (completed sample count, sample indices, outputs with one row per index).

    If axis 0 is not a batch axis, as with a time axis, each feed runs unsplit as one sample.
    If `is_stateful`, `run` gets each sample once and in order, in the smallest valid batches.
    `stream_count` and `threads` are those of `pipeline.run_batches`.
    If `skips_failures`, an image on which `run` fails is added to `feeds.skipped`.
    `pads_batches` repeats a sample to fill a short batch, since a GPU plans for one shape.
    """

    def __init__(
        self,
        run: Callable[[Arrays], Arrays],
        feeds: Feeds,
        specs: Sequence[TensorSpec],
        size: int,
        is_stateful: bool = False,
        stream_count: int = 1,
        threads: int | None = None,
        skips_failures: bool = False,
        pads_batches: bool = False,
    ):
        self._stream_count, self._threads = 1 if is_stateful else stream_count, threads
        self._execute, self._feeds, self._outputs = run, feeds, specs
        if is_stateful:
            self._size = self._check_full_batches() or 1
            has_rows = self._size == 1 or all((s.shape or ())[:1] == (self._size,) for s in specs)
            self._is_split = feeds.has_batch_axis and has_rows
        else:
            self._size = feeds.batch_size or size
            self._is_split = feeds.has_batch_axis and self._are_samples_independent()
        # These outputs have no batch axis in the model, so iteration adds one.
        self.unbatched_outputs: set[str] = set()
        if not self._is_split:
            self._size = self._get_unsplit_size()
            self.unbatched_outputs = {spec.name for spec in specs}
        is_split_into_batches = self._is_split and not is_stateful and self.batch_count > 1
        self._pads_batches = pads_batches and is_split_into_batches
        has_independent_images = self._size == 1 or (self._is_split and not is_stateful)
        self._skips_failures = skips_failures and bool(feeds.files) and has_independent_images

    @property
    def batch_count(self) -> int:
        return -(-self._feeds.sample_count // self._size)

    def __iter__(self) -> Iterator[tuple[int, np.ndarray, Arrays]]:
        for indices, outputs in self._iterate_outputs():
            completed = int(indices[-1]) + 1
            if not self._is_split:
                indices = indices[:1] // self._size
            elif self._size == 1:
                names = (spec.name for spec in self._outputs if self._is_unbatched(spec, outputs))
                self.unbatched_outputs.update(names)
            rows = {
                name: array[None] if name in self.unbatched_outputs else array[: len(indices)]
                for name, array in outputs.items()
            }
            yield completed, indices, rows

    def _iterate_outputs(self) -> Iterator[tuple[np.ndarray, Arrays]]:
        has_succeeded, errors = False, []
        index_batches = pipeline.split_indices(self._feeds.sample_count, self._size)
        for indices, result in self._try_batches(index_batches, self._stream_count):
            if not isinstance(result, CnnxError):
                has_succeeded = True
                yield indices, result
                continue
            path = self._feeds.files[indices[0]]
            self._feeds.skipped[int(indices[0])] = f"Cannot run the image {path}. {result}"
            if not has_succeeded:
                errors.append(result)
                if len(errors) == _MAX_INITIAL_FAILURES:
                    break
        if errors and not has_succeeded:
            raise errors[0]

    def _try_batches(
        self, index_batches: Iterable[np.ndarray], stream_count: int
    ) -> Iterator[tuple[np.ndarray, Arrays | CnnxError]]:
        """Run the samples of a failed batch one by one, so that each error has one index."""
        for indices, result in pipeline.run_batches(
            self._try_feeds, self._feeds, index_batches, stream_count, self._threads
        ):
            if isinstance(result, CnnxError) and len(indices) > 1:
                yield from self._try_batches(indices[:, None], 1)
            else:
                yield indices, result

    def _try_feeds(self, feeds: Arrays) -> Arrays | CnnxError:
        if self._pads_batches:
            feeds = {name: _pad_batch(array, self._size) for name, array in feeds.items()}
        try:
            return self._run_feeds(feeds)
        except CnnxError as error:
            if not self._skips_failures or isinstance(error, ProviderError):
                raise
            return error

    def _run_feeds(self, feeds: Arrays) -> Arrays:
        outputs = self._execute(feeds)
        for name, array in outputs.items():
            if not isinstance(array, np.ndarray):
                raise CnnxError(f"Output {name!r} is not a tensor. Read it with cnnx.Session.")
        return outputs

    def _is_unbatched(self, output: TensorSpec, results: Arrays) -> bool:
        """If the batch size is a static 1, a dynamic axis 0 counts other items, such as boxes."""
        is_static = any(spec.shape and spec.shape[0] == 1 for spec in self._feeds.inputs)
        is_dynamic = bool(output.shape and isinstance(output.shape[0], str))
        # Images of different sizes are read singly, and repeated to fill a static batch.
        ragged = (s for s in self._feeds.inputs if is_ragged(self._feeds.arrays[s.name]))
        row_count = next((s.shape[0] for s in ragged if s.shape and isinstance(s.shape[0], int)), 1)
        return results[output.name].shape[:1] != (row_count,) or (is_static and is_dynamic)

    def _are_samples_independent(self) -> bool:
        """Return whether a sample's outputs are equal alone and at both indices of a pair."""
        if (feeds := self._feeds).batch_size == 1:
            return True
        is_image_batch = bool(feeds.files) and self._has_declared_batch_axis()
        if is_image_batch and self._size == 1:
            return True  # No call mixes two images.
        if feeds.is_signal:
            return False
        if (pair := self._find_unequal_pair()) is None:
            return True  # Iteration reports the unreadable samples.
        try:
            paired = self._run_feeds(pair.feeds)
            row_count = feeds.batch_size or len(pair.indices)
            if any(array.shape[:1] != (row_count,) for array in paired.values()):
                return False
            # An output that differs between equal calls is random, so its values prove nothing.
            repeated = self._run_feeds(pair.feeds)
            names = [name for name in paired if np.array_equal(paired[name], repeated[name])]
            for rows in ([1, 0], [0], [1]) if len(pair.indices) == 2 else ():
                batch = feeds.read_batch(pair.indices[rows])
                actual = self._run_feeds(batch.feeds) if batch else {}
                pairs = ((paired[k][rows], actual[k][: len(rows)]) for k in actual if k in names)
                if not all(itertools.starmap(_are_close, pairs)):
                    return False
        except CnnxError:
            self._size = 1  # The cause may be one image, which iteration then reports.
            return is_image_batch and not feeds.batch_size
        return True

    def _has_declared_batch_axis(self) -> bool:
        axes = {(spec.shape or "?")[0] for spec in (*self._feeds.inputs, *self._outputs)}
        return len(axes) == 1 and axes != {"?"}

    def _find_unequal_pair(self) -> Batch | None:
        """Find two unequal samples. Equal ones, such as leading zeros, can hide a dependency."""
        count, pair = self._feeds.sample_count, None
        for index in sorted(set(map(round, np.geomspace(1, max(count - 1, 1), _MAX_TESTED_PAIRS)))):
            pair = self._feeds.read_batch(np.array([index // 2, index][:count])) or pair
            arrays = pair.feeds.values() if pair and len(pair.indices) == 2 else ()
            if any(a.ndim and len(a) > 1 and np.any(a[0] != a[1]) for a in arrays):
                break
        return pair

    def _check_full_batches(self) -> int | None:
        """Return the model's static batch size, if any, which must divide the sample count."""
        feeds = self._feeds
        if feeds.batch_size and feeds.sample_count % feeds.batch_size:
            raise CnnxError(
                f"The model requires exactly {feeds.batch_size} rows per call, which are not "
                f"independent ({'; '.join(map(str, feeds.inputs))}), but the data has "
                f"{feeds.sample_count}. Provide a multiple of {feeds.batch_size} rows."
            )
        return feeds.batch_size

    def _get_unsplit_size(self) -> int:
        feeds = self._feeds
        if self._check_full_batches() or feeds.files:
            return feeds.batch_size or 1
        size = sum(feeds.arrays[spec.name].size * spec.dtype.itemsize for spec in feeds.inputs)
        if size > MAX_FEED_BYTES:
            raise CnnxError(
                f"Cannot batch the data: the outputs are not independent along axis 0. Split the "
                f"input of {size / 2**30:.1f} GiB into parts of at most {MAX_FEED_BYTES >> 30} GiB."
            )
        return feeds.sample_count


def _pad_batch(array: np.ndarray, size: int) -> np.ndarray:
    return array.take(range(size), 0, mode="clip") if len(array) < size else array


def _are_close(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind != "f" or not expected.size:
        return expected.shape == actual.shape
    return are_floats_close(actual, expected, _RELATIVE_TOLERANCE)
