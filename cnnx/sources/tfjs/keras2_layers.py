"""The layers and activations that TensorFlow.js has and Keras 2 lacks or computes differently."""

from typing import Any

import tensorflow as tf
import tf_keras

from cnnx.sources.keras.config_entries import iterate_entries


class TfjsBilinearUpSampling2D(tf_keras.layers.UpSampling2D):
    """Samples at `index / size`, where Keras samples at the pixel centers."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        is_channels_first = self.data_format == "channels_first"
        x = tf.transpose(x, (0, 2, 3, 1)) if is_channels_first else x
        size = [(x.shape[axis] or tf.shape(x)[axis]) * self.size[axis - 1] for axis in (1, 2)]
        x = tf.raw_ops.ResizeBilinear(images=x, size=size, half_pixel_centers=False)
        return tf.transpose(x, (0, 3, 1, 2)) if is_channels_first else x


def gelu_new(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.gelu(x, approximate=True)


CUSTOM_OBJECTS = {
    TfjsBilinearUpSampling2D.__name__: TfjsBilinearUpSampling2D,
    "gelu_new": gelu_new,
    "log_softmax": tf.nn.log_softmax,
    "relu6": tf.nn.relu6,
}


def substitute_layers(config: dict[str, Any]) -> list[str]:
    """Edit `config` to use the layers of this module, and return notes."""
    notes = []
    for _, entry in iterate_entries(config):
        is_upsampling = entry["class_name"] == "UpSampling2D"
        if is_upsampling and entry["config"].get("interpolation") == "bilinear":
            entry["class_name"] = TfjsBilinearUpSampling2D.__name__
            notes = ["Bilinear UpSampling2D matches TensorFlow.js, which differs from Keras."]
    return notes
