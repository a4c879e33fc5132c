"""An unfolded per-channel x s + t is one BatchNormalization with unit statistics.

That op traverses the tensor once and, unlike an Add, supports onnxruntime's blocked layout.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_dims, get_input, get_producer, sole_producer
from cnnx.passes.matchers.arithmetic import match_affine, to_channel_vector
from cnnx.passes.rewriting import Rule

_EPSILON = 2**-10  # With a variance of 1 - _EPSILON, the divisor is exactly 1.


def _convert_affine_to_batch_norm(op: Builder, add: ir.Node) -> ir.Value | None:
    outer = match_affine(add)
    mul = outer and sole_producer(outer.base, "Mul")
    inner = mul and match_affine(mul)
    if not outer or not inner or inner.scale.size == 1:
        return None
    shape = get_dims(inner.base) or ()
    if len(shape) < 3 or not isinstance(count := shape[1], int) or _is_from_matmul(inner.base):
        return None
    scale, shift = (to_channel_vector(a, len(shape), 1, count) for a in (inner.scale, outer.shift))
    if scale is None or shift is None:
        return None
    statistics = (np.full(count, value, "float32") for value in (0, 1 - _EPSILON))
    weights = (array.astype("float32") for array in (scale, shift))
    return op.BatchNormalization(inner.base, *weights, *statistics, epsilon=_EPSILON)


def _is_from_matmul(value: ir.Value) -> bool:
    """onnxruntime 1.20 fuses a MatMul of any rank and a BatchNormalization into a Gemm."""
    while node := get_producer(value, "Reshape", "Transpose"):
        value = get_input(node, 0)
    return get_producer(value, "MatMul") is not None


RULE = Rule(("Add",), _convert_affine_to_batch_norm)
