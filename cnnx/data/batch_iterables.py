"""Read a `tf.data.Dataset`, a Keras `PyDataset` or any other iterable of batches, in one pass."""

import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cnnx.data.file_backed_arrays import ArrayHeader, FileBackedArray
from cnnx.data.lazy_arrays import Array, ConcatenatedArray, LazyArray
from cnnx.errors import CnnxError, summarize_error
from cnnx.file_io import wrap_write_errors

# The commands that only need example inputs read this many samples of an iterable.
MAX_EXAMPLE_SAMPLES = 256
_CHUNK_BYTES = 1 << 24
_MIN_FREE_BYTES = 1 << 28
_INFINITE_CARDINALITY = -1  # tf.data.INFINITE_CARDINALITY
_BATCH_FORMS = "Yield x or (x, y), where x is an array, or a tuple or dict of arrays."


class Column(NamedTuple):
    """Identifies one array of a batch."""

    is_label: bool
    key: str | int  # A dict key, or an index in a tuple.


type Chunk = dict[Column, Array]


def is_batch_iterable(data: object) -> bool:
    if isinstance(data, list) and data:  # Other lists are array literals, or one item per input.
        first = data[0]
        is_tuple = isinstance(first, tuple) and _has_arrays(first)
        return is_tuple or (isinstance(first, Mapping) and len(data) > 1)
    if isinstance(data, (str, bytes, os.PathLike, list, tuple, range, Mapping)):
        return False
    is_iterable = isinstance(data, Iterable) or _is_indexable(data)
    return is_iterable and not hasattr(data, "__array__")


def list_paths(data: Any) -> Any:
    """Convert an iterator of paths, such as `Path.glob`, to a list. Keep other data's content."""
    if not isinstance(data, Iterator) or hasattr(data, "__len__"):
        return data
    items = _iterate_batches(data)
    first = list(itertools.islice(items, 1))
    items = itertools.chain(first, items)
    return list(items) if first and isinstance(first[0], (str, os.PathLike)) else items


def iterate_chunks(batches: Any, max_samples: int | None = None) -> Iterator[Chunk]:
    """Yield runs of consecutive batches of one shape, concatenated up to `_CHUNK_BYTES`."""
    if max_samples is None and _is_infinite(batches):
        raise CnnxError(
            "The dataset is infinite. Remove repeat(), or limit it with take() or itertools.islice."
        )
    pending: list[dict[Column, np.ndarray]] = []
    pending_bytes = sample_count = 0
    for number, batch in enumerate(_iterate_batches(batches), 1):
        arrays = _split_batch(batch, number)
        if pending and arrays.keys() != pending[0].keys():
            raise CnnxError(f"Batch {number} has other arrays than batch 1. {_BATCH_FORMS}")
        if not (row_count := len(next(iter(arrays.values())))):
            continue
        if pending and (pending_bytes >= _CHUNK_BYTES or not _are_alike(pending[0], arrays)):
            yield _concatenate_batches(pending)
            pending, pending_bytes = [], 0
        pending.append(arrays)
        # The constant is the overhead of a batch, which dominates for tiny ones.
        pending_bytes += 1024 + sum(array.nbytes for array in arrays.values())
        sample_count += row_count
        if max_samples is not None and sample_count >= max_samples:
            break
    if not pending:
        raise CnnxError("The data has no batches. A generator can be read once: create it again.")
    yield _concatenate_batches(pending)


def spool_chunks(chunks: Iterable[Chunk]) -> Chunk:
    """Return the concatenation of `chunks`, held in a temporary file for random access."""
    spool = _SpoolFile()
    parts: dict[Column, list[Array]] = {}
    with wrap_write_errors(spool.path), spool.path.open("wb") as file:
        for chunk in chunks:
            if shutil.disk_usage(spool.path).free < _MIN_FREE_BYTES:
                raise CnnxError(
                    f"The batches fill the disk of {spool.path.parent} after "
                    f"{file.tell() / 2**30:,.1f} GiB. Pass fewer, or set TMPDIR to a larger disk."
                )
            for column, array in chunk.items():
                header = ArrayHeader(array.shape, array.dtype)
                parts.setdefault(column, []).append(_SpooledArray(spool, header, file.tell()))
                file.write(np.asarray(array).tobytes())
    return {key: p[0] if len(p) == 1 else ConcatenatedArray(p) for key, p in parts.items()}


class _SpoolFile:
    """A named file, so that a pickled copy can read it. The original deletes it when collected."""

    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp(".batches", "cnnx-")
        os.close(descriptor)
        self.path = Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)


