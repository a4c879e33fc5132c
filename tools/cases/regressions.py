"""Minimal models for publicly reported conversion problems."""

from functools import partial

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

from tools.cases.builders import (
    BATCH_SIZE,
    IMAGE_SHAPE,
    SEQUENCE_SHAPE,
    VECTOR_SHAPE,
    VOLUME_SHAPE,
    ExportCaseTable,
    build_keras_case,
    chain_layers,
    draw_normal,
    draw_tokens,
)

CASES = ExportCaseTable()


class FunctionLayer(L.Layer):
    """A layer that applies `fn`, a function of raw TensorFlow ops."""

    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def call(self, x):
        return self.fn(x)


def compute_stft_parts(x):
    spectrum = tf.signal.stft(x, 16, 8)
    return tf.concat([tf.math.real(spectrum), tf.math.imag(spectrum)], -1)


def crop_boxes(x):
    n = tf.shape(x)[0]
    return tf.image.crop_and_resize(x, tf.tile([[0.1, 0.2, 0.8, 1.1]], [n, 1]), tf.range(n), (4, 3))


def split_heads(x):
    shape = tf.shape(x)
    return tf.reshape(x, [shape[0], shape[1], 2, 3])


def scatter_rows(x):
    return tf.transpose(
        tf.scatter_nd([[0], [1], [1], [2], [0], [1]], tf.transpose(x), [4, tf.shape(x)[0]])
    )


CASES.add_layers(
    lambda: draw_normal(*IMAGE_SHAPE),
    convnext_depthwise=lambda: chain_layers(
        L.Conv2D(4, 7, padding="same", groups=4), L.LayerNormalization(epsilon=1e-6)
    ),
    resize_area=lambda: FunctionLayer(lambda x: tf.image.resize(x, (3, 2), "area")),
    resize_nearest_down=lambda: FunctionLayer(lambda x: tf.image.resize(x, (6, 3), "nearest")),
    extract_patches=lambda: FunctionLayer(
        lambda x: tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME")
    ),
    maxpool_argmax=lambda: FunctionLayer(lambda x: tf.nn.max_pool_with_argmax(x, 2, 2, "SAME")[1]),
    slice_reversed=lambda: FunctionLayer(lambda x: x[:, 5::-1, ::-2]),
    crop_and_resize=lambda: FunctionLayer(crop_boxes),
    erosion=lambda: FunctionLayer(
        lambda x: tf.nn.erosion2d(x, tf.zeros((3, 3, 4)), [1] * 4, "SAME", "NHWC", [1] * 4)
    ),
    pixel_shuffle=lambda: chain_layers(
        L.Conv2D(8, 1), FunctionLayer(lambda x: tf.nn.depth_to_space(x, 2))
    ),
    transpose_conv_bias=lambda: L.Conv2DTranspose(3, 2, 2),
)
CASES.add_layers(
    lambda: draw_normal(*VECTOR_SHAPE),
    where_hides_nan=lambda: FunctionLayer(lambda x: tf.where(x > 0, tf.sqrt(x), 0.0)),
    scatter_duplicates=lambda: FunctionLayer(scatter_rows),
)
CASES.add_layers(lambda: draw_normal(48), stft_real_imag=lambda: FunctionLayer(compute_stft_parts))
CASES.add_layers(
    lambda: draw_tokens() + 1, integer_ceil_divide=lambda: FunctionLayer(lambda x: -(-x // 4))
)
CASES.add_layers(
    lambda: draw_tokens()[:, ::-1].copy(),
    masked_lstm_left_padded=lambda: chain_layers(
        L.Embedding(10, 4, mask_zero=True), L.LSTM(3, return_sequences=True)
    ),
)
CASES.add_layers(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    shape=(None, 4),
    dynamic_head_split=lambda: chain_layers(L.Dense(6), FunctionLayer(split_heads)),
)
CASES.add_layers(
    lambda: draw_normal(*VOLUME_SHAPE),
    batchnorm_forced_training=lambda: chain_layers(
        L.Conv3D(2, 2), partial(L.BatchNormalization(), training=True)
    ),
)


@CASES.register_case
def build_tile_concat_conv():
    def apply_layers(column, image):
        return L.Conv2D(2, 1)(
            keras.ops.concatenate([keras.ops.tile(column, (1, 1, 5, 1)), image], -1)
        )

    return build_keras_case(apply_layers, draw_normal(4, 1, 2), draw_normal(4, 5, 3))


@CASES.register_case
def build_combined_nms():
    corner = np.random.uniform(0, 0.5, (BATCH_SIZE, 8, 1, 2))
    boxes = np.concatenate([corner, corner + 0.4], -1).astype("float32")
    scores = np.random.uniform(size=(BATCH_SIZE, 8, 2)).astype("float32")
    suppress = FunctionLayer(
        lambda xs: tuple(tf.image.combined_non_max_suppression(*xs, 3, 5, 0.4, 0.3))
    )
    return build_keras_case(lambda *xs: suppress(list(xs)), boxes, scores)


@CASES.register_case
def build_named_outputs():
    """Build outputs whose names and order (large, small, medium) the export must preserve."""
    heads = {"large": 1, "small": 4, "medium": 2}
    return build_keras_case(
        lambda x: [L.Conv2D(2, 1, step, name=name)(x) for name, step in heads.items()],
        draw_normal(*IMAGE_SHAPE),
    )
