"""Small 1-D networks and decoders, on which an executor's per-node overhead is significant."""

from functools import partial

import keras
from keras import layers


def build_dilated_network(width: int, kernel_size: int, has_residuals: bool) -> keras.Model:
    signal = keras.Input((1024, 1))
    x = layers.Conv1D(width, 1)(signal)
    for rate in (1, 2, 4, 8, 16, 32):
        y = layers.Conv1D(width, kernel_size, padding="causal", dilation_rate=rate)(x)
        x = x + layers.ReLU()(layers.BatchNormalization()(y)) if has_residuals else layers.ReLU()(y)
    return keras.Model(signal, layers.Dense(4)(layers.GlobalAveragePooling1D()(x)))


def build_upsampling_autoencoder(width: int, size: int, interpolation: str) -> keras.Model:
    x = image = keras.Input((size, size, 1))
    for channels in (width, 2 * width):
        x = layers.MaxPooling2D()(layers.Conv2D(channels, 3, padding="same", activation="relu")(x))
    for channels in (2 * width, width):
        x = layers.Conv2D(channels, 3, padding="same", activation="relu")(x)
        x = layers.UpSampling2D(interpolation=interpolation)(x)
    return keras.Model(image, layers.Conv2D(1, 3, padding="same", activation="sigmoid")(x))


def build_strided_autoencoder(width: int, size: int, interpolation: str | None) -> keras.Model:
    """Upsample by transposed convolution if `interpolation` is None."""
    x = image = keras.Input((size, size, 3))
    for channels in (width, 2 * width):
        x = layers.Conv2D(channels, 3, 2, "same", activation="relu")(x)
    for channels in (2 * width, width):
        if interpolation is None:
            x = layers.Conv2DTranspose(channels, 3, 2, "same", activation="relu")(x)
        else:
            x = layers.UpSampling2D(interpolation=interpolation)(x)
            x = layers.Conv2D(channels, 3, padding="same", activation="relu")(x)
    return keras.Model(image, layers.Conv2D(3, 3, padding="same", activation="sigmoid")(x))


SMALL_NETWORKS = {
    "dilated_16": partial(build_dilated_network, 16, 2, has_residuals=False),
    "dilated_32": partial(build_dilated_network, 32, 3, has_residuals=True),
    "dilated_64": partial(build_dilated_network, 64, 3, has_residuals=False),
    "upsampling_8": partial(build_upsampling_autoencoder, 8, 28, "nearest"),
    "upsampling_16": partial(build_upsampling_autoencoder, 16, 64, "bilinear"),
    "upsampling_32": partial(build_upsampling_autoencoder, 32, 64, "nearest"),
    "strided_nearest_16": partial(build_strided_autoencoder, 16, 64, "nearest"),
    "strided_transposed_16": partial(build_strided_autoencoder, 16, 64, None),
}
