"""onnxruntime's CUDA provider, where each node costs a kernel launch and a pass over memory."""

import onnx_ir as ir

from cnnx.options import Provider, TargetName
from cnnx.passes.ort_cpu import (
    convert_matmul_to_conv,
)
from cnnx.passes.ort_cpu.pad_channels import ChannelGroup, pad_channels
from cnnx.passes.ort_cuda import replace_missing_ops, widen_integers
from cnnx.passes.ort_cuda.expand_recurrence import expand_recurrences, has_cudnn_form
from cnnx.passes.rewriting import ModelPass, RewritePass
from cnnx.passes.simplification import convert_einsum_to_matmul
from cnnx.passes.simplification.fold_constants import fold_constants
from cnnx.targets.cuda_kernels import has_kernel
from cnnx.targets.shared_passes import build_target_pipeline
from cnnx.targets.target import Target

_TENSOR_CORE_CHANNELS = 8  # 16 bytes of float16. cuDNN pads other counts with a copy in each call.


def _count_padding(channels: ChannelGroup) -> int:
    """Below half a block, the added memory traffic would exceed that of cuDNN's copy."""
    is_wide = channels.count > _TENSOR_CORE_CHANNELS // 2
    return -channels.count % _TENSOR_CORE_CHANNELS if is_wide else 0


def _expand_unsupported_recurrences(model: ir.Model) -> int:
    if count := expand_recurrences(model, lambda node: not has_cudnn_form(node)):
        fold_constants(model)
    return count


CUDA = Target(
    name=TargetName.CUDA,
    passes=(
        *build_target_pipeline(fusion_rules=[convert_matmul_to_conv.RULE]),
        RewritePass([convert_einsum_to_matmul.RULE]),
        ModelPass(pad_channels, _count_padding),
    ),
    legalization_passes=(
        ModelPass(_expand_unsupported_recurrences),
        RewritePass([*replace_missing_ops.RULES, widen_integers.create_rule(has_kernel)]),
    ),
    has_ort_int8_kernels=False,
    provider=Provider.CUDA,
)
