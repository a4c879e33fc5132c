"""A first Conv reads a channels-last input directly, without a Transpose.

(N, H, W, C) is also one channel of width W C. Multiplying the Conv's kernel width, horizontal
stride and padding by C gives the same multiplications. Otherwise onnxruntime would pad a partial
channel block, or fall back to its slow Conv.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attribute, get_dims, get_input, get_producer, get_rank
from cnnx.passes.matchers.arithmetic import match_affine, to_channel_vector
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import Rule

# With more channels, padding is negligible, and the rewrite is faster only than the fallback Conv.
_MAX_CHANNELS = 32
_MIN_FILTERS = 33  # The smallest count at which several threads can share a sequence's one row.
# Up to these sizes, the original Conv is equally fast, and easier to read.
_SMALL_CHANNELS, _SMALL_AREA = 4, 1024


def _fold_input_transpose(op: Builder, node: ir.Node, block_size: int) -> ir.Value | None:
    conv = Conv.from_node(node)
    if conv is None or len(conv.kernel) != 2 or {conv.group, conv.dilations[1]} != {1}:
        return None
    channels = conv.weights.shape[1]
    nchw, nchw_shift = _split_shift(conv.x, 1, channels)
    transpose = get_producer(nchw, "Transpose")
    if transpose is None or list(get_attribute(transpose, "perm", ())) != [0, 3, 1, 2]:
        return None
    sizes = [size for size in (get_dims(nchw) or ())[2:] if isinstance(size, int)]
    if len(sizes) != 2 or not _is_profitable(conv, sizes[0] * sizes[1], block_size):
        return None
    nhwc = get_input(transpose, 0)
    unsqueeze = get_producer(nhwc, "Unsqueeze")
    if unsqueeze and (get_dims(get_input(unsqueeze, 0)) or ())[1:] == (sizes[1], channels):
        nhwc = get_input(unsqueeze, 0)  # The input is a 1-D sequence.
    nhwc, nhwc_shift = _split_shift(nhwc, -1, channels)
    (height, width), shift = sizes, nhwc_shift + nchw_shift
    rows = op.Reshape(nhwc, [0, 1, height, width * channels])
    if shift.any():
        rows = op.Add(rows, shift[0] if (shift == shift[0]).all() else np.tile(shift, width))
    weights = np.moveaxis(conv.weights, 1, 3).reshape(len(conv.weights), 1, conv.kernel[0], -1)
    strides = np.multiply(conv.strides, [1, channels])
    pads = np.multiply(conv.pads, [1, channels] * 2)
    return conv.apply(op, rows, weights, strides=strides, pads=pads)


def _is_profitable(conv: Conv, area: int, block_size: int) -> bool:
    filters, channels = conv.weights.shape[:2]
    if channels <= _SMALL_CHANNELS:
        return area > _SMALL_AREA
    if channels <= _MAX_CHANNELS:
        return channels % block_size != 0
    return channels % 4 != 0 and filters >= _MIN_FILTERS


def _split_shift(value: ir.Value, axis: int, channels: int) -> tuple[ir.Value, np.ndarray]:
    """Return (x, shift) such that `value` = x + shift, for a constant per-channel shift."""
    add = get_producer(value, "Add")
    step = match_affine(add) if add else None
    if step and get_dims(step.base) == get_dims(value):
        shift = to_channel_vector(step.shift, get_rank(value) or 0, axis, channels)
        if shift is not None:
            return step.base, shift
    return value, np.zeros(channels)


def create_rule(block_size: int) -> Rule:
    return Rule(("Conv",), partial(_fold_input_transpose, block_size=block_size))
