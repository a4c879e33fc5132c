"""onnxruntime's CPU provider on x86, whose convolutions use the blocked NCHWc layout."""

from functools import partial

from cnnx.options import TargetName
from cnnx.passes.ort_cpu import (
    convert_matmul_to_conv,
    convert_squeeze_excitation_to_conv,
    decompose_bilinear_resize_conv,
    decompose_conv_transpose,
    decompose_max_pool,
    decompose_mish,
    decompose_nearest_resize_conv,
    decompose_prelu,
    expand_channel_broadcast,
    fold_input_transpose,
    merge_conv_groups,
    prevent_skip_layer_norm_fusion,
    select_integer_kernels,
    split_conv_inputs,
    split_conv_kernel_rows,
)
from cnnx.passes.ort_cpu.pad_channels import count_float_padding, pad_channels
from cnnx.passes.ort_cpu.split_conv_outputs import split_conv_outputs
from cnnx.passes.rewriting import ModelPass, RewritePass
from cnnx.passes.simplification import convert_einsum_to_matmul
from cnnx.targets.shared_passes import build_target_pipeline
from cnnx.targets.target import MAX_UNSATURATED_WEIGHT, Target

_BLOCK_SIZES = (8, 16)  # With AVX2, and with AVX-512.
FILTER_SET_SIZES = (32, 64)  # The numbers of filters that a Conv assigns to one thread.
_FLOAT_RULES = [
    convert_squeeze_excitation_to_conv.RULE,
    expand_channel_broadcast.RULE,
    decompose_nearest_resize_conv.RULE,
    decompose_bilinear_resize_conv.RULE,
    decompose_conv_transpose.STRIDED_RULE,
    split_conv_kernel_rows.RULE,
    split_conv_inputs.create_rule(_BLOCK_SIZES),
    merge_conv_groups.RULE,
    fold_input_transpose.create_rule(min(_BLOCK_SIZES)),
    decompose_prelu.RULE,
    *decompose_mish.RULES,
    convert_einsum_to_matmul.RULE,
    prevent_skip_layer_norm_fusion.RULE,
]

X86 = Target(
    name=TargetName.X86,
    passes=(
        *build_target_pipeline(
            fusion_rules=[convert_matmul_to_conv.RULE],
            folding_rules=[decompose_conv_transpose.UNSTRIDED_RULE],
            reordering_rules=[decompose_max_pool.RULE],
        ),
        RewritePass(select_integer_kernels.create_rules(MAX_UNSATURATED_WEIGHT)),
    ),
    float_passes=(
        ModelPass(split_conv_outputs, max(_BLOCK_SIZES)),
        RewritePass(_FLOAT_RULES),
        ModelPass(pad_channels, partial(count_float_padding, block_sizes=_BLOCK_SIZES)),
    ),
)
