"""Handlers for losses and metrics that are model outputs. Gradient outputs are not translated."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.translate.handlers.shapes import INT64, emit_dim
from cnnx.translate.registry import TfNode, register_handler


def _gather_label(op: Builder, scores: ir.Value, labels: ir.Value) -> ir.Value:
    return op.GatherElements(scores, op.Unsqueeze(op.cast(labels, INT64), [1]), axis=1)


@register_handler("SoftmaxCrossEntropyWithLogits")
def translate_cross_entropy(
    op: Builder, node: TfNode, logits: ir.Value, labels: ir.Value
) -> ir.Value:
    return op.Neg(op.ReduceSum(op.Mul(labels, op.LogSoftmax(logits)), [1], keepdims=0))


@register_handler("SparseSoftmaxCrossEntropyWithLogits")
def translate_sparse_cross_entropy(
    op: Builder, node: TfNode, logits: ir.Value, labels: ir.Value
) -> ir.Value:
    return op.Neg(op.Squeeze(_gather_label(op, op.LogSoftmax(logits), labels), [1]))


@register_handler("InTopKV2")
def translate_in_top_k(
    op: Builder, node: TfNode, scores: ir.Value, labels: ir.Value, k: ir.Value
) -> ir.Value:
    """Return False for a label that is out of range, and for a row with a non-finite score."""

    def count_per_row(flags: ir.Value) -> ir.Value:
        return op.ReduceSum(op.cast(flags, k.dtype), [1], keepdims=0)

    labels = op.cast(labels, INT64)
    clamped = op.Max(op.Min(labels, op.Sub(emit_dim(op, scores, 1), 1)), 0)
    is_in_top = op.Less(count_per_row(op.Greater(scores, _gather_label(op, scores, clamped))), k)
    is_finite = op.Equal(count_per_row(op.Not(op.Less(op.Abs(scores), np.inf))), 0)
    return op.And(op.And(is_in_top, is_finite), op.Equal(labels, clamped))
