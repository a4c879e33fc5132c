"""Every s-th output of a ConvTranspose of stride s is a Conv with every s-th tap, reversed.

onnxruntime has a blocked-layout kernel only for Conv. A stride of 1 gives a single Conv, and a
stride of 2 gives four Convs whose outputs are interleaved.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import is_strided, move_channels_first, move_channels_last
from cnnx.graphs.values import get_attribute, get_constant, get_dims, is_float32, sole_producer
from cnnx.passes.matchers.activation import ActivationMatch
from cnnx.passes.rewriting import Rule

# Smaller counts would leave most of a channel block unused.
_MIN_CHANNELS, _MIN_FILTERS = 8, 16
# With more input channels, the ConvTranspose is compute-bound and already efficient.
_MAX_CHANNELS = 128
_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "HardSwish")


def _convert_conv_transpose_to_conv(op: Builder, node: ir.Node) -> ir.Value | None:
    weights = _get_weights(node)
    if weights is None or is_strided(node) or max(weights.shape[:2]) < _MIN_CHANNELS:
        return None
    dilations = get_attribute(node, "dilations", [1] * (weights.ndim - 2))
    pads = np.subtract(weights.shape[2:], 1) * dilations - _get_crops(node, weights)
    return None if pads.min() < 0 else _add_conv(op, node, weights, pads, dilations=dilations)


def _decompose_conv_transpose(op: Builder, last: ir.Node) -> ir.Value | None:
    """Rewrite a ConvTranspose at its activation, if it has one, so that each Conv can fuse it."""
    if last.op_type in _ACTIVATIONS:
        if (node := sole_producer(last.inputs[0], "ConvTranspose")) is None:
            return None
        return _build_phases(op, node, ActivationMatch(node.outputs[0], last.outputs[0], (last,)))
    y = last.outputs[0]
    if sole_producer(y, "ConvTranspose") and y.consumers()[0].op_type in _ACTIVATIONS:
        return None
    return _build_phases(op, last, ActivationMatch(y, y, ()))


def _build_phases(op: Builder, node: ir.Node, activation: ActivationMatch) -> ir.Value | None:
    weights, shape = _get_weights(node), get_dims(node.outputs[0]) or ()
    sizes = [size for size in shape[2:] if isinstance(size, int) and size % 2 == 0]
    if weights is None or len(sizes) != 2 or list(get_attribute(node, "strides", ())) != [2, 2]:
        return None
    channels, filters, *kernel = weights.shape
    if channels > _MAX_CHANNELS or channels % 4 or filters % _MIN_FILTERS or min(kernel) < 3:
        return None
    before, after = _get_crops(node, weights)
    growth = (kernel - before - after) // 2 - 1  # Each Conv's output size minus its input size.
    phases = []
    for phase in np.ndindex(2, 2):
        offset, (row, column) = np.divmod(before + phase, 2)
        taps = weights[:, :, row::2, column::2]
        phases.append((taps, np.array([taps.shape[2:] - offset - 1, offset + growth])))
    if max(get_attribute(node, "dilations", [1])) > 1 or any(pads.min() < 0 for _, pads in phases):
        return None
    convs = [activation.apply(op, _add_conv(op, node, *phase)) for phase in phases]
    pairs = (move_channels_last(op, op.Concat(*pair, axis=1)) for pair in (convs[:2], convs[2:]))
    # Without these Reshapes, onnxruntime would move the Transposes to more expensive positions.
    rows = (op.Reshape(pair, [0, sizes[0] // 2, -1]) for pair in pairs)
    return move_channels_first(op, op.Reshape(op.Concat(*rows, axis=2), [0, *sizes, filters]))


def _get_weights(node: ir.Node) -> np.ndarray | None:
    is_supported = get_attribute(node, "group", 1) == 1 and is_float32(node.outputs[0])
    is_explicit = node.attributes.keys().isdisjoint({"auto_pad", "output_shape"})
    return get_constant(node.inputs[1]) if is_supported and is_explicit else None


def _get_crops(node: ir.Node, weights: np.ndarray) -> np.ndarray:
    """Return the amounts cropped from the full output, as rows [starts, ends]."""
    crops = np.reshape(get_attribute(node, "pads", [0] * 2 * (weights.ndim - 2)), (2, -1))
    crops[1] -= get_attribute(node, "output_padding", 0)
    return crops


def _add_conv(op: Builder, node: ir.Node, taps: np.ndarray, pads: Any, **options: Any) -> ir.Value:
    weights = np.flip(taps, tuple(range(2, taps.ndim))).swapaxes(0, 1).copy()
    inputs = node.inputs[0], weights, *node.inputs[2:]
    return op.Conv(*inputs, kernel_shape=taps.shape[2:], pads=pads.ravel(), **options)


UNSTRIDED_RULE = Rule(("ConvTranspose",), _convert_conv_transpose_to_conv)
STRIDED_RULE = Rule(("ConvTranspose", *_ACTIVATIONS), _decompose_conv_transpose)
