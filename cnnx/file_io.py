"""Read files and write them atomically, and report each I/O failure as a `CnnxError`."""

import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cnnx.errors import CnnxError

type PathLike = str | os.PathLike[str]


def read_file_header(path: Path, size: int = 64) -> bytes:
    """Return the first `size` bytes. Reject a missing or empty file, or a Git LFS pointer."""
    try:
        if path.exists() and not path.is_file():  # Reading a pipe could block forever.
            raise CnnxError(f"{path} is not a regular file. Check the path.")
        with path.open("rb") as file:
            header = file.read(size)
    except OSError as error:
        raise CnnxError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not header:
        raise CnnxError(f"{path} is empty. Save or download it again.")
    if header.startswith(b"version https://git-lfs"):
        raise CnnxError(f"{path} is a Git LFS pointer, not the file. Fetch it with `git lfs pull`.")
    return header


def map_file(path: Path) -> mmap.mmap | bytes:
    """Return a read-only memory map of `path`, or `b""` if the file is empty."""
    with path.open("rb") as file:
        is_empty = not os.fstat(file.fileno()).st_size
        return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@contextmanager
def open_atomic_file(destination: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `destination` after it is written and synced."""
    target = destination.resolve()
    temporary_path = target.with_name(f".cnnx-{secrets.token_hex(8)}.tmp")
    try:
        with wrap_write_errors(destination):
            with temporary_path.open("xb") as file:
                if target.exists():
                    temporary_path.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def wrap_write_errors(destination: Path) -> Iterator[None]:
    """Convert an OSError to a `CnnxError`. The block must not modify `destination` if it fails."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise CnnxError(f"Cannot write {destination}: {reason}. Nothing was changed.") from error
