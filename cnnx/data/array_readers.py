"""Read `.npy`, `.npz` and IDX files, detecting the format by content and never unpickling."""

import gzip
import struct
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

import numpy as np

from cnnx.data.file_backed_arrays import (
    ArrayHeader,
    CompressedArray,
    FileBackedArray,
    wrap_read_errors,
)
from cnnx.data.lazy_arrays import Array
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike, read_file_header

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NPY, _GZIP = b"\x93NUMPY", b"\x1f\x8b"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_IDX = tuple(bytes([0, 0, code]) for code in _IDX_DTYPES)
_MAX_EAGER_BYTES = 1 << 20  # Larger arrays are read lazily.


def has_array_signature(prefix: bytes) -> bool:
    return prefix.startswith((_NPY, _GZIP, *_ZIP, *_IDX))


def read_arrays(file: PathLike) -> np.ndarray | dict[str, np.ndarray]:
    """Return the array in a `.npy` or IDX file (gzipped or not), or a `.npz` file's dict."""
    opened = open_arrays(Path(file))
    if isinstance(opened, dict):
        return {name: np.asarray(array) for name, array in opened.items()}
    return np.asarray(opened)


def open_arrays(path: Path) -> Array | dict[str, Array]:
    """Open `path` as `read_arrays` does, but return large arrays as lazy arrays."""
    prefix = read_file_header(path)
    if not has_array_signature(prefix):
        raise CnnxError(f"{path} is not a .npy, .npz or IDX file. Save the array with numpy.save.")
    with wrap_read_errors(path):
        if prefix.startswith(_ZIP):
            return _open_archive(path)
        if prefix.startswith(_GZIP):
            return _open_stream(path, cast(IO[bytes], gzip.open(path)), None)
        return _open_stream(path, path.open("rb"), 0)


def _open_archive(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if not members:
            raise CnnxError(f"The archive {path} has no arrays. If it has images, extract them.")
        arrays = (_open_stream(path, archive.open(m), _get_data_offset(path, m)) for m in members)
        return dict(zip((m.filename.removesuffix(".npy") for m in members), arrays, strict=True))


def _get_data_offset(path: Path, member: zipfile.ZipInfo) -> int | None:
    """Return the offset after the local header of `member`, or None if it is compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    lengths = np.fromfile(path, "<u2", 2, offset=member.header_offset + 26)
    return member.header_offset + 30 + int(lengths.sum())


def _open_stream(path: Path, stream: IO[bytes], raw_offset: int | None) -> Array:
    """`raw_offset` is the offset of `stream` in the file, or None if `stream` is compressed."""
    with ExitStack() as stack:
        header = _read_header(stack.enter_context(stream))
        if header.nbytes <= _MAX_EAGER_BYTES or not header.shape:
            return _read_array(stream, header)
        if raw_offset is None:
            stack.pop_all()  # CompressedArray takes ownership of the stream.
            return CompressedArray(path, header, stream)
        offset = raw_offset + stream.tell()
        if offset + header.nbytes > path.stat().st_size:
            raise EOFError("the file is truncated")
        return FileBackedArray(path, header, path.absolute(), offset)


def _read_array(stream: IO[bytes], header: ArrayHeader) -> np.ndarray:
    content = stream.read(header.nbytes + 1)[: header.nbytes]
    if len(content) < header.nbytes:
        raise EOFError("the file is truncated")
    array = np.frombuffer(content, header.dtype).reshape(header.shape, order=header.order)
    return array.astype(header.dtype.newbyteorder("="))


def _read_header(stream: IO[bytes]) -> ArrayHeader:
    prefix = stream.read(4)
    if len(prefix) == 4 and prefix.startswith(_IDX):
        if len(sizes := stream.read(4 * prefix[3])) < 4 * prefix[3]:
            raise EOFError("the file is truncated")
        return ArrayHeader(struct.unpack(f">{prefix[3]}I", sizes), np.dtype(_IDX_DTYPES[prefix[2]]))
    prefix += stream.read(4)
    if len(prefix) < 8 or not prefix.startswith(_NPY):
        raise ValueError("the content is in neither .npy nor IDX format")
    npy = np.lib.format
    read = npy.read_array_header_1_0 if prefix[6] == 1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError("the file contains pickled Python objects, which could run code")
    return ArrayHeader(shape, dtype, "F" if is_fortran else "C")
