"""Translate random ops to ONNX's normal and uniform ops, which draw anew on every call."""

import math
from collections.abc import Callable

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_integers
from cnnx.random_draws import DRAW_KEY
from cnnx.sources import random_ops
from cnnx.sources.random_ops import DISTRIBUTIONS, Distribution
from cnnx.translate.handlers.elementwise import emit_polynomial
from cnnx.translate.handlers.shapes import INT64, emit_dim, emit_vector, to_int64_vector
from cnnx.translate.registry import TfNode, Untranslatable, register_handler

_DOUBLE = ir.DataType.DOUBLE
# erfinv(x) / x as a polynomial in w - 2.5, for w = -log(1 - x^2) < 5, with float32 precision.
# From M. Giles, "Approximating the erfinv function".
_ERFINV_COEFFICIENTS = [
    *(1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087),
    *(-4.39150654e-06, -3.5233877e-06, 3.43273939e-07, 2.81022636e-08),
]
type _DrawEmitter = Callable[[ir.Value, ir.DataType | None], ir.Value]


@register_handler(*DISTRIBUTIONS)
def translate_random(op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    operation, distribution = node.operation, DISTRIBUTIONS[node.type]
    if not random_ops.draws_anew(operation):
        raise Untranslatable(
            "its seed is fixed, and ONNX cannot repeat TensorFlow's numbers. Draw them once into "
            "a weight, or use a keras.random.SeedGenerator to draw anew on every call"
        )
    parameters = [inputs[i] for i in random_ops.list_parameter_indices(operation.op_def)]

    def emit_draws(shape: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        op_type = "RandomNormal" if distribution is Distribution.NORMAL else "RandomUniform"
        if sizes := get_integers(shape):
            draws = op.call(op_type, shape=sizes, dtype=dtype)
        else:
            template = op.Expand(op.constant(0.0), to_int64_vector(op, shape))
            draws = op.call(f"{op_type}Like", template, dtype=dtype)
        op.nodes[-1].metadata_props[DRAW_KEY] = str(random_ops.get_draw_key(operation.node_def))
        return draws

    if distribution is Distribution.CATEGORICAL:
        return op.cast(_emit_categorical(op, emit_draws, *parameters), node.dtype)
    if distribution is Distribution.INTEGER:
        low, high = parameters[1:]
        scaled = op.Mul(emit_draws(parameters[0], _DOUBLE), op.cast(op.Sub(high, low), _DOUBLE))
        return op.Add(low, op.cast(scaled, node.dtype))
    draws = emit_draws(parameters[0], node.dtype)
    is_truncated = distribution is Distribution.TRUNCATED_NORMAL
    return _emit_truncated_normal(op, draws) if is_truncated else draws


def _emit_categorical(
    op: Builder, emit_draws: _DrawEmitter, logits: ir.Value, count: ir.Value
) -> ir.Value:
    """Find the first class whose cumulative probability reaches a threshold in (0, 1]."""
    cumulative = op.CumSum(op.Softmax(logits, axis=1), 1)
    draws = emit_draws(emit_vector(op, emit_dim(op, logits, 0), count), logits.dtype)
    thresholds = op.Mul(op.Sub(1, draws), op.Gather(cumulative, [-1], axis=1))
    is_below = op.Less(op.Unsqueeze(cumulative, [1]), op.Unsqueeze(thresholds, [2]))
    return op.ReduceSum(op.cast(is_below, INT64), [2], keepdims=0)


def _emit_truncated_normal(op: Builder, uniform: ir.Value) -> ir.Value:
    """Invert the distribution function between -2 and 2 standard deviations."""
    x = op.Mul(op.Sub(uniform, 0.5), 2 * math.erf(math.sqrt(2)))
    w = op.Sub(-2.5, op.Log(op.Sub(1, op.Mul(x, x))))
    return op.Mul(op.Mul(emit_polynomial(op, w, _ERFINV_COEFFICIENTS), x), math.sqrt(2))
