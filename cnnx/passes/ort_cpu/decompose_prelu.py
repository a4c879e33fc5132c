"""PRelu(x, a) = Relu(x) + a Min(x, 0), for a constant a.

onnxruntime's PRelu branches on each element, which is slower than these vectorized ops.
Per-channel products are depthwise Convs where that keeps a feature map in the blocked layout.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_constant, get_dims, get_input, get_producer, is_float32
from cnnx.passes.layout.views import estimate_size
from cnnx.passes.matchers.arithmetic import to_channel_vector
from cnnx.passes.rewriting import Rule

_MIN_ELEMENTS = 4096  # Per sample. With fewer elements, the overhead of each node dominates.
_MIN_CHANNELS = 16


def _decompose_prelu(op: Builder, node: ir.Node) -> ir.Value | None:
    x, slope = get_input(node, 0), get_constant(node.inputs[1])
    shape = get_dims(x) or ()
    if slope is None or not is_float32(x) or estimate_size(shape[1:]) < _MIN_ELEMENTS:
        return None
    count = shape[1] if len(shape) == 4 and isinstance(shape[1], int) else 0
    slopes = to_channel_vector(slope, 4, 1, count) if count >= _MIN_CHANNELS else None
    if slopes is None or count % 4 or not get_producer(x, "Conv", "Add", "BatchNormalization"):
        return op.Add(op.Relu(x), op.Mul(op.Clip(x, None, 0.0), node.inputs[1]))

    def scale_channels(y: ir.Value, factors: np.ndarray) -> ir.Value:
        return op.Conv(y, factors.reshape(-1, 1, 1, 1), group=count, kernel_shape=[1, 1])

    negative_part = op.Relu(scale_channels(x, -np.ones_like(slopes)))
    return op.Add(scale_channels(negative_part, -slopes), op.Relu(x))


RULE = Rule(("PRelu",), _decompose_prelu)
