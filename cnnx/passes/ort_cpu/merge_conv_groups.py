"""Four groups of four channels equal one group of 16 with block-diagonal weights.

That is four times the arithmetic, but onnxruntime's fast kernels require full channel blocks.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.rewriting import Rule

_GROUP_SIZE, _MERGE_COUNT = 4, 4


def _merge_conv_groups(op: Builder, node: ir.Node) -> ir.Value | None:
    conv = Conv.from_node(node)
    if conv is None or len(conv.kernel) != 2 or conv.group % _MERGE_COUNT:
        return None
    if conv.weights.shape[:2] != (conv.group * _GROUP_SIZE, _GROUP_SIZE):
        return None
    filters = np.arange(len(conv.weights))
    weights = np.zeros((len(filters), _MERGE_COUNT, *conv.weights.shape[1:]), "float32")
    weights[filters, filters // _GROUP_SIZE % _MERGE_COUNT] = conv.weights
    weights = weights.reshape(len(filters), -1, *conv.kernel)
    return conv.apply(op, conv.x, weights, group=conv.group // _MERGE_COUNT)


RULE = Rule(("Conv",), _merge_conv_groups)
