"""Run a Python file that the user specified, and load custom objects from it."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cnnx.errors import CnnxError, summarize_error


@contextmanager
def run_user_module(path: Path, advice: str) -> Iterator[dict[str, Any]]:
    """Yield the globals of `path`, with its directory on `sys.path`. Report errors by line."""
    directory = str(path.resolve().parent)
    sys.path.insert(0, directory)
    try:
        yield runpy.run_path(str(path), run_name=path.stem)
    except CnnxError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        location = f"{path}{lines[-1] if lines else ''}"
        cause = f"{type(error).__name__}: {summarize_error(error)}"
        raise CnnxError(f"{location} failed with {cause}\n{advice}") from error
    finally:
        sys.path.remove(directory)


def load_custom_objects(source: Path | Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a file's definitions, imported layers and `custom_objects`, or a copy of a mapping.

    A model can call any returned object, so imported functions are excluded.
    """
    if not isinstance(source, Path):
        return dict(source or {})
    with run_user_module(source, "Fix the file so that it defines the custom layers.") as namespace:
        objects = {}
        for name, item in namespace.items():
            is_definition = inspect.isclass(item) or inspect.isfunction(item)
            if is_definition and (item.__module__ == source.stem or hasattr(item, "from_config")):
                objects[name] = item
        return objects | dict(namespace.get("custom_objects", {}))
