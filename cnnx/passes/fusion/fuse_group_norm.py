"""Group and instance normalization are an InstanceNormalization over channels-first groups.

The decomposed ops traverse the tensor seven times, in a layout that no adjacent Conv uses.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.values import get_dims, get_input, get_producer, sole_producer
from cnnx.passes.matchers.normalization import NormalizationMatch, match_normalization
from cnnx.passes.rewriting import Rule


def _fuse_instance_norm(op: Builder, node: ir.Node) -> ir.Value | None:
    norm = match_normalization(node)
    if norm is None or get_producer(norm.x, "Reshape"):  # A Reshape suggests a group norm.
        return None
    outer = [axis for axis in range(len(get_dims(norm.x) or ())) if axis not in norm.axes]
    # A layer normalization of a sequence also has two unreduced axes.
    if len(outer) != 2 or outer[0] != 0 or norm.axes == (2,):
        return None
    return _build_norm(op, norm.x, norm, outer[1], 1)


def _fuse_group_norm(op: Builder, merge: ir.Node) -> ir.Value | None:
    """Match the Keras pattern: split the channel axis in two, normalize, and merge the axes."""
    norm = match_normalization(sole_producer(merge.inputs[0], "Add", "Mul"))
    split = norm and get_producer(norm.x, "Reshape")
    if norm is None or split is None:
        return None
    x, grouped = get_input(split, 0), get_dims(norm.x) or ()
    shape, outer = get_dims(x) or (), [a for a in range(len(grouped)) if a not in norm.axes]
    if len(outer) != 2 or outer[0] != 0 or "" in shape or shape != get_dims(merge.outputs[0]):
        return None
    channel = outer[1]
    others = grouped[:channel] + grouped[channel + 2 :]
    if len(shape) + 1 != len(grouped) or others != shape[:channel] + shape[channel + 1 :]:
        return None
    return _build_norm(op, x, norm, channel, 2)


def _build_norm(
    op: Builder, x: ir.Value, norm: NormalizationMatch, channel: int, span: int
) -> ir.Value | None:
    """In `norm.x`, the channels occupy `span` axes, and axis `channel` indexes the groups."""
    grouped, shape = get_dims(norm.x) or (), get_dims(x) or ()
    sizes = [size for size in grouped[channel : channel + span] if isinstance(size, int)]
    if len(sizes) != span or len(shape) < 3:
        return None
    weight_shape = [1] * channel + sizes + [1] * (len(grouped) - channel - span)
    try:
        gamma, beta = (np.broadcast_to(a, weight_shape).ravel() for a in (norm.gamma, norm.beta))
    except ValueError:  # gamma or beta varies along another axis.
        return None
    order = [0, channel, *(axis for axis in range(1, len(shape)) if axis != channel)]
    transposed, count = op.Transpose(x, perm=order), sizes[0]
    if count == len(gamma):
        y = op.InstanceNormalization(transposed, gamma, beta, epsilon=norm.epsilon)
    else:
        flat = op.Reshape(transposed, [0, count, -1])
        y = op.InstanceNormalization(flat, np.ones(count), np.zeros(count), epsilon=norm.epsilon)
        y = op.Reshape(y, op.Shape(transposed))
        refine_shape(y, get_dims(transposed))
        per_channel = (-1,) + (1,) * (len(shape) - 2)
        y = op.Add(op.Mul(y, gamma.reshape(per_channel)), beta.reshape(per_channel))
    return op.Transpose(y, perm=np.argsort(order))


RULES = [Rule(("Add", "Mul"), _fuse_instance_norm), Rule(("Reshape",), _fuse_group_norm)]
