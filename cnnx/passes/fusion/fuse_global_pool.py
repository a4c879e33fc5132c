"""A mean or maximum over all spatial axes is a global pool, which has a blocked-layout kernel."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_dims, get_input, get_integers, get_optional_input, is_float32
from cnnx.passes.rewriting import Rule

_POOLS = {"ReduceMean": "GlobalAveragePool", "ReduceMax": "GlobalMaxPool"}


def _fuse_global_pool(op: Builder, node: ir.Node) -> ir.Value | None:
    x, axes = get_input(node, 0), get_integers(get_optional_input(node, 1))
    shape, keepdims = get_dims(x) or (), node.attributes.get_int("keepdims", 1)
    if not is_float32(x) or not axes or len(shape) < 3 or not keepdims:
        return None
    reduced, spatial = {axis % len(shape) for axis in axes}, set(range(2, len(shape)))
    if not reduced <= spatial or any(shape[axis] != 1 for axis in spatial - reduced):
        return None
    return op.call(_POOLS[node.op_type], x)


RULE = Rule(tuple(_POOLS), _fuse_global_pool)
