"""x g = x Resize(g), where Resize expands an (N, C, 1, 1) scale g to the spatial size of x.

A broadcast Mul makes onnxruntime convert from its blocked layout and back, which costs more than
expanding g. Squeeze-and-excitation blocks have this pattern. The rule also applies to x + g, which
onnxruntime would compute eight elements at a time.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_nearest_resize
from cnnx.graphs.values import get_dims, get_input, get_producer, is_float32
from cnnx.passes.layout.op_rules import skip_elementwise_ops
from cnnx.passes.rewriting import Rule


def _expand_channel_broadcast(op: Builder, node: ir.Node) -> ir.Value | None:
    for index in (0, 1):
        x, scale = get_input(node, index), get_input(node, 1 - index)
        shape = get_dims(x) or ()
        sizes = [size for size in shape[2:] if isinstance(size, int)]
        if len(shape) != 4 or len(sizes) != 2 or sizes == [1, 1] or not is_float32(x):
            continue
        is_per_channel = get_dims(scale) == (*shape[:2], 1, 1)
        if is_per_channel and get_producer(skip_elementwise_ops(scale), "Conv"):
            return op.call(node.op_type, x, build_nearest_resize(op, scale, [1, 1, *sizes]))
    return None


RULE = Rule(("Mul", "Add"), _expand_channel_broadcast)
