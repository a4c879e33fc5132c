"""The universal passes, with the rules that every target adds for onnxruntime."""

from collections.abc import Sequence

import onnx_ir as ir

from cnnx.passes.ort import canonicalize_gelu, prevent_pad_pool_fusion
from cnnx.passes.ort_cpu import convert_affine_to_batch_norm, sink_activation
from cnnx.passes.pipeline import build_pipeline
from cnnx.passes.rewriting import Rule

_REORDERING_RULES = [
    convert_affine_to_batch_norm.RULE,
    prevent_pad_pool_fusion.RULE,
    sink_activation.RULE,
]


def build_target_pipeline(
    fusion_rules: Sequence[Rule] = (),
    folding_rules: Sequence[Rule] = (),
    reordering_rules: Sequence[Rule] = (),
) -> tuple[ir.passes.InPlacePass, ...]:
    """Each argument's rules follow the shared rules of its stage."""
    return build_pipeline(
        [canonicalize_gelu.RULE, *fusion_rules],
        folding_rules,
        [*_REORDERING_RULES, *reordering_rules],
    )
