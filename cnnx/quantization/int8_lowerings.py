"""Lower ops on uint8 tensors to equivalent subgraphs that have faster onnxruntime kernels.

The integer kernels are channels-last, so these Transposes cancel those that onnxruntime inserts.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import get_nearest_scales, move_channels_first, move_channels_last
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.values import get_attribute, get_attributes, get_dims, get_input, get_rank
from cnnx.quantization.parameter_selection import Int8Weights, Uint8Parameters

# The direct convolution kernel reads and writes channels in blocks of these sizes.
_INPUT_BLOCK_SIZE, _OUTPUT_BLOCK_SIZE = 4, 64


def _reshape_width(op: Builder, x: ir.Value, width: int, channel_count: int) -> ir.Value:
    """Reshape the last two axes of `x`, in channels-last order, to (`width`, `channel_count`)."""
    shape = [0] * ((get_rank(x) or 0) - 2) + [width, channel_count]
    return move_channels_first(op, op.Reshape(move_channels_last(op, x), shape))


def lower_swish(
    op: Builder, x: ir.Value, input_qparams: Uint8Parameters, output_qparams: Uint8Parameters
) -> ir.Value:
    """Compute x * Sigmoid(x) with the fused float kernel, which is faster than integer kernels."""
    x = move_channels_last(op, x)
    # Flatten copies nothing. It stops onnxruntime from duplicating the DequantizeLinear for each
    # consumer, which would prevent the fusion.
    y = op.Flatten(op.DequantizeLinear(x, *input_qparams))
    y = op.QuantizeLinear(op.Mul(y, op.Sigmoid(y)), *output_qparams)
    sizes = [size for size in (get_dims(x) or ())[1:] if isinstance(size, int)]
    y = op.Reshape(y, [0, *sizes] if len(sizes) + 1 == get_rank(x) else op.Shape(x))
    refine_shape(y, get_dims(x))
    return move_channels_first(op, y)


def lower_upsampling(op: Builder, resize: ir.Node, x: ir.Value) -> ir.Value | None:
    """Lower a nearest Resize, which copies single bytes, to Gathers of entire pixels and rows."""
    factors = get_nearest_scales(resize) if resize.op_type == "Resize" else None
    sizes = [size for size in (get_dims(x) or ())[2:] if isinstance(size, int)]
    if not factors or factors[:2] != [1, 1] or len(sizes) != len(factors) - 2:
        return None
    x = move_channels_last(op, x)
    for axis, (size, factor) in reversed(list(enumerate(zip(sizes, factors[2:], strict=True), 1))):
        if factor > 1:
            x = op.Gather(x, np.arange(size * factor) // factor, axis=axis)
    return move_channels_first(op, x)


class PackedStemConv(NamedTuple):
    """A Conv with one to three input channels, rewritten as a Conv on groups of adjacent pixels.

    A group's channel count is a multiple of `_INPUT_BLOCK_SIZE`, and each window computes all
    outputs that start in its group. The added zero weights cost less than the copies they avoid.
    """

    node: ir.Node
    group_size: int  # The number of input pixels per group.
    channel_count: int
    filter_count: int
    input_width: int
    output_width: int

    @classmethod
    def from_node(cls, node: ir.Node) -> PackedStemConv | None:
        filters, channels = map(int, (get_dims(get_input(node, 1)) or ())[:2])
        width = (get_dims(get_input(node, 0)) or ("",))[-1]
        output_width = (get_dims(node.outputs[0]) or ("",))[-1]
        if channels >= _INPUT_BLOCK_SIZE or get_attribute(node, "group", 1) != 1:
            return None
        if not isinstance(width, int) or not isinstance(output_width, int):
            return None
        stride = get_attribute(node, "strides", [1])[-1]
        group = math.lcm(stride, _INPUT_BLOCK_SIZE // math.gcd(_INPUT_BLOCK_SIZE, channels))
        if width % group or get_attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            return None
        while group // stride * filters <= _OUTPUT_BLOCK_SIZE // 2 and width % (2 * group) == 0:
            group *= 2
        return cls(node, group, channels, filters, width, output_width)

    def pack_input(self, op: Builder, x: ir.Value) -> ir.Value:
        group_count = self.input_width // self.group_size
        return _reshape_width(op, x, group_count, self.group_size * self.channel_count)

    def pack_weights(self, weights: Int8Weights) -> tuple[Int8Weights, dict[str, Any]]:
        """Return the weights and the attributes of the packed Conv."""
        filters, channels, *outer_kernel, taps = weights.values.shape
        rank, group = len(outer_kernel) + 1, self.group_size
        *strides, stride = get_attribute(self.node, "strides", [1] * rank)
        *dilations, dilation = get_attribute(self.node, "dilations", [1] * rank)
        pads, phases = list(get_attribute(self.node, "pads", [0] * 2 * rank)), group // stride
        starts = stride * np.arange(phases) - pads[rank - 1]
        blocks, offsets = np.divmod(starts[:, None] + dilation * np.arange(taps), group)
        first, last = blocks.min(), blocks.max()
        kernel_shape = (*outer_kernel, int(last - first + 1))
        values = np.zeros((phases, filters, group, channels, *kernel_shape), "int8")
        for (phase, tap), block in np.ndenumerate(blocks - first):
            values[phase, :, offsets[phase, tap], ..., block] = weights.values[..., tap]
        values = values.reshape(phases * filters, group * channels, *kernel_shape)
        window_count = math.ceil(self.output_width / phases)
        pads[rank - 1], pads[-1] = -first, max(window_count + last - self.input_width // group, 0)
        attributes = {"pads": pads, "strides": [*strides, 1], "dilations": [*dilations, 1]}
        packed = Int8Weights(values, np.tile(weights.scales, phases), np.tile(weights.bias, phases))
        return packed, attributes | {"kernel_shape": kernel_shape}

    def unpack_output(self, op: Builder, packed: ir.Value) -> ir.Value:
        shape = get_dims(packed) or ()
        width = int(shape[-1]) * int(shape[1]) // self.filter_count
        y = _reshape_width(op, packed, width, self.filter_count)
        return y if width == self.output_width else op.Slice(y, [0], [self.output_width], [-1])


def lower_average_pool(pool: ir.Node, max_weight: int) -> tuple[Int8Weights, dict[str, Any]] | None:
    """Return an equivalent depthwise Conv's weights and attributes, if the divisor is constant."""
    attributes, channels = get_attributes(pool), (get_dims(get_input(pool, 0)) or ("", ""))[1]
    is_padded = any(attributes.get("pads", ())) or "SAME" in attributes.get("auto_pad", "")
    if (is_padded and not attributes.get("count_include_pad")) or not isinstance(channels, int):
        return None
    values = np.full((channels, 1, *attributes["kernel_shape"]), max_weight, "int8")
    scales = np.full(channels, 1 / (max_weight * math.prod(values.shape[2:])), "float32")
    shared = {key: attributes.get(key) for key in ("kernel_shape", "strides", "pads", "auto_pad")}
    return Int8Weights(values, scales, np.zeros(channels, "int32")), shared | {"group": channels}
