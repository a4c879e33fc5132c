"""Import deprecated ops as their TensorFlow 2 equivalents.

A TensorArray has a handle and a flow, which is a scalar that orders its ops. The imported flow
holds the array's contents, and the imported handle is None.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.graphdef.graph import FORWARDING_OPS, Graph, GraphNode


def _find_array(graph: Graph, node: GraphNode) -> GraphNode:
    return graph[graph.find_origin(node.inputs[0], FORWARDING_OPS)]


def _find_concat(graph: Graph, array: GraphNode) -> GraphNode | None:
    """Return the op that concatenates `array`, whose elements may then differ in length."""
    for name in sorted(graph.find_descendants([array.name], lambda n: n.op in FORWARDING_OPS)):
        for consumer in graph.consumers[name]:
            if consumer.op == "TensorArrayConcatV3" and _find_array(graph, consumer) is array:
                return consumer
    return None


def _get_element_shape(node: GraphNode, name: str = "element_shape") -> tf.TensorShape:
    return tf.TensorShape(node.attr[name].shape if name in node.attr else None)


def _encode_shape(shape: tf.TensorShape) -> tf.Tensor:
    sizes = -1 if shape.rank is None else [-1 if size is None else size for size in shape]
    return tf.constant(sizes, "int32")


def _create_array(graph: Graph, node: GraphNode, size: Any) -> list[Any]:
    dtype, shape = tf.as_dtype(node.attr["dtype"].type), _get_element_shape(node)
    if (concat := _find_concat(graph, node)) is None:
        arguments = {"element_shape": _encode_shape(shape), "element_dtype": dtype}
        return [None, tf.raw_ops.TensorListReserve(num_elements=size, **arguments)]
    inner_shape = shape[1:].merge_with(_get_element_shape(concat, "element_shape_except0"))
    if not inner_shape.is_fully_defined():
        raise CnnxError(
            f"The TensorArray {node.name!r} is concatenated, but the shape of its elements is "
            f"unknown. Set its element_shape, or exclude it with {format_option('outputs')}."
        )
    return [None, tf.zeros([0, *inner_shape], dtype)]


def _write_item(graph: Graph, node: GraphNode, _: None, index: Any, x: Any, flow: Any) -> list[Any]:
    if flow.dtype != tf.variant:
        return [tf.concat([flow, x], 0)]
    attr = _find_array(graph, node).attr
    is_dynamic = "dynamic_size" in attr and attr["dynamic_size"].b
    arguments = {"input_handle": flow, "index": index, "item": x}
    return [tf.raw_ops.TensorListSetItem(**arguments, resize_if_index_out_of_bounds=is_dynamic)]


def _get_read_arguments(graph: Graph, node: GraphNode, flow: Any) -> dict[str, Any]:
    shape = _get_element_shape(_find_array(graph, node)).merge_with(_get_element_shape(node))
    dtype = tf.as_dtype(node.attr["dtype"].type)
    return {"input_handle": flow, "element_shape": _encode_shape(shape), "element_dtype": dtype}


def _read_item(graph: Graph, node: GraphNode, _: None, index: Any, flow: Any) -> list[Any]:
    return [tf.raw_ops.TensorListGetItem(index=index, **_get_read_arguments(graph, node, flow))]


def _gather_items(graph: Graph, node: GraphNode, _: None, indices: Any, flow: Any) -> list[Any]:
    return [tf.raw_ops.TensorListGather(indices=indices, **_get_read_arguments(graph, node, flow))]


def _scatter_items(graph: Graph, node: GraphNode, *inputs: Any) -> list[Any]:
    _, indices, value, _ = inputs
    source = graph[node.inputs[1]]
    if source.op != "Range" or [graph.get_constant(t) for t in source.inputs[::2]] != [0, 1]:
        value = tf.gather(value, tf.argsort(indices))
    shape = _encode_shape(value.shape[1:])
    return [tf.raw_ops.TensorListFromTensor(tensor=value, element_shape=shape)]


def _import_batch_norm(graph: Graph, node: GraphNode, *inputs: Any) -> list[Any]:
    x, mean, variance, beta, gamma = inputs
    scale = gamma if node.attr["scale_after_normalization"].b else None
    epsilon = node.attr["variance_epsilon"].f
    return [tf.nn.batch_normalization(x, mean, variance, beta, scale, epsilon)]


def _import_nms(graph: Graph, node: GraphNode, *inputs: Any) -> list[Any]:
    threshold = node.attr["iou_threshold"].f if "iou_threshold" in node.attr else 0.5
    return [tf.image.non_max_suppression(*inputs, threshold)]


def _import_reverse(graph: Graph, node: GraphNode, x: Any, is_reversed: Any) -> list[Any]:
    return [tf.reverse(x, np.flatnonzero(_require_static_value(is_reversed)))]


def _require_static_value(tensor: Any) -> np.ndarray:
    if (value := tf.get_static_value(tensor)) is None:
        raise ValueError(f"{tensor.name} must be constant")
    return value


def _get_block_shape(node: GraphNode) -> list[int]:
    return [node.attr["block_size"].i] * 2


def _import_padded_conv(graph: Graph, node: GraphNode, *inputs: Any) -> list[Any]:
    """Split an op that `optimize_for_inference` fused."""
    x, *size, paddings, kernel = inputs
    if size:
        align_corners = "resize_align_corners" in node.attr and node.attr["resize_align_corners"].b
        x = tf.raw_ops.ResizeBilinear(images=x, size=size[0], align_corners=align_corners)
    if _require_static_value(paddings).any():
        x = tf.pad(x, paddings, node.attr["mode"].s.decode())
    strides, padding = list(node.attr["strides"].list.i), node.attr["padding"].s.decode()
    return [tf.nn.conv2d(x, kernel, strides, padding)]


LEGACY_OP_IMPORTERS: dict[str, Callable[..., list[Any]]] = {
    "TensorArrayV3": _create_array,
    "TensorArrayWriteV3": _write_item,
    "TensorArrayReadV3": _read_item,
    "TensorArrayGatherV3": _gather_items,
    "TensorArrayScatterV3": _scatter_items,
    "TensorArrayConcatV3": lambda graph, node, _, flow: [flow],
    "TensorArraySizeV3": lambda graph, node, _, x: [tf.raw_ops.TensorListLength(input_handle=x)],
    "BatchNormWithGlobalNormalization": _import_batch_norm,
    "Inv": lambda graph, node, x: [tf.math.reciprocal(x)],
    "NonMaxSuppression": _import_nms,
    "TopK": lambda graph, node, x: list(tf.math.top_k(x, node.attr["k"].i)),
    "Reverse": _import_reverse,
    "SpaceToBatch": lambda graph, node, x, y: [tf.space_to_batch(x, _get_block_shape(node), y)],
    "BatchToSpace": lambda graph, node, x, y: [tf.batch_to_space(x, _get_block_shape(node), y)],
    "FusedPadConv2D": _import_padded_conv,
    "FusedResizeAndPadConv2D": _import_padded_conv,
}
