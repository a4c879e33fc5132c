"""ARM processors, and runtimes other than onnxruntime: only the rewrites that help everywhere."""

import onnx_ir as ir

from cnnx.graphs.values import get_dims, get_input
from cnnx.options import TargetName
from cnnx.passes import portability
from cnnx.passes.ort_cpu import (
    convert_matmul_to_conv,
)
from cnnx.passes.rewriting import ModelPass, RewritePass
from cnnx.passes.simplification import convert_einsum_to_matmul
from cnnx.targets.shared_passes import build_target_pipeline
from cnnx.targets.target import Target

_MIN_INT8_CHANNELS = 4  # Integer dot-product instructions read four channels at once.


def _is_stem(node: ir.Node) -> bool:
    """With a dynamic batch, OpenVINO can also miscompute such a Conv in int8."""
    channel_counts = (get_dims(get_input(node, 0)) or ())[1:2] if node.op_type == "Conv" else ()
    return any(isinstance(count, int) and count < _MIN_INT8_CHANNELS for count in channel_counts)


PORTABLE = Target(
    name=TargetName.PORTABLE,
    passes=build_target_pipeline(fusion_rules=[convert_matmul_to_conv.RULE]),
    float_passes=(RewritePass([convert_einsum_to_matmul.RULE]),),
    legalization_passes=(
        RewritePass(portability.RULES),
        ModelPass(portability.normalize_recurrent_nodes),
    ),
    has_ort_int8_kernels=False,
    is_slow_in_int8=_is_stem,
)
