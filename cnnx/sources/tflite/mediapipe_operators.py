"""Import MediaPipe's custom operators. Their options are the bytes of LiteRT's C structs."""

import struct
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from cnnx.sources.tflite.flatbuffer_model import CUSTOM_PREFIX, TfliteOperator
from cnnx.sources.tflite.operator_context import OperatorContext

_SAME, _VALID = 1, 2  # The values of TfLitePadding, which is the first field of each struct.


def _import_transpose_conv(op: OperatorContext) -> tf.Tensor:
    padding, stride_width, stride_height = struct.unpack_from("<3i", op.custom_options)
    x, kernel, strides = op[0], op.get_weights(1, (1, 2, 0, 3)), (stride_height, stride_width)
    batch_size, *sizes, _ = _get_sizes(x)
    sizes = [
        size * stride if padding == _SAME else (size - 1) * stride + width
        for size, stride, width in zip(sizes, strides, kernel.shape[:2], strict=True)
    ]
    shape, mode = [batch_size, *sizes, kernel.shape[2]], "SAME" if padding == _SAME else "VALID"
    return tf.nn.bias_add(tf.nn.conv2d_transpose(x, kernel, shape, strides, mode), op[2])


def _import_max_pool_with_argmax(op: OperatorContext) -> list[tf.Tensor]:
    """Return the maxima and, as floats, their row-major indices within the window."""
    x, (height, width) = op[0], _get_window(op)
    is_same = struct.unpack_from("<i", op.custom_options) == (_SAME,)
    extra = [-size % step for size, step in zip(_get_sizes(x)[1:3], (height, width), strict=True)]
    padding = [[0, 0], *([count // 2, count - count // 2] for count in extra), [0, 0]]
    x = tf.pad(x, padding, constant_values=-float("inf")) if is_same else x
    # Of equal maxima, XNNPACK selects the first in column-major order.
    positions = [(row, column) for column in range(width) for row in range(height)]
    maxima = tf.nn.max_pool2d(x, (height, width), (height, width), "VALID")
    indices = tf.zeros_like(maxima)
    for row, column in reversed(positions):
        rows, columns = (
            slice(row, row + 1 - height or None),
            slice(column, column + 1 - width or None),
        )
        is_maximum = x[:, rows, columns][:, ::height, ::width] >= maxima
        indices = tf.where(is_maximum, float(row * width + column), indices)
    return [maxima, indices]


def _import_max_unpool(op: OperatorContext) -> tf.Tensor:
    (x, indices), (height, width) = op, _get_window(op)
    batch_size, row_count, column_count, channel_count = _get_sizes(x)
    positions = tf.reshape(tf.range(height * width, dtype=tf.float32), [height, 1, width, 1])
    x, indices = (tensor[:, :, None, :, None] for tensor in (x, indices))
    windows = tf.where(tf.equal(indices, positions), x, 0)
    shape = [batch_size, row_count * height, column_count * width, channel_count]
    return tf.reshape(windows, shape)


def remove_unpooling_padding(operator: TfliteOperator) -> None:
    """XNNPACK rejects SAME padding for an unpooling, although it pads nothing."""
    if operator.op_type == CUSTOM_PREFIX + "MaxUnpooling2D":
        options = bytes(operator.raw.customOptions)
        operator.raw.customOptions = list(struct.pack("<i", _VALID) + options[4:])


def _get_window(op: OperatorContext) -> tuple[int, int]:
    _, stride_width, stride_height, width, height = struct.unpack_from("<5i", op.custom_options)
    strides, window = (stride_height, stride_width), (height, width)
    if strides != window or not 0 < height * width <= 1024:
        raise ValueError(f"its window {window} must be small, and equal its strides {strides}")
    return window


def _get_sizes(x: tf.Tensor) -> list[Any]:
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


# LiteRT runs these operators only in its XNNPACK delegate.
MEDIAPIPE_IMPORTERS: dict[str, Callable[[OperatorContext], Any]] = {
    "Convolution2DTransposeBias": _import_transpose_conv,
    "MaxPoolingWithArgmax2D": _import_max_pool_with_argmax,
    "MaxUnpooling2D": _import_max_unpool,
}
