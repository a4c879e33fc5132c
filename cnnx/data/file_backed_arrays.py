"""Read large arrays from disk one batch at a time."""

import math
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np

from cnnx.data.lazy_arrays import LazyArray
from cnnx.errors import CnnxError, summarize_error

MAX_SAMPLE_BYTES = 1 << 31
_CHUNK_BYTES = 1 << 20


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"] = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that libraries raise for a corrupt file into a CnnxError."""
    try:
        yield
    except (ValueError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        reason = summarize_error(error).rstrip(".")
        raise CnnxError(
            f"Cannot read {path}: {reason}. Download it again, or save it as numeric arrays."
        ) from error


def open_temporary_file(owner: object) -> IO[bytes]:
    """Open an anonymous file that is closed when `owner` is garbage-collected."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class FileBackedArray(LazyArray):
    """An uncompressed array at byte `offset` of `file`."""

    def __init__(self, path: Path, header: ArrayHeader, file: Path | IO[bytes], offset: int = 0):
        if header.nbytes > MAX_SAMPLE_BYTES * header.shape[0]:
            raise CnnxError(
                f"One sample of {path} has the shape {list(header.shape[1:])} and needs over "
                f"{MAX_SAMPLE_BYTES >> 30} GiB. Put the samples along axis 0, or split them."
            )
        self._path, self._header, self._file, self._offset = path, header, file, offset
        self.shape, self.dtype = header.shape, header.dtype.newbyteorder("=")

    def read_samples(self, indices: np.ndarray) -> np.ndarray:
        # Map the file on each call: a persistent map would keep every page read so far resident.
        with wrap_read_errors(self._path):
            shape, dtype, order = self._prepare_samples(indices)
            mapped = np.memmap(self._file, dtype, "r", self._offset, shape, order)
            return np.asarray(mapped[indices], self.dtype)

    def _prepare_samples(self, indices: np.ndarray) -> ArrayHeader:
        return self._header


class CompressedArray(FileBackedArray):
    """A compressed array that is decompressed incrementally into a temporary file."""

    def __init__(self, path: Path, header: ArrayHeader, stream: IO[bytes]):
        self._stream, self._cache, self._cached_bytes = stream, open_temporary_file(self), 0
        weakref.finalize(self, stream.close)
        super().__init__(path, header, self._cache)
        if header.nbytes > shutil.disk_usage(tempfile.gettempdir()).free:
            raise CnnxError(
                f"{path} decompresses to {header.nbytes / 2**30:,.1f} GiB, above the free space in "
                f"{tempfile.gettempdir()}. Set TMPDIR to a larger disk, or save it uncompressed."
            )

    def _prepare_samples(self, indices: np.ndarray) -> ArrayHeader:
        header = self._header
        if header.order == "C" and indices.size and indices.min() >= 0:
            count = min(int(indices.max()) + 1, len(self))
            header = header._replace(shape=(count, *self.shape[1:]))
        self._cache.seek(self._cached_bytes)
        while self._cached_bytes < header.nbytes:
            if not (chunk := self._stream.read(_CHUNK_BYTES)):
                raise EOFError("the file is truncated")
            self._cached_bytes += self._cache.write(chunk)
        if self._cached_bytes >= self._header.nbytes:
            self._stream.read(1)  # Reading at the end of the stream verifies the checksum.
        self._cache.flush()
        return header
