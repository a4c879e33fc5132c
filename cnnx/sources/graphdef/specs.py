"""Infer the dtypes and shapes of a graph's tensors, including those that it does not declare."""

from functools import partial, reduce
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from cnnx.sources.graphdef.graph import FORWARDING_OPS, SWITCH_OPS, Graph, GraphNode, TensorRef
from cnnx.sources.graphdef.input_pipelines import DEQUEUE_OPS
from cnnx.sources.graphdef.safe_import import get_saved_shape, import_nodes

type _Shape = list[int | None]
_ARITHMETIC_OPS = ("Add", "AddV2", "Sub", "Mul", "RealDiv", "Div", "Maximum", "Minimum")
_SHAPE_PRESERVING_OPS = {*FORWARDING_OPS, *_ARITHMETIC_OPS, "Cast", "BiasAdd", "ReverseV2"}
_LAYOUT_OPS = ("ExpandDims", "Transpose", "Pad", "PadV2", "MirrorPad")
_MATMUL_OPS = ("MatMul", "BatchMatMulV2")  # `x @ w` is batched if the rank of x is unknown.
_IMAGE_OPS = {"ResizeBilinear", "ResizeNearestNeighbor", "MaxPool", "AvgPool", "FusedBatchNorm"}
_SPATIAL_RANKS = {"Conv2D": 2, "DepthwiseConv2dNative": 2, "Conv3D": 3}


def infer_spec(graph: Graph, tensor: TensorRef, versions: Any) -> tf.TensorSpec:
    """Return the spec that TensorFlow infers for `tensor`, merged with its saved shape."""
    node = graph[tensor]
    saved = get_saved_shape(node, tensor.port)
    saved = _get_queue_shape(graph, tensor) if saved.rank is None else saved
    names = graph.find_ancestors([node.name])
    if any(op_def_registry.get(graph[name].op) is None for name in names):
        types = [node.attr[key].type for key in ("T", "dtype") if key in node.attr]
        return tf.TensorSpec(saved, types[0] if types else tf.float32)
    outputs = import_nodes(graph, names, versions).get_operation_by_name(node.name).outputs
    if tensor.port >= len(outputs):
        raise ValueError(f"node {node.name!r} has no output {tensor.port}")
    shape = outputs[tensor.port].shape
    shape = shape.merge_with(saved) if shape.is_compatible_with(saved) else shape
    return tf.TensorSpec(shape, outputs[tensor.port].dtype.base_dtype)


def _get_queue_shape(graph: Graph, tensor: TensorRef) -> tf.TensorShape:
    """Return the shape that the queue declares, which TensorFlow does not infer for a dequeue."""
    node = graph[tensor]
    attr = graph[node.inputs[0]].attr if node.op in DEQUEUE_OPS else {}
    if "shapes" not in attr or tensor.port >= len(attr["shapes"].list.shape):
        return tf.TensorShape(None)
    is_batched = node.op.removesuffix("V2") != "QueueDequeue"
    return tf.TensorShape([None] * is_batched).concatenate(attr["shapes"].list.shape[tensor.port])


def infer_shape_from_consumers(graph: Graph, tensor: TensorRef) -> _Shape | None:
    """Infer the shape of `tensor` from the nearest downstream op that requires a specific rank."""
    # Each path lists the ops between `tensor` and its last tensor.
    paths: list[tuple[TensorRef, tuple[GraphNode, ...]]] = [(tensor, ())]
    visited = set()
    for operand, path in paths:
        for node in graph.consumers[operand.node]:
            if node.name in visited or _get_data_input(graph, node) != operand:
                continue
            visited.add(node.name)
            if shape := _get_required_shape(graph, node):
                return reduce(partial(_get_input_shape, graph), reversed(path), shape)
            if node.op in _SHAPE_PRESERVING_OPS or _get_layout_operand(graph, node) is not None:
                ports = range(2 if node.op in SWITCH_OPS else 1)
                paths += [(TensorRef(node.name, port), (*path, node)) for port in ports]
    return None


def _get_data_input(graph: Graph, node: GraphNode) -> TensorRef:
    """Skip the constant in `2 * x`. A scalar that scales an image is only a second input."""
    is_swapped = node.op in _ARITHMETIC_OPS and graph.get_constant(node.inputs[0]) is not None
    return node.inputs[is_swapped]


def _get_layout_operand(graph: Graph, node: GraphNode) -> np.ndarray | None:
    return graph.get_constant(node.inputs[1]) if node.op in _LAYOUT_OPS else None


def _get_input_shape(graph: Graph, shape: _Shape, node: GraphNode) -> _Shape:
    """Return the shape of the data input of `node`, given its output's `shape`."""
    if (operand := _get_layout_operand(graph, node)) is None:
        return shape
    if node.op == "ExpandDims":
        return [size for axis, size in enumerate(shape) if axis != operand.item() % len(shape)]
    if len(operand) != len(shape):  # A Reshape consumer accepts any rank.
        return [None] * len(operand)
    if node.op == "Transpose":
        return [shape[axis] for axis in np.argsort(operand)]
    return [size and size - int(sum(pair)) for size, pair in zip(shape, operand, strict=True)]


def _get_required_shape(graph: Graph, node: GraphNode) -> _Shape | None:
    if node.op in _IMAGE_OPS:
        return [None] * 4
    if node.op == "Reshape" and (target := graph.get_constant(node.inputs[1])) is not None:
        return [None if size < 0 else size for size in target.ravel().tolist()]
    if node.op not in (*_SPATIAL_RANKS, *_MATMUL_OPS):
        return None
    kernel = _get_weight_shape(graph, node.inputs[1])
    if node.op == "BatchMatMulV2" and len(kernel) != 2:
        return None
    if node.op in _MATMUL_OPS:
        is_transposed = any(k in node.attr and node.attr[k].b for k in ("transpose_b", "adj_y"))
        return [None, kernel[is_transposed] if kernel else None]
    channels, spatial = kernel[-2] if kernel else None, [None] * _SPATIAL_RANKS[node.op]
    is_channels_first = "data_format" in node.attr and node.attr["data_format"].s.startswith(b"NC")
    return [None, channels, *spatial] if is_channels_first else [None, *spatial, channels]


def _get_weight_shape(graph: Graph, tensor: TensorRef) -> list[int]:
    node = graph[graph.find_origin(tensor, (*FORWARDING_OPS, "ReadVariableOp"))]
    if node.op == "Const":
        return [dim.size for dim in node.attr["value"].tensor.tensor_shape.dim]
    return [dim.size for dim in node.attr["shape"].shape.dim] if "shape" in node.attr else []
