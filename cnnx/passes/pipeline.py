"""The order of the universal passes, into which a target inserts its own rules.

onnxscript's default rules are excluded: they match constants within a tolerance, so
`Log(x + 1e-8)` would become `Log(x)`.
"""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.passes.fusion import (
    fold_affine,
    fold_flatten_transpose,
    fold_input_scale,
    fold_padding,
    fuse_channel_shuffle,
    fuse_clip,
    fuse_gemm,
    fuse_global_pool,
    fuse_group_norm,
    fuse_hard_swish,
    fuse_layer_norm,
    fuse_prelu,
    fuse_upsampling,
)
from cnnx.passes.layout.propagation import propagate_layout
from cnnx.passes.reordering import commute_pointwise_conv, sink_batch_norm
from cnnx.passes.reordering.hoist_slice import hoist_slice
from cnnx.passes.reordering.hoist_stride import hoist_stride
from cnnx.passes.rewriting import MATCH_COUNTS, ModelPass, RewritePass, Rule
from cnnx.passes.simplification import (
    fold_shapes,
    remove_no_ops,
    remove_reshape_pairs,
)
from cnnx.passes.simplification.fold_constants import fold_constants
from cnnx.passes.weights.sharing import mark_shared_weights

_SIMPLIFICATION_RULES = [*remove_no_ops.RULES, *fold_shapes.RULES]
_FUSION_RULES = [
    fuse_clip.RULE,
    fuse_hard_swish.RULE,
    *fuse_layer_norm.RULES,
    *fuse_upsampling.RULES,
    *fuse_group_norm.RULES,
    remove_reshape_pairs.RULE,
    fuse_channel_shuffle.RULE,
]
_FOLDING_RULES = [
    fold_padding.RULE,
    fold_affine.RULE,
    fuse_gemm.RULE,
    fold_flatten_transpose.RULE,
    fold_input_scale.RULE,
    fuse_global_pool.RULE,
    fuse_prelu.RULE,
]


def build_pipeline(
    fusion_rules: Sequence[Rule], folding_rules: Sequence[Rule], reordering_rules: Sequence[Rule]
) -> tuple[ir.passes.InPlacePass, ...]:
    """Return the universal passes, with each argument's rules after those of its stage."""
    return (
        ModelPass(fold_constants),
        ModelPass(mark_shared_weights),
        RewritePass([*_SIMPLIFICATION_RULES, *_FUSION_RULES, *fusion_rules]),
        ModelPass(propagate_layout),
        RewritePass([*_SIMPLIFICATION_RULES, *_FOLDING_RULES, *folding_rules]),
        # Folding removes a BatchNormalization, so it precedes the rules that only move one.
        RewritePass([*commute_pointwise_conv.RULES, *sink_batch_norm.RULES, *reordering_rules]),
        ModelPass(hoist_slice),
        ModelPass(hoist_stride),
    )


def run_passes(model: ir.Model, passes: Sequence[ir.passes.InPlacePass]) -> ir.Model:
    """Return a copy of `model` to which `passes` were applied, with their match counts."""
    copy = model.clone()
    copy.meta[MATCH_COUNTS] = Counter()
    try:
        return ir.passes.Sequential(*passes)(copy).model
    except ir.passes.PassError as error:
        if isinstance(error.__cause__, (CnnxError, MemoryError)):
            raise error.__cause__ from None
        raise
