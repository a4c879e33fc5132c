"""Preserve the caller's random state, from which Keras draws a seed for every initializer."""

import copy
import random
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

# Without the lock, one thread could save the temporary state of another thread.
_LOCK = threading.RLock()


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore all random generators on exit, and Keras 3's thread-local layer name counters."""
    with preserve_python_random_state(), preserve_tensorflow_random_state():
        yield


@contextmanager
def preserve_python_random_state() -> Iterator[None]:
    with _LOCK, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def preserve_tensorflow_random_state() -> Iterator[None]:
    from keras.src.backend.common import global_state
    from tensorflow.python.eager import context

    with _LOCK, ExitStack() as stack:
        # `tf.random.set_seed` would restart the random sequence, so restore the private fields.
        eager_context = context.context()
        stack.callback(setattr, eager_context, "_seed", eager_context._seed)
        stack.callback(setattr, eager_context, "_rng", copy.copy(vars(eager_context).get("_rng")))
        stack.enter_context(_preserve_attributes(global_state.GLOBAL_STATE_TRACKER))
        if (keras2_backend := sys.modules.get("tf_keras.src.backend")) is not None:
            stack.enter_context(_preserve_attributes(keras2_backend._SEED_GENERATOR))
        yield


@contextmanager
def _preserve_attributes(state: threading.local) -> Iterator[None]:
    attributes = dict(vars(state))
    for name, value in attributes.items():
        # Keras appends to its list of uninitialized variables, and later replaces that list.
        if isinstance(value, (random.Random, defaultdict, list)):
            setattr(state, name, copy.copy(value))
    try:
        yield
    finally:
        vars(state).clear()
        vars(state).update(attributes)
