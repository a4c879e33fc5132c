"""Apply a Winograd plan between Convs that use onnxruntime's NCHWc layout."""

import onnx_ir as ir

from cnnx.graphs.editing import remove_dead_code
from cnnx.passes.winograd.rewrite import WinogradPlan, rewrite_convs
from cnnx.tuning.rewrites.restore_nchwc_layout import ensure_nchwc_layout


def apply_winograd(model: ir.Model, plan: WinogradPlan) -> ir.Model:
    """Return a copy of `model` in which each Conv uses the algorithm that `plan` assigns to it."""
    rewrite_convs(model := model.clone(), plan, ensure_nchwc_layout)
    remove_dead_code(model)
    return model
