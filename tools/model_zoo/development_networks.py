"""Networks with common layers that the zoo lacks. The passes were developed on them."""

import keras
from keras import layers


def _apply_conv_block(x, width, kernel=3, strides=1):
    x = layers.Conv2D(width, kernel, strides, "same", use_bias=False)(x)
    return layers.ReLU()(layers.BatchNormalization()(x))


def build_autoencoder() -> keras.Model:
    x = image = keras.Input((128, 128, 3))
    for width in (32, 64, 128):
        x = layers.Conv2D(width, 3, 2, "same", activation="relu")(x)
    for width in (128, 64, 32):
        x = layers.Conv2DTranspose(width, 3, 2, "same", activation="relu")(x)
    return keras.Model(image, layers.Conv2D(3, 3, padding="same", activation="sigmoid")(x))


def build_restorer() -> keras.Model:
    """Build residual blocks with PReLU and a large last kernel, as in super-resolution."""

    def apply_block(x, kernel):
        x = layers.Conv2D(32, kernel, padding="same")(x)
        return layers.PReLU("random_uniform", shared_axes=[1, 2])(x)

    image = keras.Input((64, 64, 3))
    x = apply_block(image, 9)
    for _ in range(3):
        x = x + layers.Conv2D(32, 3, padding="same")(apply_block(x, 3))
    return keras.Model(image, layers.Conv2D(3, 9, padding="same", activation="tanh")(x))


def build_bilinear_unet() -> keras.Model:
    x = image = keras.Input((96, 96, 3))
    skips = []
    for width in (32, 64, 128):
        skips.append(_apply_conv_block(_apply_conv_block(x, width), width))
        x = layers.MaxPooling2D()(skips[-1])
    x = _apply_conv_block(x, 256)
    for skip in reversed(skips):
        x = layers.Concatenate()([skip, layers.UpSampling2D(interpolation="bilinear")(x)])
        x = _apply_conv_block(_apply_conv_block(x, skip.shape[-1]), skip.shape[-1])
    return keras.Model(image, layers.Conv2D(4, 1, activation="softmax")(x))


def build_signal_unet() -> keras.Model:
    x = signal = keras.Input((2048, 2))
    skips = []
    for width in (16, 32, 64):
        skips.append(layers.Conv1D(width, 9, padding="same", activation="relu")(x))
        x = layers.MaxPooling1D()(skips[-1])
    for skip in reversed(skips):
        x = layers.Concatenate()([layers.UpSampling1D()(x), skip])
        x = layers.Conv1D(skip.shape[-1], 9, padding="same", activation="relu")(x)
    return keras.Model(signal, layers.Conv1D(1, 1)(x))


def build_shufflenet() -> keras.Model:
    def apply_depthwise(x, strides):
        return layers.BatchNormalization()(layers.DepthwiseConv2D(3, strides, "same")(x))

    image = keras.Input((224, 224, 3))
    x = layers.MaxPooling2D(3, 2, "same")(_apply_conv_block(image, 24, 3, 2))
    for half in (58, 116, 232):
        for strides in (2, 1, 1):
            a, b = (
                (_apply_conv_block(apply_depthwise(x, 2), half, 1), x)
                if strides == 2
                else keras.ops.split(x, 2, -1)
            )
            x = layers.Concatenate()(
                [
                    a,
                    _apply_conv_block(
                        apply_depthwise(_apply_conv_block(b, half, 1), strides), half, 1
                    ),
                ]
            )
            swapped = layers.Permute((1, 2, 4, 3))(layers.Reshape((*x.shape[1:3], 2, half))(x))
            x = layers.Reshape(x.shape[1:])(swapped)
    return keras.Model(
        image, layers.Dense(10)(layers.GlobalAveragePooling2D()(_apply_conv_block(x, 1024, 1)))
    )


def build_forecaster() -> keras.Model:
    """Build a causal network that reads only its last time step."""
    series = keras.Input((720, 10))
    x = layers.Conv1D(48, 1)(series)
    for rate in (1, 2, 4, 8, 16, 32, 64):
        y = x
        for _ in range(2):
            y = layers.Conv1D(48, 3, padding="causal", dilation_rate=rate, activation="relu")(y)
        x = layers.ReLU()(x + y)
    return keras.Model(series, layers.Dense(24)(x[:, -1]))


def build_wavenet() -> keras.Model:
    signal = keras.Input((4096, 1))
    x, skips = layers.Conv1D(32, 2, padding="causal")(signal), []
    for rate in [2**power for power in range(10)] * 2:
        tanh, gate = (
            layers.Conv1D(32, 2, padding="causal", dilation_rate=rate, activation=activation)(x)
            for activation in ("tanh", "sigmoid")
        )
        gated = tanh * gate
        skips.append(layers.Conv1D(32, 1)(gated))
        x = x + layers.Conv1D(32, 1)(gated)
    return keras.Model(signal, layers.Conv1D(8, 1)(layers.ReLU()(layers.Add()(skips))))


