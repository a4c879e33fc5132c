"""Handlers for non-maximum suppression and CTC decoding, where tf2onnx's results are incorrect."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_scalar
from cnnx.translate.handlers.shapes import emit_dim, emit_vector, to_int64_vector
from cnnx.translate.registry import TfNode, Untranslatable, register_handler, require_dims
from cnnx.translate.tf2onnx_fallback import translate_with_tf2onnx


@register_handler("NonMaxSuppressionV5")
def translate_nms_v5(op: Builder, node: TfNode, *inputs: ir.Value) -> list[ir.Value]:
    if get_scalar(inputs[5]) != 0:
        raise Untranslatable("ONNX has no soft suppression, so soft_nms_sigma must be 0")
    return translate_with_tf2onnx(op, node, *inputs)


@register_handler("CombinedNonMaxSuppression")
def translate_combined_nms(
    op: Builder, node: TfNode, boxes: ir.Value, scores: ir.Value, *limits: ir.Value
) -> list[ir.Value]:
    """Keep detections with scores of 0 or less, which tf2onnx's handler drops."""
    if require_dims(boxes)[2] != 1:
        raise Untranslatable("its boxes must be shared between the classes")
    per_class, count = (to_int64_vector(op, limit) for limit in limits[:2])
    if node.attr("pad_per_class"):
        count = op.Min(count, op.Mul(per_class, emit_dim(op, scores, 2)))
    boxes, scores = op.Squeeze(boxes, [2]), op.Transpose(scores, perm=[0, 2, 1])
    # Each row of `selected` is the (batch index, class index, box index) of one detection.
    selected = op.NonMaxSuppression(boxes, scores, per_class, *limits[2:])
    samples = op.Unsqueeze(op.Range(0, op.Squeeze(emit_dim(op, scores, 0)), 1), [1])
    is_of_sample = op.Equal(samples, op.Gather(selected, 0, axis=1))
    candidates = op.Where(is_of_sample, op.GatherND(scores, selected), -np.inf)
    candidates = op.Pad(candidates, emit_vector(op, 0, 0, 0, count), -np.inf)
    top_scores, indices = op.TopK(candidates, count, axis=1, outputs=2)
    is_valid = op.Greater(top_scores, -np.inf)

    def gather_top_k(rows: ir.Value) -> ir.Value:
        """Gather the top `rows`. Invalid entries read an added row 0, which contains zeros."""
        padded = op.Pad(rows, [1, 0, 0, 0])
        return op.Gather(padded, op.Where(is_valid, op.Add(indices, 1), 0))

    selected_boxes = op.GatherND(boxes, op.Gather(selected, [0, 2], axis=1))
    if node.attr("clip_boxes"):
        selected_boxes = op.Clip(selected_boxes, 0, 1)
    classes = gather_top_k(op.cast(op.Gather(selected, [1], axis=1), scores.dtype))
    return [
        gather_top_k(selected_boxes),
        op.Where(is_valid, top_scores, 0),
        op.Squeeze(classes, [2]),
        op.ReduceSum(op.cast(is_valid, node.get_output_dtype(3)), [1], keepdims=0),
    ]


@register_handler("CTCGreedyDecoder")
def translate_ctc_greedy_decoder(op: Builder, node: TfNode, *inputs: ir.Value) -> list[ir.Value]:
    """Clamp the dense shape to 0; tf2onnx's is negative if every sequence is blank."""
    indices, values, dense_shape, *rest = translate_with_tf2onnx(op, node, *inputs)
    return [indices, values, dense_shape and op.Max(dense_shape, 0), *rest]
