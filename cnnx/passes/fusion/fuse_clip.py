"""Max(Min(x, high), low) = Clip(x, low, high) for scalars low <= high. A Conv can fuse a Clip."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_input, get_rank, get_scalar, is_float32, sole_producer
from cnnx.passes.rewriting import Rule


def _get_bound(node: ir.Node) -> float | None:
    if node.op_type == "Relu":
        return 0.0
    return get_scalar(node.inputs[1]) if len(node.inputs) == 2 else None


def _fuse_clip(op: Builder, outer: ir.Node) -> ir.Value | None:
    is_upper = outer.op_type == "Min"
    inner = sole_producer(outer.inputs[0], *(("Max", "Relu") if is_upper else ("Min",)))
    if inner is None:
        return None
    x = get_input(inner, 0)
    low, high = map(_get_bound, (inner, outer) if is_upper else (outer, inner))
    if low is None or high is None or not low <= high:
        return None
    has_same_rank = get_rank(x) == get_rank(outer.outputs[0])
    return op.Clip(x, low, high) if is_float32(x) and has_same_rank else None


RULE = Rule(("Min", "Max", "Relu"), _fuse_clip)
