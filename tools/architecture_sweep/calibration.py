"""Inputs and weights for a functional model of either Keras 3 or tf_keras."""

import re

import numpy as np

VOCABULARY_SIZE = 64
_DYNAMIC_AXIS_SIZE = 16
_CALIBRATION_BATCH_SIZE = 8


def generate_inputs(model, batch_size: int, seed: int) -> dict[str, np.ndarray]:
    """Return an array for each input of `model`, by name. A mask pads the last 3 positions."""
    rng, inputs = np.random.default_rng(seed), {}
    for tensor in model.inputs:
        shape = (batch_size, *(size or _DYNAMIC_AXIS_SIZE for size in tensor.shape[1:]))
        dtype = np.dtype(getattr(tensor.dtype, "name", tensor.dtype))
        if "mask" in tensor.name:
            values = np.broadcast_to(np.arange(shape[-1]) < shape[-1] - 3, shape)
        elif dtype.kind == "f":
            values = rng.uniform(-1, 1, shape)
        else:
            values = rng.integers(2 if "segment" in tensor.name else VOCABULARY_SIZE, size=shape)
        inputs[tensor.name] = values.astype(dtype)
    return inputs


def call_model(model, inputs: dict[str, np.ndarray], training: bool = False):
    """Call `model` on `inputs`, packed in the structure that it was built with."""
    import tensorflow as tf

    packed = tf.nest.map_structure(lambda tensor: tf.constant(inputs[tensor.name]), model.input)
    return model(packed, training=training)


def list_batch_norms(model) -> list:
    return [layer for layer in model._flatten_layers() if hasattr(layer, "moving_variance")]


def calibrate_weights(model, seed: int = 0) -> None:
    """Randomize the constant-initialized weights, then set the BatchNorm statistics from a batch.

    Libraries name their biases, gains and layer scales freely, so their values identify them.
    """
    rng = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        values = weight.numpy()
        if np.ptp(values) > 0:
            continue
        # A residual branch can start with a gain of zero.
        if values.any() or re.search(r"(gamma|scale|gain)(:0)?$", weight.name):
            weight.assign(rng.uniform(0.5, 1.0, values.shape).astype(values.dtype))
        else:
            weight.assign(rng.normal(0, 0.1, values.shape).astype(values.dtype))
    if batch_norms := list_batch_norms(model):
        for layer in batch_norms:
            layer.momentum = 0.0
        call_model(model, generate_inputs(model, _CALIBRATION_BATCH_SIZE, seed + 1), training=True)
