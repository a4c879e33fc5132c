"""Build and export small TensorFlow functions, and inspect what onnxruntime makes of the files."""

import numpy as np
import onnx
import onnxruntime as ort
import tensorflow as tf

import cnnx
from tests.helpers import count_file_ops, run_onnxruntime


def draw_normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype("float32")


def build_function(function, *shapes):
    specs = [tf.TensorSpec(shape, name=f"x{index}") for index, shape in enumerate(shapes)]
    return tf.function(function, input_signature=specs, autograph=False)


def assert_export_matches(source, path, *arrays, atol=1e-5, **options):
    cnnx.export(source, path, **options)
    expected_outputs = tf.nest.flatten(source(*arrays))
    for actual, expected in zip(run_onnxruntime(path, *arrays), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol)


def count_runtime_ops(path):
    """Count the ops of the graph that onnxruntime runs, after its own optimizations."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized.onnx", 3
    ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return count_file_ops(options.optimized_model_filepath)


def list_weights(path, min_size=256):
    """Return the dtype and element count of each initializer with at least `min_size` elements."""
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return sorted((array.dtype.name, array.size) for array in arrays if array.size >= min_size)
