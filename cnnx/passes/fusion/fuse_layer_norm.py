"""A normalization over the last axes, with any scale and shift, is one LayerNormalization."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attributes, get_constant, get_dims, sole_producer
from cnnx.passes.matchers.arithmetic import match_affine
from cnnx.passes.matchers.normalization import match_normalization
from cnnx.passes.rewriting import Rule


def _fuse_layer_norm(op: Builder, node: ir.Node) -> ir.Value | None:
    if (norm := match_normalization(node)) is None:
        return None
    trailing = (get_dims(norm.x) or ())[norm.axes[0] :]
    shape = tuple(size for size in trailing if isinstance(size, int))
    if not len(shape) == len(trailing) == len(norm.axes):
        return None
    weights = [_broadcast_weights(array, shape) for array in (norm.gamma, norm.beta)]
    if any(array is None for array in weights):
        return None
    return op.LayerNormalization(norm.x, *weights, axis=-len(shape), epsilon=norm.epsilon)


def _broadcast_weights(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return `array` broadcast to `shape`, or None if it varies along another axis."""
    trailing = array.shape[-len(shape) :]
    if array.size != np.prod(trailing):
        return None
    return np.broadcast_to(array.reshape(trailing), shape)


def _fold_affine_into_layer_norm(op: Builder, node: ir.Node) -> ir.Value | None:
    step = match_affine(node)
    norm = step and sole_producer(step.base, "LayerNormalization")
    if step is None or norm is None or get_dims(step.base) != get_dims(node.outputs[0]):
        return None
    gamma, beta = get_constant(norm.inputs[1]), get_constant(next(iter(norm.inputs[2:]), None))
    if gamma is None or beta is None or len(norm.outputs) > 1:
        return None
    scale, shift = (_broadcast_weights(array, gamma.shape) for array in step[1:])
    if scale is None or shift is None:
        return None
    weights = gamma * scale, beta * scale + shift
    return op.LayerNormalization(norm.inputs[0], *weights, **get_attributes(norm))


RULES = [Rule(("Mul", "Add"), _fuse_layer_norm), Rule(("Mul", "Add"), _fold_affine_into_layer_norm)]