class _SpooledArray(FileBackedArray):
    def __init__(self, spool: _SpoolFile, header: ArrayHeader, offset: int):
        self._spool = spool
        super().__init__(spool.path, header, spool.path, offset)


def _is_indexable(data: object) -> bool:
    has_length = hasattr(data, "__len__") or hasattr(type(data), "num_batches")
    return has_length and hasattr(data, "__getitem__") and not isinstance(data, LazyArray)


def _count_batches(batches: Any) -> int | None:
    return batches.num_batches if hasattr(type(batches), "num_batches") else len(batches)


def _is_infinite(batches: Any) -> bool:
    if hasattr(batches, "element_spec") and hasattr(batches, "cardinality"):
        return int(batches.cardinality()) == _INFINITE_CARDINALITY
    return hasattr(type(batches), "num_batches") and batches.num_batches is None


def _iterate_batches(batches: Any) -> Iterator[Any]:
    try:
        # Keras's image iterators have a length, but iterating over them never ends.
        is_keras = hasattr(batches, "on_epoch_end")
        is_indexed = _is_indexable(batches) and (is_keras or not isinstance(batches, Iterable))
        if is_indexed and (count := _count_batches(batches)) is not None:
            yield from (batches[index] for index in range(count))
        else:
            yield from batches
    except CnnxError, MemoryError:
        raise
    except Exception as error:  # The iterable runs the user's code.
        cause = f"{type(error).__name__}: {summarize_error(error)}"
        raise CnnxError(f"Iterating over the data raised {cause}") from error


def _split_batch(batch: Any, number: int) -> dict[Column, np.ndarray]:
    """Apply Keras's convention: a batch is x, (x,), (x, y) or (x, y, sample_weight)."""
    is_tuple = isinstance(batch, tuple) or (isinstance(batch, list) and _has_arrays(batch))
    parts = list(batch) if is_tuple else [batch]
    if len(parts) == 3 and parts[2] is not None:
        raise CnnxError(
            f"Batch {number} has 3 items, and sample weights are not supported. {_BATCH_FORMS}"
        )
    if not 1 <= len(parts) <= 3:
        raise CnnxError(f"Batch {number} has {len(parts)} items. {_BATCH_FORMS}")
    arrays: dict[Column, np.ndarray] = {}
    for is_label, part in zip((False, True), parts, strict=False):
        if isinstance(part, Mapping):
            items: Iterable[tuple[str | int, Any]] = ((str(k), v) for k, v in part.items())
        elif isinstance(part, (tuple, list)) and _has_arrays(part):
            items = enumerate(part)
        else:
            items = () if part is None else ((0, part),)
        arrays |= {Column(is_label, key): _copy_array(value, number) for key, value in items}
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) != 1 or lengths == {()} or next(iter(arrays)).is_label:
        shapes = ", ".join(str(list(array.shape)) for array in arrays.values())
        raise CnnxError(
            f"The arrays of batch {number} (shapes {shapes or 'none'}) have no common batch axis. "
            "Yield batches, not single samples: call batch() on a tf.data.Dataset."
        )
    return arrays


def _has_arrays(items: Any) -> bool:
    """Return whether the sequence `items` holds arrays, as opposed to being an array literal."""
    first = items[0] if items else None
    if isinstance(first, (tuple, list)):
        return _has_arrays(first)
    return isinstance(first, Mapping) or len(getattr(first, "shape", ())) > 0


def _copy_array(value: Any, number: int) -> np.ndarray:
    """Return a copy, because an iterable may reuse its buffer for the next batch."""
    try:
        array = np.asarray(value)
        if array.dtype.hasobject and all(isinstance(item, (str, bytes)) for item in array.flat):
            array = np.array(array.tolist(), None if array.size else str)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CnnxError(
            f"Batch {number} is not a rectangular array: {summarize_error(error)} {_BATCH_FORMS}"
        ) from error
    if array.dtype.hasobject:
        raise CnnxError(f"Batch {number} holds a {type(value).__name__}. {_BATCH_FORMS}")
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array.copy()


def _are_alike(first: dict[Column, np.ndarray], second: dict[Column, np.ndarray]) -> bool:
    return all(
        (x.shape[1:], x.dtype.kind) == (second[key].shape[1:], second[key].dtype.kind)
        for key, x in first.items()
    )


def _concatenate_batches(batches: list[dict[Column, np.ndarray]]) -> Chunk:
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
