"""The command line: parse the flags, call the API, and print the result."""

import atexit
import gc
import io
import os
import signal
import sys

from cnnx.cli.app import app

__all__ = ["app", "main"]


def main() -> None:
    # Raise KeyboardInterrupt on SIGTERM too, so that temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may not encode a tensor's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ["KERAS_BACKEND"] = "tensorflow"  # It also overrides keras.json.
    # Garbage collection during the imports and at exit would be a fifth of a short command's time.
    gc.disable()  # `open_reporter` enables it again.
    atexit.register(gc.freeze)
    app(prog_name="cnnx")
