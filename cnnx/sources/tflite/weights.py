"""Emit a TFLite constant in its stored width, followed by the ops that decode it.

A runtime folds those ops when it loads the file, so its kernels see ordinary constants.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from cnnx.quantization_parameters import QuantizationParameters
from cnnx.sources.native_nodes import create_native_node
from cnnx.sources.tflite.flatbuffer_model import TfliteTensor

_PACKED_ROW_COUNT = 16


def emit_real_weights(values: np.ndarray, tensor: TfliteTensor) -> tf.Tensor:
    """Return the constant `values` of `tensor`, in float32 if it is quantized or float16."""
    if (block_scales := tensor.block_scales) is not None:
        integers, offset = _emit_integers(values.reshape(block_scales.size, -1), tensor)
        scales = tf.cast(tf.constant(block_scales.reshape(-1, 1)), tf.float32)
        return tf.reshape((tf.cast(integers, tf.float32) - offset) * scales, values.shape)
    if (params := tensor.quantization) is None:
        constant = tf.constant(values)
        return tf.cast(constant, tf.float32) if values.dtype == np.float16 else constant
    if values.itemsize > 2:  # A bias.
        return tf.constant(params.to_real(values).astype("float32"))
    integers, offset = _emit_integers(values, tensor)
    shape = [
        -1 if axis == params.axis else 1 for axis in range(values.ndim * bool(params.scale.ndim))
    ]
    zero_point = (params.zero_point.astype("float32") + offset).reshape(shape)
    real = tf.cast(integers, tf.float32)
    return (real - zero_point if zero_point.any() else real) * params.scale.reshape(shape)


def emit_quantized_weights(
    values: np.ndarray, tensor: TfliteTensor, order: Sequence[int]
) -> tuple[tf.Tensor, QuantizationParameters]:
    """Return the operands of a DequantizeLinear for `values` transposed by `order`."""
    assert tensor.quantization is not None
    params, values = tensor.quantization, values.transpose(order)
    params = replace(params, axis=order.index(params.axis) if params.scale.ndim else 0)
    if tensor.bit_count >= 8:
        return tf.constant(to_uint8(values)), replace(
            params, zero_point=to_uint8(params.zero_point)
        )
    integers, offset = _emit_integers(values, tensor)
    return integers, replace(params, zero_point=np.asarray(params.zero_point + offset, "uint8"))


def to_uint8(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.astype("int16") + 128, "uint8") if array.dtype == np.int8 else array


def _emit_integers(values: np.ndarray, tensor: TfliteTensor) -> tuple[tf.Tensor, int]:
    """Return `values` plus an offset, and that offset. Opset 18 has no 4-bit dtype to use."""
    if (bit_count := tensor.bit_count) >= 8:
        return tf.constant(values), 0
    offset = 1 << (bit_count - 1) if values.dtype.kind == "i" else 0
    shifts = np.arange(0, 8, bit_count, dtype="uint8").reshape(-1, 1, 1)
    unsigned = (values + offset).astype("uint8").reshape(-1)
    padded = np.pad(unsigned, (0, -values.size % (shifts.size * _PACKED_ROW_COUNT)))
    planes = padded.reshape(shifts.size, _PACKED_ROW_COUNT, -1)
    top_shift = np.uint8(8 - bit_count)
    x = tf.constant(np.bitwise_or.reduce(planes << (top_shift - shifts)))
    for shift, direction in ((shifts, "LEFT"), (top_shift, "RIGHT")):
        operands = [x, tf.constant(shift)]
        x = create_native_node("BitShift", operands, tf.uint8, planes.shape, direction=direction)
    return tf.reshape(tf.reshape(x, [-1])[: values.size], values.shape), offset
