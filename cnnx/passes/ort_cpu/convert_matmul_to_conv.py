"""A Dense layer on the output of a Conv or pool is a 1x1 Conv, which needs no Transposes.

After a LayerNormalization it needs one, but is still faster: it fuses the bias and a residual Add.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_pointwise_conv, move_channels_first, move_channels_last
from cnnx.graphs.values import get_constant, get_dims, get_input, get_producer, is_float32
from cnnx.passes.fusion.fold_affine import has_constant_matrix
from cnnx.passes.layout.op_rules import skip_elementwise_ops
from cnnx.passes.layout.views import get_axis_mapping
from cnnx.passes.rewriting import Rule

_TO_CHANNELS_LAST = (0, 2, 3, 1)
_SQUEEZES = ("Squeeze", "Unsqueeze", "Reshape")


def _convert_matmul_to_conv(op: Builder, node: ir.Node) -> ir.Value | None:
    x, weights = get_input(node, 0), get_constant(node.inputs[1])
    shape = get_dims(x) or ()
    if weights is None or len(shape) not in (3, 4) or not is_float32(x):
        return None
    if not has_constant_matrix(node) or not _is_from_nchw(x):
        return None
    nchw = move_channels_first(op, op.Unsqueeze(x, [1]) if len(shape) == 3 else x)
    y = move_channels_last(op, build_pointwise_conv(op, nchw, weights))
    return op.Squeeze(y, [1]) if len(shape) == 3 else y


def _is_from_nchw(x: ir.Value) -> bool:
    """Trace `x` through activations, a LayerNormalization, reductions and axes of size 1."""
    start = skip_elementwise_ops(x)
    if norm := get_producer(start, "LayerNormalization"):
        start = skip_elementwise_ops(get_input(norm, 0))
    while node := get_producer(start, "ReduceMean", "ReduceMax", *_SQUEEZES):
        if node.op_type in _SQUEEZES and get_axis_mapping(node) is None:
            return False
        start = skip_elementwise_ops(get_input(node, 0))
    node = get_producer(start, "Transpose")
    return node is not None and tuple(node.attributes.get_ints("perm", ())) == _TO_CHANNELS_LAST


RULE = Rule(("MatMul",), _convert_matmul_to_conv)
