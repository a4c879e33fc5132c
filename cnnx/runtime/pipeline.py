"""Run a model over batches in order, with decoding overlapped and on concurrent streams.

A stream is a thread that decodes a batch and then calls a single-threaded session. Streams never
synchronize inside a call, so one per core has a higher throughput than one multithreaded call.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import numpy as np

from cnnx.data import Batch, Feeds, Samples
from cnnx.data.lazy_arrays import is_ragged
from cnnx.data.parallel import count_usable_cores, map_in_order
from cnnx.data.processing_record import ImageInput
from cnnx.data.text_data import NonNumericData
from cnnx.tensor_spec import Arrays

# With fewer batches, the cores that idle during the last one outweigh the gain.
MIN_BATCHES_PER_STREAM = 4
# Smaller samples are bound by the interpreter lock. Larger calls scale well across threads, and
# their activations would take too much memory once per core.
_MIN_SAMPLE_ELEMENTS, _MAX_CALL_ELEMENTS = 1 << 9, 1 << 20
_MAX_DECODING_ELEMENTS = 1 << 27
_DENSE_DTYPES = ("uint8", "int8", "float16", "float32", "float64")


def count_sample_elements(feeds: Feeds) -> int:
    return sum(math.prod(array.shape[1:]) for array in feeds.arrays.values())


def expects_streams(samples: Samples, threads: int | None = None) -> bool:
    """Predict `select_stream_count` from the data, since a session's thread count is final."""
    core_count, count = threads or count_usable_cores(), 0
    for array in samples.arrays:
        if isinstance(array, NonNumericData):  # Reading its shape raises an error.
            continue
        if paths := getattr(array, "paths", None):
            count += len(paths)
        elif len(shape := list(getattr(array, "shape", ()))) > 1 and array.dtype in _DENSE_DTYPES:
            is_in_range = _MIN_SAMPLE_ELEMENTS <= math.prod(shape[1:]) <= _MAX_CALL_ELEMENTS
            count = max(count, shape[0] * is_in_range)
    return core_count > 1 and count >= MIN_BATCHES_PER_STREAM * core_count


def select_stream_count(
    feeds: Feeds,
    provider: str,
    threads: int | None = None,
    batch_size: int | None = None,
    image_input: ImageInput | None = None,
) -> int:
    """Return the stream count for a stateless model. Above 1, its session needs `threads=1`.

    `image_input` is the file's record of the input that it resizes.
    """
    # The size of token IDs or of a first ragged sample does not bound that of the activations.
    if provider != "cpu" or any(spec.dtype not in _DENSE_DTYPES for spec in feeds.inputs):
        return 1
    if image_input and image_input.height and image_input.width and len(feeds.inputs) == 1:
        elements = image_input.height * image_input.width * (image_input.channels or 3)
    elif any(map(is_ragged, feeds.arrays.values())):
        return 1
    else:
        elements = count_sample_elements(feeds)
    core_count, batch_size = threads or count_usable_cores(), feeds.batch_size or batch_size or 1
    is_profitable = (
        (feeds.files or elements >= _MIN_SAMPLE_ELEMENTS)
        and elements * batch_size <= _MAX_CALL_ELEMENTS
        and feeds.sample_count >= MIN_BATCHES_PER_STREAM * core_count * batch_size
    )
    return core_count if is_profitable else 1


def read_batches(
    feeds: Feeds, index_batches: Iterable[np.ndarray], threads: int | None = None
) -> Iterator[Batch]:
    """Yield the readable samples of each of `index_batches`. Images are decoded in advance."""
    index_batches = iter(index_batches)
    first_batches, worker_count = list(itertools.islice(index_batches, 2)), 1
    if len(first_batches) > 1 and _is_parallel_readable(feeds):
        batch_elements = len(first_batches[0]) * count_sample_elements(feeds)
        max_workers = max(2, _MAX_DECODING_ELEMENTS // batch_elements)
        worker_count = min(threads or count_usable_cores(), max_workers)
    index_batches = itertools.chain(first_batches, index_batches)
    with closing(map_in_order(feeds.read_batch, index_batches, worker_count)) as batches:
        yield from filter(None, batches)


def run_batches[R](
    run: Callable[[Arrays], R],
    feeds: Feeds,
    index_batches: Iterable[np.ndarray],
    stream_count: int = 1,
    threads: int | None = None,
) -> Iterator[tuple[np.ndarray, R]]:
    """Yield the readable indices of each of `index_batches` and `run`'s result, in order.

    With one stream, the calling thread calls `run`, while up to `threads` threads decode images.
    With more, `run` must be thread-safe.
    """

    def run_batch(batch: Batch) -> tuple[np.ndarray, R]:
        return batch.indices, run(batch.feeds)

    def read_and_run(indices: np.ndarray) -> tuple[np.ndarray, R] | None:
        batch = feeds.read_batch(indices)
        return None if batch is None else run_batch(batch)

    if stream_count > 1 and _is_parallel_readable(feeds):
        with closing(map_in_order(read_and_run, index_batches, stream_count)) as results:
            yield from filter(None, results)
    else:
        batches = read_batches(feeds, index_batches, threads)
        yield from map_in_order(run_batch, batches, stream_count)


def split_indices(sample_count: int, batch_size: int) -> Iterator[np.ndarray]:
    for start in range(0, sample_count, batch_size):
        yield np.arange(start, min(start + batch_size, sample_count))


def _is_parallel_readable(feeds: Feeds) -> bool:
    """Image files are independent, whereas a compressed array or a table has one file position."""
    return bool(feeds.files) and len(feeds.arrays) == 1
