"""onnxruntime-web on WebAssembly, whose matrix product is the limit."""

import math

import onnx_ir as ir

from cnnx.graphs.values import get_dims, get_input
from cnnx.options import TargetName
from cnnx.passes.ort_cpu import (
    decompose_conv_transpose,
    decompose_max_pool,
    decompose_mish,
    decompose_nearest_resize_conv,
)
from cnnx.passes.ort_web import expand_depthwise_conv, vectorize_activations
from cnnx.passes.ort_web.select_winograd import select_winograd
from cnnx.passes.rewriting import ModelPass, RewritePass
from cnnx.passes.simplification import convert_crop_to_slice, convert_einsum_to_matmul
from cnnx.targets.shared_passes import build_target_pipeline
from cnnx.targets.target import Target

_MIN_INT8_FILTER_SIZE = 128
_DECOMPOSITION_RULES = [
    decompose_nearest_resize_conv.RULE,
    convert_crop_to_slice.RULE,
    decompose_conv_transpose.STRIDED_RULE,
    *decompose_mish.RULES,
    convert_einsum_to_matmul.RULE,
]


def _is_slow_in_int8(node: ir.Node) -> bool:
    """An integer Conv requantizes each output without SIMD. Only a large filter amortizes that."""
    filter_shape = (get_dims(get_input(node, 1)) or ())[1:] if node.op_type == "Conv" else None
    return filter_shape is not None and math.prod(map(int, filter_shape)) < _MIN_INT8_FILTER_SIZE


WEB = Target(
    name=TargetName.WEB,
    passes=build_target_pipeline(
        folding_rules=[decompose_conv_transpose.UNSTRIDED_RULE],
        reordering_rules=[decompose_max_pool.RULE],
    ),
    float_passes=(RewritePass(_DECOMPOSITION_RULES),),
    expansion_passes=(
        ModelPass(select_winograd),
        RewritePass([expand_depthwise_conv.RULE]),
        RewritePass(vectorize_activations.RULES),
    ),
    is_slow_in_int8=_is_slow_in_int8,
)
