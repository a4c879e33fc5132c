"""A CNN that is assembled layer by layer and runs its forward pass in NumPy only.

    python models/numpy_cnn.py         # Compares NumPy, TensorFlow and onnxruntime.
    cnnx export models/numpy_cnn.py

Input images have the Keras layout (batch, height, width, channels). The reference executor's ops
follow ONNX, so activations have the layout (batch, channels, height, width).
"""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import cnnx
from cnnx.reference import ops


@dataclass
class Convolution:
    """A convolution with valid padding, followed by ReLU."""

    kernel: np.ndarray  # (filters, channels, size, size)
    bias: np.ndarray

    def forward(self, x):
        return ops.Relu(ops.Conv(x, self.kernel, self.bias))

    def to_keras(self, keras):
        filters, _, size, _ = self.kernel.shape
        weights = create_initializers(keras, self.kernel.transpose(2, 3, 1, 0), self.bias)
        return [keras.layers.Conv2D(filters, size, activation="relu", **weights)]


@dataclass
class Pooling:
    size: int

    def forward(self, x):
        return ops.MaxPool(x, kernel_shape=[self.size] * 2, strides=[self.size] * 2)

    def to_keras(self, keras):
        return [keras.layers.MaxPooling2D(self.size)]


@dataclass
class Dense:
    kernel: np.ndarray  # (features, units), with the features in Keras's order
    bias: np.ndarray
    relu: bool

    def forward(self, x):
        features = np.moveaxis(x, 1, -1).reshape(len(x), -1)
        y = ops.Gemm(features, self.kernel, self.bias)
        return ops.Relu(y) if self.relu else y

    def to_keras(self, keras):
        activation = "relu" if self.relu else None
        weights = create_initializers(keras, self.kernel, self.bias)
        return [keras.layers.Flatten(), keras.layers.Dense(len(self.bias), activation, **weights)]


def create_initializers(keras, kernel, bias):
    """Return Keras layer arguments that initialize the weights to `kernel` and `bias`."""
    return {
        "kernel_initializer": keras.initializers.Constant(kernel),
        "bias_initializer": keras.initializers.Constant(bias),
    }


class CNN:
    """A sequential CNN. `shape` is the per-sample output shape, which sizes the next layer."""

    def __init__(self, height, width, channels, seed=0):
        self.input_shape = self.shape = (height, width, channels)
        self.layers = []
        self._rng = np.random.default_rng(seed)

    def add_convolution(self, filters, size):
        height, width, channels = self._check_window(size)
        kernel = self._draw_weights((filters, channels, size, size), fan_in=channels * size * size)
        self.layers.append(Convolution(kernel, self._draw_weights(filters, fan_in=100)))
        self.shape = (height - size + 1, width - size + 1, filters)
        return self

    def add_pooling(self, size):
        height, width, channels = self._check_window(size)
        self.layers.append(Pooling(size))
        self.shape = (height // size, width // size, channels)
        return self

    def add_dense(self, units, relu=False):
        features = math.prod(self.shape)
        kernel = self._draw_weights((features, units), fan_in=features)
        self.layers.append(Dense(kernel, self._draw_weights(units, fan_in=100), relu))
        self.shape = (units,)
        return self

    def forward(self, images):
        x = np.moveaxis(np.asarray(images, "float32"), -1, 1)
        for layer in self.layers:
            x = layer.forward(x)
        return np.moveaxis(x, 1, -1)

    def to_keras(self):
        """Return an equivalent Keras model with the same weights."""
        import keras  # Imported lazily, so that the forward pass does not need TensorFlow.

        layers = [part for layer in self.layers for part in layer.to_keras(keras)]
        return keras.Sequential([keras.Input(self.input_shape, name="image"), *layers])

    def _check_window(self, size):
        if len(self.shape) != 3 or min(self.shape[:2]) < size:
            raise ValueError(f"A {size}x{size} window does not fit a layer of shape {self.shape}.")
        return self.shape

    def _draw_weights(self, shape, fan_in):
        """Draw He-normal weights: scaling by `fan_in` keeps activation variance constant."""
        return self._rng.normal(0, math.sqrt(2 / fan_in), shape).astype("float32")


def build_example_network():
    """Return a network with the activation shapes 28x28x1, 26x26x32, 13x13x32 and 10."""
    return CNN(28, 28, 1).add_convolution(32, 3).add_pooling(2).add_dense(10)


def build():
    return build_example_network().to_keras()


def main():
    network = build_example_network()
    images = np.random.default_rng(1).random((4, *network.input_shape), "float32")
    expected, model = network.forward(images), network.to_keras()
    with tempfile.TemporaryDirectory() as directory:
        cnnx.export(model, Path(directory, "cnn.onnx"))
        (onnx_output,) = cnnx.Session(Path(directory, "cnn.onnx")).run({"image": images}).values()
    for name, actual in (("TensorFlow", model(images).numpy()), ("onnxruntime", onnx_output)):
        print(f"{name} differs from NumPy by at most {np.abs(actual - expected).max():.1e}")


if __name__ == "__main__":
    main()
