"""Dense layers between two (N, C, 1, 1) tensors are 1x1 Convs, which need no Reshapes.

A squeeze-and-excitation block then stays in the blocked layout.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_pointwise_conv
from cnnx.graphs.values import get_constant, get_dims, get_input, get_producer, is_float32
from cnnx.passes.fusion.fold_affine import has_constant_matrix
from cnnx.passes.matchers.activation import ActivationMatch
from cnnx.passes.matchers.arithmetic import to_channel_vector
from cnnx.passes.rewriting import Rule

_MAX_LAYERS = 3


def _convert_squeeze_excitation_to_conv(op: Builder, reshape: ir.Node) -> ir.Value | None:
    matrix, feature_map = get_input(reshape, 0), reshape.outputs[0]
    is_scale = any(consumer.op_type == "Mul" for consumer in reshape.successors())
    if not is_scale or not _is_unsqueezed(feature_map, matrix) or not is_float32(matrix):
        return None
    return _build_convs(op, matrix, _MAX_LAYERS)


def _is_unsqueezed(feature_map: ir.Value, matrix: ir.Value) -> bool:
    shape = get_dims(matrix) or ()
    return len(shape) == 2 and "" not in shape and get_dims(feature_map) == (*shape, 1, 1)


def _build_convs(op: Builder, matrix: ir.Value, max_layers: int) -> ir.Value | None:
    if reshape := get_producer(matrix, "Reshape"):
        return reshape.inputs[0] if _is_unsqueezed(get_input(reshape, 0), matrix) else None
    activation = ActivationMatch.from_output(matrix) if len(matrix.consumers()) == 1 else None
    dense = activation and get_producer(activation.x, "Gemm", "MatMul")
    if not activation or not dense or not max_layers or not has_constant_matrix(dense):
        return None
    weights, bias = get_constant(dense.inputs[1]), get_constant(next(iter(dense.inputs[2:]), None))
    assert weights is not None
    bias = None if bias is None else to_channel_vector(bias, 2, -1, weights.shape[1])
    if bias is None and any(dense.inputs[2:]):
        return None
    x = _build_convs(op, get_input(dense, 0), max_layers - 1)
    return x and activation.apply(op, build_pointwise_conv(op, x, weights, bias))


RULE = Rule(("Reshape",), _convert_squeeze_excitation_to_conv)
