"""Import the TFLite convolution, pooling and fully connected operators."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

from cnnx.errors import CnnxError
from cnnx.sources.native_nodes import create_native_node
from cnnx.sources.signature_overrides import TO_NCHW, TO_NHWC
from cnnx.sources.tflite.flatbuffer_model import get_enum_names
from cnnx.sources.tflite.operator_context import OperatorContext

_PADDINGS = get_enum_names(schema.Padding)


def import_conv_2d(op: OperatorContext, is_depthwise: bool = False) -> tf.Tensor:
    x, strides, padding = op[0], _get_strides(op), _get_padding(op)
    dilations = [op.get_option("dilationHFactor"), op.get_option("dilationWFactor")]
    if op.has_8bit_output:
        kernel = op.get_weights(1, (3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2))
        return _import_quantized_conv(op, x, kernel, dilations)
    if is_depthwise:
        kernel = op[1]
        kernel = tf.reshape(kernel, [*kernel.shape[1:3], x.shape[-1], -1])
        attributes = {"strides": [1, *strides, 1], "dilations": [1, *dilations, 1]}
        y = tf.raw_ops.DepthwiseConv2dNative(input=x, filter=kernel, padding=padding, **attributes)
    else:
        kernel = op.get_weights(1, (1, 2, 3, 0))
        y = tf.nn.conv2d(x, kernel, strides, padding, dilations=dilations)
    return _add_bias(y, op, 2)


def _import_quantized_conv(op: OperatorContext, x: Any, kernel: Any, dilations: list[int]) -> Any:
    """Emit one Conv node that includes the bias, so that onnxruntime uses an integer kernel."""
    filters, depth, *window = kernel.shape
    is_same, strides = _get_padding(op) == "SAME", _get_strides(op)
    sizes, before, after = [], [], []
    for size, width, stride, dilation in zip(x.shape[1:3], window, strides, dilations, strict=True):
        extent = (width - 1) * dilation + 1
        count = size and -(-(size if is_same else size - extent + 1) // stride)
        # If `size` is dynamic, this padding is only valid for a stride of 1.
        total = max((count - 1) * stride + extent - size, 0) if size else (extent - 1) * is_same
        sizes.append(count)
        before.append(total // 2)
        after.append(total - total // 2)
    has_dynamic_padding = is_same and None in sizes and strides != [1, 1]
    pads = {"auto_pad": "SAME_UPPER"} if has_dynamic_padding else {"pads": before + after}
    attributes = {"kernel_shape": window, "strides": strides, "dilations": dilations}
    attributes["group"] = x.shape[-1] // depth
    operands = [tf.transpose(x, TO_NCHW), kernel, *([op[2]] if op.has_input(2) else [])]
    shape = [x.shape[0], filters, *sizes]
    y = create_native_node("Conv", operands, tf.float32, shape, **attributes, **pads)
    return tf.transpose(y, TO_NHWC)


def import_conv_3d(op: OperatorContext) -> tf.Tensor:
    strides = [1, op.get_option("strideD"), *_get_strides(op), 1]
    dilations = [1, *(op.get_option(f"dilation{axis}Factor") for axis in "DHW"), 1]
    y = tf.nn.conv3d(op[0], op[1], strides, _get_padding(op), dilations=dilations)
    return _add_bias(y, op, 2)


def import_transpose_conv_3d(op: OperatorContext) -> tf.Tensor:
    strides = [1, op.get_option("strideD"), *_get_strides(op), 1]
    dilations = [1, *(op.get_option(f"dilation{axis}Factor") for axis in "DHW"), 1]
    y = tf.nn.conv3d_transpose(op[2], op[1], op[0], strides, _get_padding(op), dilations=dilations)
    return _add_bias(y, op, 3)


def import_transpose_conv(op: OperatorContext) -> tf.Tensor:
    kernel = op.get_weights(1, (1, 2, 0, 3))
    y = tf.nn.conv2d_transpose(op[2], kernel, op[0], _get_strides(op), _get_padding(op))
    return _add_bias(y, op, 3)


def import_fully_connected(op: OperatorContext) -> tf.Tensor:
    if op.get_option("weightsFormat", 0):
        raise CnnxError(f"{op.output.name!r} has shuffled weights. Export the source model.")
    x, kernel = op[0], op.get_weights(1, (1, 0))
    depth, units = kernel.shape
    keeps_rank = op.get_option("keepNumDims", False)
    is_matrix = x.shape.rank == 2 and x.shape[1] == depth
    if not op.has_8bit_output:
        rows = x if keeps_rank or is_matrix else tf.reshape(x, [-1, depth])
        return _add_bias(tf.matmul(rows, kernel), op, 2)
    rows = x if is_matrix else tf.reshape(x, [-1, depth])
    operands = [rows, kernel, *([op[2]] if op.has_input(2) else [])]
    y = create_native_node("Gemm", operands, tf.float32, [rows.shape[0], units])
    if keeps_rank and not is_matrix:
        return tf.reshape(y, tf.concat([tf.shape(x)[:-1], [units]], 0))
    return y


def import_pool(function: Callable[..., Any], op: OperatorContext) -> tf.Tensor:
    window = [op.get_option("filterHeight"), op.get_option("filterWidth")]
    return function(op[0], window, _get_strides(op), _get_padding(op))


def import_l2_pool(op: OperatorContext) -> tf.Tensor:
    return tf.sqrt(import_pool(lambda x, *window: tf.nn.avg_pool2d(tf.square(x), *window), op))


def _add_bias(y: tf.Tensor, op: OperatorContext, index: int) -> tf.Tensor:
    return tf.nn.bias_add(y, op[index]) if op.has_input(index) else y


def _get_strides(op: OperatorContext) -> list[int]:
    return [op.get_option("strideH"), op.get_option("strideW")]


def _get_padding(op: OperatorContext) -> str:
    return _PADDINGS[op.get_option("padding")]
