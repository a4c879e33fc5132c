"""The networks that are exported, verified and timed. They need no pretrained weights.

`randomize_and_calibrate_weights` gives an untrained network the activation statistics of a trained
one. Otherwise a deep network's output does not depend on its input, and any comparison passes.
"""

from collections.abc import Callable

import keras
import numpy as np
from keras import applications, layers

from tools.model_zoo.development_networks import DEVELOPMENT_NETWORKS

type ModelFactory = Callable[[], keras.Model]


def randomize_and_calibrate_weights(model: keras.Model, seed: int = 0) -> None:
    """Randomize biases and scales, then set the BatchNorm statistics from one batch."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name in ("bias", "beta"):
            weight.assign(rng.normal(0, 0.1, weight.shape).astype("float32"))
        elif weight.name == "gamma" or "layer_scale" in weight.path:
            weight.assign(rng.uniform(0.5, 1.0, weight.shape).astype("float32"))
    norms = [
        layer for layer in model._flatten_layers() if isinstance(layer, layers.BatchNormalization)
    ]
    for norm in norms:
        norm.momentum = 0.0
    if norms:
        model(generate_inputs(model, batch_size=4, seed=seed + 1)[0], training=True)


def generate_inputs(model: keras.Model, batch_size: int = 1, seed: int = 0) -> list[np.ndarray]:
    """Return inputs in 0..255 if `model` rescales them, and otherwise in -1..1."""
    rng = np.random.default_rng(seed)
    rescales = any(isinstance(x, (layers.Rescaling, layers.Normalization)) for x in model.layers)
    low, high = (0, 255) if rescales else (-1, 1)
    return [
        rng.uniform(low, high, (batch_size, *x.shape[1:])).astype("float32") for x in model.inputs
    ]


def build_mnist() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 5, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 5, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(1024, activation="relu"),
            layers.Dropout(0.5),
            layers.Dense(10),
        ]
    )


def build_ecg() -> keras.Model:
    """Build a residual 1-D network for a 12-lead electrocardiogram."""
    signal = keras.Input((2048, 12))
    x = layers.Conv1D(32, 15, padding="same", activation="relu")(signal)
    for width in (32, 64, 64, 128):
        skip = layers.MaxPooling1D()(layers.Conv1D(width, 1)(x))
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv1D(width, 7, padding="same")(x)))
        x = layers.BatchNormalization()(layers.Conv1D(width, 7, strides=2, padding="same")(x))
        x = layers.ReLU()(x + skip)
    return keras.Model(signal, layers.Dense(5)(layers.GlobalAveragePooling1D()(x)))


def build_unet() -> keras.Model:
    def apply_block(x, width):
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    x = image = keras.Input((128, 128, 3))
    skips = []
    for width in (32, 64, 128):
        skips.append(apply_block(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = apply_block(x, 256)
    for skip in reversed(skips):
        x = apply_block(layers.Concatenate()([layers.UpSampling2D()(x), skip]), skip.shape[-1])
    return keras.Model(image, layers.Conv2D(1, 1, activation="sigmoid")(x))


def build_crnn() -> keras.Model:
    """Build convolutions followed by bidirectional GRUs, as in text and speech recognition."""
    x = image = keras.Input((128, 32, 1))
    for width in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(width, 3, padding="same", activation="relu")(x))
    x = layers.Dense(64, activation="relu")(layers.Reshape((32, 8 * 64))(x))
    for _ in range(2):
        x = layers.Bidirectional(layers.GRU(128, return_sequences=True))(x)
    return keras.Model(image, layers.Dense(37, activation="softmax")(x))


def build_cifar() -> keras.Model:
    x = image = keras.Input((32, 32, 3))
    for width in (48, 96, 192):
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
            x = layers.BatchNormalization()(x)
        x = layers.MaxPooling2D()(x)
    x = layers.Dense(256, activation="relu")(layers.Flatten()(x))
    return keras.Model(image, layers.Dense(10, activation="softmax")(x))


def build_tcn() -> keras.Model:
    """Build a network of causal, dilated 1-D convolutions."""
    signal = keras.Input((1000, 8))
    x = layers.Conv1D(64, 1)(signal)
    for rate in (1, 2, 4, 8, 16, 32):
        y = layers.Conv1D(64, 3, padding="causal", dilation_rate=rate)(x)
        x = x + layers.Conv1D(64, 1)(layers.ReLU()(layers.BatchNormalization()(y)))
    return keras.Model(signal, layers.Dense(4)(layers.GlobalMaxPooling1D()(x)))


def build_segmenter() -> keras.Model:
    """Build an encoder, and a decoder that upsamples by transposed convolution."""
    x = image = keras.Input((160, 160, 1))
    skips = []
    for width in (24, 48, 96):
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
        skips.append(x)
        x = layers.MaxPooling2D()(x)
    x = layers.Conv2D(192, 3, padding="same", activation="relu")(x)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = layers.Concatenate()([x, skip])
        x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(x)
    return keras.Model(image, layers.Conv2D(3, 1, activation="softmax")(x))


def build_cnn_lstm() -> keras.Model:
    x = signal = keras.Input((400, 40))
    for width in (64, 128):
        x = layers.MaxPooling1D()(layers.Conv1D(width, 5, padding="same", activation="relu")(x))
    x = layers.LSTM(96)(layers.LSTM(96, return_sequences=True)(x))
    return keras.Model(signal, layers.Dense(12, activation="softmax")(x))


def build_residual_network(blocks: int) -> keras.Model:
    """Build a network of `blocks` residual blocks, to measure how a cost grows with depth."""
    image = keras.Input((32, 32, 3))
    x = layers.Conv2D(32, 3, padding="same")(image)
    for _ in range(blocks):
        x = x + layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(32, 3, padding="same")(x)))
    return keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def bind_application(constructor: Callable[..., keras.Model], **options: object) -> ModelFactory:
    return lambda: constructor(weights=None, input_shape=(224, 224, 3), **options)


ZOO: dict[str, ModelFactory] = {
    "mnist": build_mnist,
    "ecg": build_ecg,
    "unet": build_unet,
    "crnn": build_crnn,
    "vgg16": bind_application(applications.VGG16, include_top=False, pooling="avg"),
    "resnet50": bind_application(applications.ResNet50),
    "mobilenet_v2": bind_application(applications.MobileNetV2),
    "mobilenet_v3_small": bind_application(applications.MobileNetV3Small),
    "efficientnet_b0": bind_application(applications.EfficientNetB0),
    "densenet121": bind_application(applications.DenseNet121),
    "convnext_tiny": bind_application(applications.ConvNeXtTiny),
}


# Networks of the same kinds, for the benchmark only: no rewrite is developed on them.
HELD_OUT: dict[str, ModelFactory] = {
    "cifar": build_cifar,
    "tcn": build_tcn,
    "segmenter": build_segmenter,
    "cnn_lstm": build_cnn_lstm,
    "vgg19": bind_application(applications.VGG19, include_top=False, pooling="avg"),
    "resnet50_v2": bind_application(applications.ResNet50V2),
    "mobilenet": bind_application(applications.MobileNet),
    "mobilenet_v3_large": bind_application(applications.MobileNetV3Large),
    "efficientnet_v2_b0": bind_application(applications.EfficientNetV2B0),
    "inception_v3": bind_application(applications.InceptionV3),
}


def build_network(
    name: str, zoo: dict[str, ModelFactory] = ZOO | HELD_OUT | DEVELOPMENT_NETWORKS
) -> tuple[keras.Model, list[np.ndarray]]:
    keras.utils.set_random_seed(0)
    model = zoo[name]()
    randomize_and_calibrate_weights(model)
    return model, generate_inputs(model)
