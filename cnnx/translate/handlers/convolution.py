"""Handlers for standard, grouped, depthwise, dilated and transposed convolutions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import tensorflow as tf

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.symbolic_shapes import Size, get_symbolic_value
from cnnx.graphs.values import Dims, get_integers
from cnnx.translate.constant_evaluation import evaluate_op
from cnnx.translate.handlers.shapes import INT64, to_int64_vector, to_onnx_pads
from cnnx.translate.handlers.sliding_window import SlidingWindow, select_spatial
from cnnx.translate.registry import TfNode, register_handler, require_dims, require_static_shape
from cnnx.translate.tf2onnx_fallback import translate_with_tf2onnx

_FORWARD = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")


def _convert_kernel(op: Builder, node: TfNode, kernel: ir.Value) -> tuple[ir.Value, SlidingWindow]:
    """Transpose `kernel` from (*spatial, in, out) to (out, in, *spatial); return its window too."""
    *sizes, _, _ = require_static_shape(kernel, "kernel")
    if node.type.startswith("Depthwise"):
        kernel = op.Reshape(kernel, [*sizes, 1, -1])
    rank, window = len(sizes), SlidingWindow.from_node(node, sizes)
    return op.Transpose(kernel, perm=[rank + 1, rank, *range(rank)]), window


def _count_groups(channels: int | str, kernel: ir.Value, node: TfNode) -> int:
    input_channels = require_static_shape(kernel, "kernel")[-2]
    if node.type.startswith("Depthwise"):
        return input_channels
    return channels // input_channels if isinstance(channels, int) else 1


@register_handler(*_FORWARD)
def translate_conv(
    op: Builder, node: TfNode, x: ir.Value, kernel: ir.Value, **overrides: Any
) -> ir.Value:
    weights, window = _convert_kernel(op, node, kernel)
    window = dataclasses.replace(window, **overrides)
    x = window.to_onnx_layout(op, x)
    group = _count_groups(require_dims(x)[1], kernel, node)
    if (attributes := window.get_attributes(x)) is None:
        x, attributes = window.pad_input(op, x), window.unpadded_attributes
    return window.to_source_layout(op, op.Conv(x, weights, group=group, **attributes))


@register_handler(*_TRANSPOSED)
def translate_conv_transpose(
    op: Builder, node: TfNode, target: ir.Value, kernel: ir.Value, x: ir.Value
) -> ir.Value:
    """Emit the gradient of a convolution whose input has the shape `target`."""
    weights, window = _convert_kernel(op, node, kernel)
    x, rank = window.to_onnx_layout(op, x), len(window.kernel)
    output_shape = node.operation.outputs[0].shape.as_list()
    channels = output_shape[-1 if window.channels_last else 1]
    attributes = window.unpadded_attributes | {"group": _count_groups(channels, kernel, node)}
    sizes = to_int64_vector(op, target)
    if require_dims(sizes) != (rank,):  # `target` may already contain only the spatial sizes.
        first, last = (1, -1) if window.channels_last else (2, INT64_MAX)
        sizes = op.Slice(sizes, [first], [last])
    totals = _compute_pads(window, require_dims(x)[2:], sizes, select_spatial(node, output_shape))
    if totals is not None:
        same_pads = [max(total, 0) // 2 for total in totals]
        before = same_pads if window.padding == "SAME" else window.explicit_pads[:rank]
        after = np.subtract(totals, before)
        # Positions that no input affects are output padding, so that a folded bias applies to them.
        attributes |= {"pads": [*before, *after.clip(0)], "output_padding": (-after).clip(0)}
        return window.to_source_layout(op, op.ConvTranspose(x, weights, **attributes))
    y = op.ConvTranspose(x, weights, output_padding=np.subtract(window.strides, 1), **attributes)
    if window.padding == "SAME":
        start = op.Div(window.emit_same_pad_totals(op, sizes), 2)
    else:
        start = op.constant(window.explicit_pads[:rank], INT64)
    leading_dims = require_dims(y)[:2]
    y = op.Slice(y, start, op.Add(start, sizes), list(range(2, rank + 2)))
    refine_shape(y, (*leading_dims, *[None] * rank))
    return window.to_source_layout(op, y)


def _compute_pads(
    window: SlidingWindow, input_dims: Dims, sizes: ir.Value, static_sizes: Sequence[int | None]
) -> list[int] | None:
    """Return the uncropped output size minus `sizes`, or None if it depends on a dynamic size."""
    symbolic: Sequence[Size | None] = get_symbolic_value(sizes) or [None] * len(input_dims)
    axes = zip(input_dims, window.strides, window.extents, symbolic, static_sizes, strict=True)
    totals = []
    for input_size, stride, extent, symbolic_size, static_size in axes:
        if isinstance(input_size, int) and static_size is not None:
            totals.append((input_size - 1) * stride + extent - static_size)
        elif symbolic_size == Size(stride, (str(input_size),)):
            totals.append(extent - stride)
        else:
            return None
    return totals


@register_handler("BatchToSpaceND")
def translate_batch_to_space(
    op: Builder, node: TfNode, y: ir.Value, block: ir.Value, crops: ir.Value
) -> Any:
    """Translate SpaceToBatchND, a convolution and BatchToSpaceND to one dilated Conv."""
    squeeze, conv = _skip_producer(node.operation, "Squeeze")
    expand, to_batch = _skip_producer(conv, "ExpandDims") if conv.type in _FORWARD else (None, conv)
    rates = get_integers(block) or []
    if (
        not rates
        or conv.type not in _FORWARD
        or to_batch.type != "SpaceToBatchND"
        or (squeeze is None) != (expand is None)
        or conv.get_attr("padding") != b"VALID"
        or {*conv.get_attr("strides"), *conv.get_attr("dilations")} != {1}
        or rates != get_integers(node.translator.values[to_batch.inputs[1].name])
    ):
        return translate_with_tf2onnx(op, node, y, block, crops)
    x, _, paddings = (node.translator.values[tensor.name] for tensor in to_batch.inputs)
    dilations = [1, *rates] + [1] * (len(require_dims(x)) - 1 - len(rates))
    net_pads = _compute_net_pads(to_batch.inputs[2], node.operation.inputs[2])
    before, after = np.zeros((1, 2)), np.zeros((len(dilations) - 1 - len(rates), 2))
    if net_pads is None:
        pads = op.Concat(before, op.Sub(paddings, crops), after, axis=0)
    else:
        pads = op.constant(np.vstack([before, net_pads, after]))
    x = op.Pad(x, to_onnx_pads(op, pads))
    # Dynamic pads erase the static channel count, which determines the group count.
    channel_axis = -1 if conv.get_attr("data_format").endswith(b"C") else 1
    dims: list[int | str | None] = [None] * len(dilations)
    dims[channel_axis] = to_batch.inputs[0].shape[channel_axis]
    refine_shape(x, tuple(dims))
    if expand is not None:
        axis = int(tf.get_static_value(expand.inputs[1])) % (len(dilations) + 1)
        x = op.Unsqueeze(x, [axis])
        dilations.insert(axis, 1)
    conv_node = TfNode(conv, node.translator)
    kernel = node.translator.values[conv.inputs[1].name]
    y = translate_conv(op, conv_node, x, kernel, dilations=select_spatial(conv_node, dilations))
    return y if expand is None else op.Squeeze(y, [axis])


def _skip_producer(operation: tf.Operation, optional_type: str) -> tuple[Any, tf.Operation]:
    """Return the producer of input 0 if it has `optional_type`, and the producer past that op."""
    producer = operation.inputs[0].op
    return (producer, producer.inputs[0].op) if producer.type == optional_type else (None, producer)


def _compute_net_pads(paddings: tf.Tensor, crops: tf.Tensor) -> np.ndarray | None:
    """Return `paddings - crops` if it is constant; a dynamic term that both contain cancels."""
    net_pads = _to_sympy(paddings) - _to_sympy(crops)
    is_constant = all(sympy.sympify(term).is_number for term in net_pads.flat)
    return net_pads.astype("int64") if is_constant else None


def _to_sympy(tensor: tf.Tensor) -> np.ndarray:
    """Return `tensor` as an array of SymPy sums. Ops that are not matched below give symbols."""
    operation, inputs = tensor.op, tensor.op.inputs
    if (constant := tf.get_static_value(tensor)) is not None:
        return np.array(constant, object)
    match operation.type:
        case "Identity":
            return _to_sympy(inputs[0])
        case "AddV2":
            return np.array(_to_sympy(inputs[0]) + _to_sympy(inputs[1]), object)
        case "Pack":
            return np.stack(list(map(_to_sympy, inputs)), operation.get_attr("axis"))
        case "ConcatV2":
            axis = tf.get_static_value(inputs[-1])
            return np.concatenate(list(map(_to_sympy, inputs[:-1])), axis)
        case "StridedSlice":
            terms = _to_sympy(inputs[0])
            indices = np.arange(terms.size, dtype=tensor.dtype.as_numpy_dtype).reshape(terms.shape)
            if selected := evaluate_op(operation, [indices, *map(tf.get_static_value, inputs[1:])]):
                return np.array(terms.ravel()[selected[0]], object)
    return sympy.symarray(tensor.name.replace(":", "_"), tuple(tensor.shape))
