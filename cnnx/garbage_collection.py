"""Keep the garbage collector from traversing TensorFlow's objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_existing_objects() -> Iterator[None]:
    """Exclude existing objects from the frequent collections that building a graph triggers."""
    if gc.get_freeze_count():  # The caller froze objects, so the caller must unfreeze them.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
