"""Input generators and model builders for the case tables.

A case is a function without arguments. It returns a Keras model or `tf.function`, and a list with
one array for each input.
"""

from collections.abc import Callable
from functools import cache, partial, reduce

import keras
import numpy as np
import tensorflow as tf
import tf_keras

BATCH_SIZE = 3
SEQUENCE_SHAPE, IMAGE_SHAPE, VOLUME_SHAPE, VECTOR_SHAPE = (9, 4), (9, 8, 4), (5, 6, 5, 4), (6,)
VOCABULARY = ["red", "grün", "青", "sky blue"]
KERAS_VERSIONS = {"keras3": keras, "keras2": tf_keras}


def draw_normal(*shape, dtype="float32"):
    return np.random.normal(size=(BATCH_SIZE, *shape)).astype(dtype)


def draw_uniform(*shape, low=0.1, high=0.9, dtype="float32"):
    return np.random.uniform(low, high, (BATCH_SIZE, *shape)).astype(dtype)


def draw_integers(*shape, low=0, high=5, dtype="int32"):
    return np.random.randint(low, high, (BATCH_SIZE, *shape)).astype(dtype)


def draw_pixels(*shape, dtype="float32"):
    return draw_integers(*shape, high=256, dtype=dtype)


def draw_words(*shape):
    """Return strings from `VOCABULARY`, unknown strings and empty strings."""
    return np.random.choice(
        np.array([*VOCABULARY, "teal", "Red", ""], object), (BATCH_SIZE, *shape)
    )


def draw_tokens():
    """Return right-padded token IDs below 10, for sequences of lengths 6, 4 and 2."""
    return draw_integers(6, low=1, high=10) * (np.arange(6) < [[6], [4], [2]])


def randomize_weights(model):
    """Assign random values to the biases, scales and moving statistics of `model`."""
    for weight in model.weights:
        name = weight.name.split("/")[-1].removesuffix(":0")
        if (
            "float" not in str(weight.dtype)
            or "kernel" in name
            or name in ("mean", "variance")
            or None in weight.shape
        ):
            continue
        if name in ("gamma", "scale", "moving_variance"):
            weight.assign(np.random.uniform(0.5, 1.5, weight.shape))
        else:
            weight.assign(np.random.normal(0, 0.5, weight.shape))


def chain_layers(*layers):
    return lambda x: reduce(lambda value, layer: layer(value), layers, x)


def build_keras_case(apply, *arrays, shape=None, library=keras):
    """Return a functional model that calls `apply` on one Input per array, and `arrays`."""
    inputs = [
        library.Input(
            shape or array.shape[1:], dtype=tf.as_dtype(array.dtype).name, name=f"x{index}"
        )
        for index, array in enumerate(arrays)
    ]
    return library.Model(inputs if len(inputs) > 1 else inputs[0], apply(*inputs)), list(arrays)


def build_function_case(function, *arrays, shape=None):
    """Return `function` as a `tf.function`, and `arrays`. `shape` includes the batch axis."""
    specs = [
        tf.TensorSpec(shape or (None, *array.shape[1:]), array.dtype, f"x{index}")
        for index, array in enumerate(arrays)
    ]
    return tf.function(lambda *inputs: function(*inputs), input_signature=specs), list(arrays)


class ExportCaseTable(dict[str, Callable]):
    """Cases by name. A `draw_inputs` argument returns one input array or a tuple of arrays."""

    def __init__(self):
        self.expected_errors = {}  # Maps each unsupported case to a substring of its error message.

    @property
    def supported_cases(self):
        return {name: build for name, build in self.items() if name not in self.expected_errors}

    def add(self, name, build):
        @cache  # The tests and the support table share one built model.
        def build_seeded():
            keras.utils.set_random_seed(0)
            tf_keras.utils.set_random_seed(0)
            source, inputs = build()
            if hasattr(source, "weights"):
                randomize_weights(source)
            return source, inputs

        assert name not in self, name
        self[name] = build_seeded

    def register_case(self, build):
        self.add(build.__name__.removeprefix("build_"), build)
        return build

    def add_layers(self, draw_inputs, shape=None, library=keras, **factories):
        """Add a case per item of `factories`, which returns a layer or a function of layers."""
        for name, factory in factories.items():
            self.add(
                name,
                lambda factory=factory: build_keras_case(
                    factory(), *_draw_arrays(draw_inputs), shape=shape, library=library
                ),
            )

    def add_layers_per_version(self, draw_inputs, shape=None, **factories):
        """Add each case for Keras 2 and 3. Each factory receives that version's `layers`."""
        for version, library in KERAS_VERSIONS.items():
            bound_factories = {
                f"{k}_{version}": partial(v, library.layers) for k, v in factories.items()
            }
            self.add_layers(draw_inputs, shape, library, **bound_factories)

    def add_functions(self, draw_inputs, shape=None, /, **functions):
        for name, function in functions.items():
            self.add(
                name,
                lambda function=function: build_function_case(
                    function, *_draw_arrays(draw_inputs), shape=shape
                ),
            )


def _draw_arrays(draw_inputs):
    arrays = draw_inputs()
    return arrays if isinstance(arrays, tuple) else (arrays,)
