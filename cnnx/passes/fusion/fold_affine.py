"""(W x + b) s + t = (s W) x + (s b + t), for s and t that vary by output channel only.

This folds a bias, BatchNorm or scale into the preceding Conv, ConvTranspose, Gemm or MatMul.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attribute, get_attributes, get_constant, get_rank, sole_producer
from cnnx.passes.matchers.arithmetic import match_affine, match_batch_norm, to_channel_vector
from cnnx.passes.rewriting import Rule


def _fold_affine(op: Builder, node: ir.Node) -> ir.Value | None:
    step = match_batch_norm(node) if node.op_type == "BatchNormalization" else match_affine(node)
    if step is None:
        return None
    base, scale, shift = step
    # A MatMul has no bias input, so its bias remains an Add, which the match includes.
    if (add := sole_producer(base, "Add")) and (bias := match_affine(add)):
        linear, shift = sole_producer(bias.base, "MatMul"), bias.shift * scale + shift
    else:
        kinds = ("Conv", "ConvTranspose", "Gemm", *(() if node.op_type == "Add" else ("MatMul",)))
        linear = sole_producer(base, *kinds)
    return None if linear is None else _fold_into_weights(op, linear, scale, shift)


def _fold_into_weights(op: Builder, linear: ir.Node, *affine: np.ndarray) -> ir.Value | None:
    weights, out_rank = get_constant(linear.inputs[1]), get_rank(linear.outputs[0])
    is_conv = linear.op_type.startswith("Conv")
    if weights is None or not out_rank or not (is_conv or has_constant_matrix(linear)):
        return None
    group = get_attribute(linear, "group", 1)
    count = len(weights) if linear.op_type == "Conv" else weights.shape[1] * group
    scale, shift = (to_channel_vector(a, out_rank, 1 if is_conv else -1, count) for a in affine)
    bias = get_constant(linear.inputs[2]) if any(linear.inputs[2:]) else np.zeros(())
    bias = None if bias is None else to_channel_vector(bias, 2, -1, count)
    if scale is None or shift is None or bias is None:
        return None
    kernel = linear.inputs[1]
    if (scale != 1).any():
        kernel = op.constant(weights * _reshape_scale(scale.astype("float32"), linear, weights))
    bias = bias * scale + shift
    if linear.op_type == "MatMul":
        return op.Add(op.MatMul(linear.inputs[0], kernel), bias)
    return op.call(linear.op_type, linear.inputs[0], kernel, bias, **get_attributes(linear))


def has_constant_matrix(node: ir.Node) -> bool:
    """Return whether `node` multiplies by a constant 2-D matrix and has no attributes."""
    weights = get_constant(node.inputs[1])
    return weights is not None and weights.ndim == 2 and not node.attributes


def _reshape_scale(scale: np.ndarray, linear: ir.Node, weights: np.ndarray) -> np.ndarray:
    spatial = (1,) * (weights.ndim - 2)
    if linear.op_type == "Conv":
        return scale.reshape(-1, 1, *spatial)
    # The weight shape is (input channels, output channels per group, ...).
    by_group = scale.reshape(get_attribute(linear, "group", 1), -1, *spatial)
    return by_group if len(by_group) == 1 else by_group.repeat(len(weights) // len(by_group), 0)


RULE = Rule(("Add", "Sub", "Mul", "Div", "BatchNormalization"), _fold_affine)
