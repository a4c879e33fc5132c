"""Suppress the log output of native libraries."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

_STDERR = 2
# Without the lock, a second thread could save and later restore the redirected descriptor.
_LOCK = threading.RLock()


@contextmanager
def suppress_native_stderr(keep_python: bool = True) -> Iterator[None]:
    """Discard writes to file descriptor 2, except those of `sys.stderr` if `keep_python`."""
    sys.stderr.flush()
    with (
        _LOCK,
        os.fdopen(os.dup(_STDERR), "w", buffering=1, errors="replace") as saved,
        Path(os.devnull).open("w") as null_file,
        redirect_stderr(saved if keep_python and sys.stderr is sys.__stderr__ else sys.stderr),
    ):
        os.dup2(null_file.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), _STDERR)
