"""Pad channels with zeros where an unaligned count would prevent onnxruntime's blocked layout.

The producing Convs get zero filters, and the consuming Convs get zero weights for them. On x86,
onnxruntime pads most Convs in this way itself, but not pools or Convs with few channels.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import get_nearest_scales
from cnnx.graphs.origins import copy_origins, pad_axis
from cnnx.graphs.values import get_constant, get_dims, get_scalar
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.weights.derivation import inherit_encoding

# The largest fraction of padding, for the smallest and largest block size. CPUs with smaller
# blocks, or with none, compute the padding too.
_MAX_OVERHEADS = (1 / 4, 1 / 8)
_POOLS = {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
# These ops process each channel independently, and map a channel of zeros to finite values.
_CHANNELWISE = _POOLS | {"Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid"}
_CHANNELWISE |= {"HardSwish", "Add", "Mul", "Resize"}


@dataclass
class ChannelGroup:
    """The values that share one channel axis, and the Convs whose weights have that axis."""

    count: int
    values: set[ir.Value] = field(default_factory=set)
    producers: dict[ir.Node, Conv] = field(default_factory=dict)
    consumers: dict[ir.Node, Conv] = field(default_factory=dict)
    is_pooled: bool = False
    is_closed: bool = True  # No other node or graph output uses the channels.


def pad_channels(model: ir.Model, count_padding: Callable[[ChannelGroup], int]) -> int:
    visited: set[ir.Value] = set()
    match_count = 0
    for node in model.graph.all_nodes():
        conv = Conv.from_node(node)
        if conv is None or len(conv.kernel) != 2 or node.outputs[0] in visited:
            continue
        channels = _find_channel_group(node.outputs[0], len(conv.weights))
        visited |= channels.values
        if channels.is_closed and (padding := count_padding(channels)):
            _pad_group(channels, padding)
            match_count += 1
    return match_count


def _find_channel_group(start: ir.Value, count: int) -> ChannelGroup:
    group, pending = ChannelGroup(count), [start]
    while pending and group.is_closed:
        value = pending.pop()
        if value in group.values:
            continue
        group.values.add(value)
        producer, shape = value.producer(), get_dims(value) or ()
        if producer is None or value.is_graph_output() or len(shape) != 4 or shape[1] != count:
            group.is_closed = False
            break
        for node in (producer, *value.consumers()):
            conv = Conv.from_node(node)
            if conv and conv.group == 1:
                (group.producers if node is producer else group.consumers)[node] = conv
            elif conv and conv.group == count == len(conv.weights) and conv.weights.shape[1] == 1:
                group.producers[node] = conv
                pending += [conv.x, *node.outputs]
            elif _is_channelwise(node):
                group.is_pooled |= node.op_type in _POOLS
                inputs = node.inputs[: 2 if node.op_type in ("Add", "Mul") else 1]
                pending += [x for x in inputs if x and get_scalar(x) is None] + list(node.outputs)
            else:
                group.is_closed = False
    return group


def _is_channelwise(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        return (get_nearest_scales(node) or [])[1:2] == [1]
    return node.op_type in _CHANNELWISE and not node.domain and len(node.outputs) == 1


def count_float_padding(channels: ChannelGroup, block_sizes: tuple[int, int]) -> int:
    count, (min_block, max_block) = channels.count, block_sizes
    if not (channels.is_pooled or count % 4 or count < max_block):
        return 0
    is_1x1 = all((get_dims(value) or ())[2:] == (1, 1) for value in channels.values)
    # Padding a 1x1 feature map costs nothing, but is profitable only between wide layers.
    if is_1x1 and all(len(c.weights) >= max_block for c in channels.consumers.values()):
        return -count % max_block
    limits = zip(block_sizes, _MAX_OVERHEADS, strict=True)
    paddings = [-count % size for size, overhead in limits if -count % size <= count * overhead]
    # Up to half a block, the AVX-512 kernel reads channels individually, so padding adds latency.
    return max(paddings, default=0) if count > min_block else 0


def _pad_group(channels: ChannelGroup, padding: int) -> None:
    def pad_input(node: ir.Node, index: int, axis: int) -> None:
        array = get_constant(node.inputs[index])
        assert array is not None and node.graph is not None
        widths = [(0, padding if i == axis else 0) for i in range(array.ndim)]
        padded = Builder(node.graph, []).constant(np.pad(array, widths))
        inherit_encoding(padded, node.inputs[index])
        node.replace_input_with(index, padded)

    for node, conv in channels.producers.items():
        pad_input(node, 1, axis=0)
        if conv.bias is not None:
            pad_input(node, 2, axis=0)
        if conv.group > 1:
            node.attributes["group"] = ir.AttrInt64("group", channels.count + padding)
    for node in channels.consumers:
        pad_input(node, 1, axis=1)
    for value in channels.values:
        copy_origins(value, value, pad_axis(1, padding))
        batch, _, *spatial = get_dims(value) or ()
        value.shape = ir.Shape([batch, channels.count + padding, *spatial])
