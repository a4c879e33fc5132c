"""Import TFLite_Detection_PostProcess: box decoding, and fast or regular suppression."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from flatbuffers import flexbuffers  # type: ignore[import-untyped]

from cnnx.sources.native_nodes import create_native_node
from cnnx.sources.tflite.operator_context import OperatorContext

DETECTION_OPERATOR = "TFLite_Detection_PostProcess"
_MAX_OUTPUT_ROWS = 1 << 20


@dataclass(frozen=True)
class _DetectionOptions:
    """The operator's options, with LiteRT's values for the missing ones."""

    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 100
    use_regular_nms: bool = False
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    num_classes: int = 0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0

    @classmethod
    def parse(cls, data: bytes) -> _DetectionOptions:
        stored = flexbuffers.Loads(data)
        defaults = {k: v for k, v in asdict(cls()).items() if stored.get(k) is not None}
        return cls(**{name: type(default)(stored[name]) for name, default in defaults.items()})

    @property
    def row_count(self) -> int:
        return self.max_detections * self.max_classes_per_detection


def import_detection(op: OperatorContext) -> list[tf.Tensor]:
    """Return the boxes, classes, scores and detection count. Unused rows contain zeros."""
    options = _DetectionOptions.parse(op.custom_options)
    encodings, scores = (tf.squeeze(op[index], 0) for index in (0, 1))
    if not 0 < options.max_detections <= options.row_count <= _MAX_OUTPUT_ROWS:
        raise ValueError(
            "max_detections * max_classes_per_detection must be from 1 to "
            f"{_MAX_OUTPUT_ROWS}, but is {options.row_count}"
        )
    if (first_class := scores.shape[-1] - options.num_classes) not in (0, 1):
        raise ValueError(f"num_classes is {options.num_classes} for {scores.shape[-1]} scores")
    boxes = _decode_boxes(encodings, op[2], options)
    suppress = _suppress_per_class if options.use_regular_nms else _suppress_across_classes
    indices, classes, top_scores = suppress(boxes, scores[:, first_class:], options)
    count = tf.shape(indices)[:1]
    top_boxes = tf.gather(boxes, indices)
    if not options.use_regular_nms:
        # Each detection has `max_classes_per_detection` rows, even if there are fewer classes.
        width = classes.shape[1]
        padding = [[0, 0], [0, options.max_classes_per_detection - width]]
        top_boxes = tf.pad(tf.tile(top_boxes[:, None], [1, width, 1]), [*padding, [0, 0]])
        classes, top_scores = tf.pad(classes, padding), tf.pad(top_scores, padding)
    return [
        _pad_rows(top_boxes, [1, options.row_count, 4]),
        _pad_rows(tf.cast(classes, tf.float32), [1, options.row_count]),
        _pad_rows(top_scores, [1, options.row_count]),
        tf.cast(count, tf.float32),
    ]


def _decode_boxes(encodings: Any, anchors: Any, options: _DetectionOptions) -> tf.Tensor:
    """Return (ymin, xmin, ymax, xmax) rows. Columns of `encodings` after the fourth are unused."""
    sizes = anchors[:, 2:]
    centers = encodings[:, :2] / [options.y_scale, options.x_scale] * sizes + anchors[:, :2]
    half_sizes = tf.exp(encodings[:, 2:4] / [options.h_scale, options.w_scale]) * sizes * 0.5
    return tf.concat([centers - half_sizes, centers + half_sizes], 1)


def _suppress_across_classes(boxes: Any, scores: Any, options: _DetectionOptions) -> list[Any]:
    """Suppress by each box's best score; return the box indices and their best classes."""
    best_scores = tf.reduce_max(scores, 1)[None]
    indices = _select_boxes(boxes, best_scores, options.max_detections, options)[:, 2]
    width = min(options.max_classes_per_detection, options.num_classes)
    # onnxruntime's TopK requires at least one row, so a constant row is appended.
    rows = tf.pad(tf.gather(scores, indices), [[0, 1], [0, 0]])
    top_scores, classes = tf.math.top_k(rows, width)
    return [indices, classes[:-1], top_scores[:-1]]


def _suppress_per_class(boxes: Any, scores: Any, options: _DetectionOptions) -> list[Any]:
    """Suppress within each class; return the box indices, classes and scores of the best ones."""
    scores = tf.transpose(scores)
    limit = min(options.detections_per_class, options.max_detections)
    selected = _select_boxes(boxes, scores, limit, options)[:, 1:]
    candidates = tf.gather_nd(scores, selected)
    padded = tf.pad(candidates, [[0, options.max_detections]], constant_values=-np.inf)
    order = tf.math.top_k(padded, options.max_detections).indices[: tf.shape(candidates)[0]]
    selected = tf.gather(selected, order)
    return [selected[:, 1], selected[:, 0], tf.gather(candidates, order)]


def _select_boxes(boxes: Any, scores: Any, limit: int, options: _DetectionOptions) -> tf.Tensor:
    """Return a (0, class index, box index) row for each box that is not suppressed."""
    # LiteRT keeps a score that equals the threshold, and ONNX does not. A subnormal threshold may
    # be flushed to zero.
    threshold = np.nextafter(np.float32(options.nms_score_threshold), -np.inf, dtype="float32")
    threshold = threshold if options.nms_score_threshold else -np.finfo("float32").tiny
    thresholds = (tf.constant([x], tf.float32) for x in (options.nms_iou_threshold, threshold))
    operands = [boxes[None], scores[None], tf.constant([limit], tf.int64), *thresholds]
    return create_native_node("NonMaxSuppression", operands, tf.int64, [None, 3])


def _pad_rows(rows: tf.Tensor, shape: list[int]) -> tf.Tensor:
    size = int(np.prod(shape))
    return tf.reshape(tf.pad(tf.reshape(rows, [-1]), [[0, size]])[:size], shape)
