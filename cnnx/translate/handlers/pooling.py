"""Handlers for pooling, patch extraction, dilation and depth-to-space ops."""

import itertools
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.translate.handlers.shapes import emit_dim, emit_vector
from cnnx.translate.handlers.sliding_window import SlidingWindow, select_spatial
from cnnx.translate.registry import (
    TfNode,
    Untranslatable,
    register_handler,
    require_constant,
    require_dims,
    require_static_shape,
)

_FLOAT = ir.DataType.FLOAT


def _create_window(node: TfNode, *options: ir.Value) -> SlidingWindow:
    constants = [require_constant(option, "window").tolist() for option in options]
    kernel, strides = constants or (node.attr("ksize"), node.attr("strides"))
    if all(np.prod(sizes) == np.prod(select_spatial(node, sizes)) for sizes in (kernel, strides)):
        return SlidingWindow.from_node(node, select_spatial(node, kernel), strides)
    if node.type not in ("MaxPool", "MaxPoolV2") or (kernel[0], strides[0]) != (1, 1):
        raise Untranslatable("pooling over the batch or channel axis is unsupported")
    return SlidingWindow(kernel[1:], strides[1:], [1] * 3, node.attr("padding"), [0] * 6, False)


def _to_float(op: Builder, x: ir.Value) -> ir.Value:
    """Cast an integer `x` to float32 if it has at most 16 bits, and else to float64."""
    assert x.dtype is not None
    if x.dtype.is_floating_point():
        return x
    return op.cast(x, _FLOAT if x.dtype.itemsize <= 2 else ir.DataType.DOUBLE)


@register_handler("MaxPool", "MaxPoolV2", "MaxPool3D")
def translate_max_pool(op: Builder, node: TfNode, x: ir.Value, *options: ir.Value) -> ir.Value:
    window, x = _create_window(node, *options), _to_float(op, x)
    is_maxout = len(window.kernel) == len(require_dims(x)) - 1  # The window spans channels too.
    x = op.Unsqueeze(x, [1]) if is_maxout else window.to_onnx_layout(op, x)
    if (attributes := window.get_attributes(x)) is None:
        x, attributes = window.pad_input(op, x, -np.inf), window.unpadded_attributes
    y = op.MaxPool(x, **attributes)
    return op.cast(op.Squeeze(y, [1]) if is_maxout else window.to_source_layout(op, y), node.dtype)


@register_handler("AvgPool", "AvgPool3D")
def translate_avg_pool(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    window = _create_window(node)
    x = window.to_onnx_layout(op, x)
    if (attributes := window.get_attributes(x)) is not None:
        return window.to_source_layout(op, op.AveragePool(x, **attributes))
    # Padding is excluded from the mean, so divide by the unpadded fraction of each window.
    ones = op.Expand(op.constant(1, x.dtype), emit_vector(op, 1, 1, op.Shape(x, start=2)))
    total, fraction = (
        op.AveragePool(window.pad_input(op, v), **window.unpadded_attributes) for v in (x, ones)
    )
    return window.to_source_layout(op, op.Div(total, fraction))


@register_handler("MaxPoolWithArgmax")
def translate_max_pool_with_argmax(op: Builder, node: TfNode, x: ir.Value) -> list[ir.Value]:
    window = _create_window(node)
    transposed = window.to_onnx_layout(op, x)
    if (attributes := window.get_attributes(transposed)) is None:
        raise Untranslatable("on a dynamic axis, its stride must not exceed its kernel size")
    pooled, index = op.MaxPool(transposed, outputs=2, **attributes)
    # ONNX's indices are in channels-first order, and always include the batch axis.
    pixels, channels = op.Mul(emit_dim(op, x, 1), emit_dim(op, x, 2)), emit_dim(op, x, 3)
    plane, pixel = op.Div(index, pixels), op.Mod(index, pixels)
    if node.attr("include_batch_in_index"):
        pixel = op.Add(pixel, op.Mul(op.Div(plane, channels), pixels))
    index = op.Add(op.Mul(pixel, channels), op.Mod(plane, channels))
    index = op.cast(index, node.get_output_dtype(1))
    return [window.to_source_layout(op, pooled), window.to_source_layout(op, index)]


def _slice_taps(op: Builder, window: SlidingWindow, x: ir.Value, fill: float | None) -> list[Any]:
    """Return a strided slice of `x` for each kernel offset, in row-major order."""
    x = window.pad_input(op, window.to_onnx_layout(op, x), fill)
    taps = []
    for offset in itertools.product(*map(range, window.kernel)):
        starts = np.multiply(offset, window.dilations).tolist()
        ends = [i + 1 - size or INT64_MAX for i, size in zip(starts, window.extents, strict=True)]
        taps.append(op.Slice(x, starts, ends, list(range(2, 2 + len(offset))), window.strides))
    return taps


@register_handler("ExtractImagePatches", "ExtractVolumePatches")
def translate_extract_patches(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    window = SlidingWindow.from_node(node, select_spatial(node, node.attr("ksizes")))
    sizes = [size for size in require_dims(x)[1:] if isinstance(size, int)]
    is_tiling = window.kernel == window.strides == window.extents  # As in a vision transformer.
    is_static_2d = len(sizes) == len(window.kernel) + 1 == 3
    if is_tiling and is_static_2d and not np.mod(sizes[:2], window.kernel).any():
        (height, width, channels), (rows, columns) = sizes, window.kernel
        x = op.Reshape(x, [0, height // rows, rows, width // columns, columns * channels])
        x = op.Transpose(x, perm=[0, 1, 3, 2, 4])
        return op.Reshape(x, [0, 0, 0, rows * columns * channels])
    return window.to_source_layout(op, op.Concat(*_slice_taps(op, window, x, None), axis=1))


@register_handler("Dilation2D")
def translate_dilation_2d(op: Builder, node: TfNode, x: ir.Value, kernel: ir.Value) -> ir.Value:
    *sizes, channels = require_static_shape(kernel, "kernel")
    window = SlidingWindow.from_node(node, sizes)
    x, heights = _to_float(op, x), op.Reshape(_to_float(op, kernel), [-1, channels, 1, 1])
    # For a window of only padding, TensorFlow returns the minimum of the dtype.
    limits: Any = (np.finfo if node.dtype.is_floating_point() else np.iinfo)(node.dtype.numpy())
    taps = enumerate(_slice_taps(op, window, x, -np.inf))
    sums = (op.Add(tap, op.Gather(heights, i)) for i, tap in taps)
    y: Any = reduce(op.Max, sums, float(limits.min))
    return window.to_source_layout(op, op.cast(y, node.dtype))


@register_handler("DepthToSpace", "SpaceToDepth")
def translate_depth_space_op(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    window = SlidingWindow.from_node(node, [1, 1], [1] * 4)
    x = _to_float(op, window.to_onnx_layout(op, x))
    y = op.call(node.type, x, blocksize=node.attr("block_size"))
    return window.to_source_layout(op, op.cast(y, node.dtype))
