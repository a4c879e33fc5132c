"""Match the input channels of a Conv that a Resize produces, and rewrite only those channels.

Other channels of a Concat, such as the skip connection of a U-Net, get a separate Conv.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import sole_producer
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import Rule

_MIN_FILTERS = 16  # Fewer filters would leave most of a vector register unused.

# Returns the biased output for a Conv, a Resize and the weights of its channels, or None.
type ResizeConvRewriter = Callable[[Builder, Conv, ir.Node, np.ndarray], ir.Value | None]


def create_resize_conv_rule(rewriter: ResizeConvRewriter) -> Rule:
    """Return a rule that applies `rewriter` to 2-D Convs that preserve the spatial size."""

    def rewrite_conv(op: Builder, node: ir.Node) -> ir.Value | None:
        conv = Conv.from_node(node)
        if conv is None or len(conv.kernel) != 2 or len(conv.weights) < _MIN_FILTERS:
            return None
        is_same_size = (np.add(conv.pads[:2], conv.pads[2:]) + 1 == conv.kernel).all()
        if not is_same_size or {*conv.strides, *conv.dilations, conv.group} != {1}:
            return None
        parts = conv.split_inputs()
        for index, (part, part_weights) in enumerate(parts):
            resize = sole_producer(part, "Resize")
            if resize is None or (y := rewriter(op, conv, resize, part_weights)) is None:
                continue
            if len(parts) == 1:
                return y
            rest, weights = zip(*parts[:index], *parts[index + 1 :], strict=True)
            others = op.Concat(*rest, axis=1) if len(rest) > 1 else rest[0]
            return op.Add(conv.apply(op, others, np.concatenate(weights, 1), bias=None), y)
        return None

    rewrite_conv.__name__ = rewriter.__name__
    return Rule(("Conv",), rewrite_conv)
