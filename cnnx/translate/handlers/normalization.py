"""Decompose TensorFlow's fused normalizations, which the passes then fold into adjacent ops."""

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import move_channels_first, move_channels_last
from cnnx.translate.registry import TfNode, register_handler, require_dims


def _is_layer_norm(node: TfNode, x: ir.Value) -> bool:
    """Match Keras 2's layer normalization: batch size 1, rows as channels, scale 1 and offset 0."""
    if not node.attr("is_training") or node.attr("data_format") != "NCHW":
        return False
    batch_size, _, *row_shape = require_dims(x)
    producers = [tensor.op for tensor in node.operation.inputs[1:3]]
    fills = [tf.get_static_value(source.inputs[1]) for source in producers if source.type == "Fill"]
    return batch_size == 1 and fills == [1, 0] and all(isinstance(size, int) for size in row_shape)


@register_handler("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def translate_batch_norm(op: Builder, node: TfNode, x: ir.Value, *statistics: ir.Value) -> ir.Value:
    if _is_layer_norm(node, x):
        row_shape = [int(size) for size in require_dims(x)[2:]]
        weights = np.ones(row_shape), np.zeros(row_shape)
        return op.LayerNormalization(x, *weights, axis=2, epsilon=node.attr("epsilon"))
    rank = len(require_dims(x))
    channel_axis = 1 if node.attr("data_format").startswith("NC") else rank - 1
    shape = [-1] + [1] * (rank - 1 - channel_axis)
    scale, offset, mean, variance = (op.Reshape(vector, shape) for vector in statistics)
    if node.attr("is_training"):
        axes = [axis for axis in range(rank) if axis != channel_axis]
        mean = op.ReduceMean(x, axes)
        centered = op.Sub(x, mean)
        variance = op.ReduceMean(op.Mul(centered, centered), axes)
    factor = op.Div(scale, op.Sqrt(op.Add(variance, node.attr("epsilon"))))
    if node.attr("is_training"):
        return op.Add(op.Mul(centered, factor), offset)
    return op.Add(op.Mul(x, factor), op.Sub(offset, op.Mul(mean, factor)))


@register_handler("LRN")
def translate_lrn(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    require_dims(x)
    size = 2 * node.attr("depth_radius") + 1
    attributes = {"alpha": node.attr("alpha") * size, "beta": node.attr("beta")}
    y = op.LRN(move_channels_first(op, x), size=size, bias=node.attr("bias"), **attributes)
    return move_channels_last(op, y)