def build_darknet() -> keras.Model:
    """Build the backbone of YOLOv4: residual blocks with Mish, and spatial pyramid pooling."""

    def apply_conv(x, width, kernel=3, strides=1):
        x = layers.Conv2D(width, kernel, strides, "same", use_bias=False)(x)
        return layers.Activation("mish")(layers.BatchNormalization()(x))

    x = image = keras.Input((224, 224, 3))
    for width in (32, 64, 128, 256):
        x = apply_conv(x, width, strides=2)
        x = x + apply_conv(apply_conv(x, width // 2, 1), width)
    pools = [layers.MaxPooling2D(size, 1, "same")(x) for size in (5, 9, 13)]
    x = apply_conv(layers.Concatenate()([x, *pools]), 256, 1)
    return keras.Model(image, layers.Conv2D(75, 1)(x))


def build_resnext() -> keras.Model:
    """Build two stages of the ResNeXt 8x4d for CIFAR, whose first has groups of four channels."""
    image = keras.Input((32, 32, 3))
    x = _apply_conv_block(image, 64)
    for width, strides in ((32, 1), (32, 1), (32, 1), (64, 2), (64, 1)):
        y = layers.Conv2D(width, 3, strides, "same", groups=8)(_apply_conv_block(x, width, 1))
        y = layers.Conv2D(2 * width, 1)(layers.ReLU()(layers.BatchNormalization()(y)))
        skip = x if strides == 1 else layers.Conv2D(2 * width, 1, strides)(x)
        x = layers.ReLU()(skip + layers.BatchNormalization()(y))
    return keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def build_se_mobilenet() -> keras.Model:
    """Build inverted residual blocks whose squeeze-and-excitation uses Dense layers."""
    image = keras.Input((96, 96, 3))
    x = _apply_conv_block(image, 16, 3, 2)
    for width, strides in ((32, 2), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1)):
        y = layers.DepthwiseConv2D(3, strides, "same")(_apply_conv_block(x, 4 * width, 1))
        y = layers.ReLU()(layers.BatchNormalization()(y))
        scale = layers.Dense(width, "relu")(layers.GlobalAveragePooling2D()(y))
        scale = layers.Reshape((1, 1, 4 * width))(layers.Dense(4 * width, "sigmoid")(scale))
        y = layers.BatchNormalization()(layers.Conv2D(width, 1)(y * scale))
        x = x + y if strides == 1 else y
    return keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def build_transformer() -> keras.Model:
    """Build a post-norm Transformer encoder for a multivariate time series."""
    series = keras.Input((128, 16))
    x = layers.Dense(128)(series)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    return keras.Model(series, layers.Dense(5)(layers.GlobalAveragePooling1D()(x)))


def build_audio_tagger() -> keras.Model:
    """Build a music tagging network on a spectrogram, with ELU before each pool."""
    x = spectrogram = keras.Input((96, 256, 1))
    for width, pool_size in ((32, (2, 4)), (64, (2, 4)), (64, (4, 4)), (128, (3, 4))):
        x = layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x))
        x = layers.MaxPooling2D(pool_size)(layers.ELU()(x))
    return keras.Model(spectrogram, layers.Dense(50, "sigmoid")(layers.Flatten()(x)))


def build_diffusion_unet() -> keras.Model:
    """Build a small denoising U-Net, with GroupNormalization and swish in residual blocks."""

    def apply_block(x, width):
        y = x
        for _ in range(2):
            y = layers.Activation("swish")(layers.GroupNormalization(8)(y))
            y = layers.Conv2D(width, 3, padding="same")(y)
        return y + layers.Conv2D(width, 1)(x)

    image = keras.Input((32, 32, 3))
    skip = apply_block(layers.Conv2D(32, 3, padding="same")(image), 32)
    x = apply_block(apply_block(layers.AveragePooling2D(2)(skip), 64), 64)
    x = apply_block(layers.Concatenate()([layers.UpSampling2D()(x), skip]), 32)
    return keras.Model(image, layers.Conv2DTranspose(3, 3, padding="same")(x))


def build_yolov8() -> keras.Model:
    """Build the backbone of YOLOv8n, whose C2f blocks split a Conv's channels."""

    def apply_conv(x, width, kernel=3, strides=1):
        x = layers.Conv2D(width, kernel, strides, "same", use_bias=False)(x)
        return layers.Activation("silu")(layers.BatchNormalization()(x))

    image = keras.Input((320, 320, 3))
    x = apply_conv(image, 16, strides=2)
    for width in (32, 64, 128, 256):
        a, b = keras.ops.split(apply_conv(apply_conv(x, width, strides=2), width, 1), 2, -1)
        c = b + apply_conv(apply_conv(b, width // 2), width // 2)
        x = apply_conv(layers.Concatenate()([a, b, c]), width, 1)
    return keras.Model(image, x)


def build_style_transfer() -> keras.Model:
    """Build a generator with instance normalization, and 1x1 Convs after bilinear upsampling."""

    def normalize(x):
        mean, variance = keras.ops.moments(x, [1, 2], keepdims=True)
        return layers.ReLU()((x - mean) * keras.ops.rsqrt(variance + 1e-5))

    x = image = keras.Input((128, 128, 3))
    for width, strides in ((32, 1), (64, 2), (128, 2), (128, 1)):
        x = normalize(layers.Conv2D(width, 3, strides, "same")(x))
    for width in (64, 32):
        x = normalize(layers.Conv2D(width, 1)(layers.UpSampling2D(interpolation="bilinear")(x)))
    return keras.Model(image, layers.Conv2D(3, 3, padding="same", activation="tanh")(x))


def build_keyword_spotter() -> keras.Model:
    """Build unpadded Convs on a spectrogram, each with a clipped ReLU and then a BatchNorm."""
    x = spectrogram = keras.Input((98, 40, 1))
    for width, strides in ((32, 1), (32, 2), (64, 1), (64, 2)):
        x = keras.ops.minimum(layers.Conv2D(width, 3, strides, activation="relu")(x), 20)
        x = layers.BatchNormalization()(x)
    return keras.Model(spectrogram, layers.Dense(12)(layers.GlobalAveragePooling2D()(x)))


DEVELOPMENT_NETWORKS = {
    name.removeprefix("build_"): f for name, f in globals().items() if name.startswith("build_")
}
