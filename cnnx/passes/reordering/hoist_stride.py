"""A strided 1x1 Conv reads a fraction of its input, so only that fraction must be computed.

If all consumers of a value have the same stride, the stride is hoisted through elementwise ops and
1x1 Convs, and merged into the stride of a larger Conv: f(x)[::s] = f(x[::s]).
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import clone_node, remove_dead_nodes, replace_value
from cnnx.graphs.origins import copy_origins, slice_axes
from cnnx.graphs.values import get_constant, get_dims, sole_producer
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import create_builder

_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish")
_POINTWISE_OPS = (*_ACTIVATIONS, "Add", "Mul", "BatchNormalization")


def hoist_stride(model: ir.Model) -> int:
    return sum(map(_hoist_into_node, reversed(list(model.graph.all_nodes()))))


def _hoist_into_node(node: ir.Node) -> bool:
    value = node.outputs[0]
    if node.graph is None or value.is_graph_output() or not value.uses():
        return False
    matches = [Conv.from_node(n) if n.graph is node.graph else None for n in value.consumers()]
    convs = [conv for conv in matches if conv is not None and conv.is_unpadded_1x1]
    if len(convs) != len(matches) or len({conv.strides for conv in convs}) != 1:
        return False
    strides = convs[0].strides
    if max(strides) == 1 or not _has_upstream_conv(node):
        return False
    sampled = _subsample_output(node, strides)
    for conv in convs:
        op = create_builder(conv.node)
        replace_value(conv.node.outputs[0], conv.apply(op, sampled, strides=[1] * len(strides)), op)
    remove_dead_nodes(conv.node for conv in convs)
    return True


def _is_pointwise(node: ir.Node) -> bool:
    """Return whether each input of `node` has the output's shape or is spatially constant."""
    if node.op_type not in _POINTWISE_OPS or node.domain:
        return False
    shape = get_dims(node.outputs[0])
    others = [get_dims(x) for x in node.inputs if x is not None and get_dims(x) != shape]
    if node.op_type == "BatchNormalization" or shape is None:
        return shape is not None
    return all(s is not None and set(s[2 - len(shape) :]) <= {1} for s in others)


def _get_spatial_inputs(node: ir.Node) -> list[ir.Value]:
    return [x for x in node.inputs if x is not None and get_dims(x) == get_dims(node.outputs[0])]


def _has_upstream_conv(node: ir.Node | None) -> bool:
    if node is None or not _is_pointwise(node):
        return Conv.from_node(node) is not None
    return any(_has_upstream_conv(_get_producer(x)) for x in _get_spatial_inputs(node))


def _get_producer(value: ir.Value) -> ir.Node | None:
    return sole_producer(value, "Conv", *_POINTWISE_OPS)


def _subsample_output(node: ir.Node, strides: tuple[int, ...]) -> ir.Value:
    op, conv = create_builder(node), Conv.from_node(node)
    if conv is None:
        inputs = {x: _subsample_value(op, x, strides) for x in _get_spatial_inputs(node)}
        y = clone_node(op, node, inputs)
    elif conv.is_pointwise and _has_upstream_conv(_get_producer(conv.x)):
        y = conv.apply(op, _subsample_value(op, conv.x, strides))
    else:
        y = conv.apply(op, conv.x, strides=np.multiply(conv.strides, strides))
    slices = slice_axes({axis: slice(None, None, int(n)) for axis, n in enumerate(strides, 2)})
    copy_origins(node.outputs[0], y, slices)
    return y


def _subsample_value(op: Builder, value: ir.Value, strides: tuple[int, ...]) -> ir.Value:
    if (array := get_constant(value)) is not None:
        return op.constant(array[:, :, *(slice(None, None, step) for step in strides)])
    producer = _get_producer(value)
    if producer is not None and _has_upstream_conv(producer):
        return _subsample_output(producer, strides)
    # Use a 1x1 pool, because a Slice does not support onnxruntime's blocked layout.
    return op.MaxPool(value, kernel_shape=[1] * len(strides), strides=strides)
