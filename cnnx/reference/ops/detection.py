"""Object detection ops."""

import numpy as np

from cnnx.reference.ops.registry import Array, op

_BLOCK_SIZE = 128


@op()
def NonMaxSuppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    """Return rows of (batch, class, box) indices, by descending score within each class."""
    limit = 0 if max_output_boxes_per_class is None else max_output_boxes_per_class.item()
    max_iou = 0.0 if iou_threshold is None else iou_threshold.item()
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)

    selected: list[tuple[int, int, int]] = []
    for batch, label in np.ndindex(*scores.shape[:2]):
        candidates = np.argsort(-scores[batch, label], kind="stable")
        if score_threshold is not None:
            candidates = candidates[scores[batch, label, candidates] > score_threshold.item()]
        indices = _select_boxes(low[batch], high[batch], candidates, limit, max_iou)
        selected += [(batch, label, index) for index in indices]
    return np.array(selected, np.int64).reshape(-1, 3)


def _select_boxes(low: Array, high: Array, order: Array, limit: int, max_iou: float) -> list[int]:
    """Examine `order` in blocks, because `limit` is usually reached after few of the boxes."""
    selected: list[int] = []
    for start in range(0, order.size, _BLOCK_SIZE):
        if len(selected) >= limit:
            break
        block = order[start : start + _BLOCK_SIZE]
        rows = np.array([*block, *selected])
        is_overlapping = _compute_iou(low[rows], high[rows], block.size) > max_iou
        is_suppressed = is_overlapping[block.size :].any(0)
        for row, index in enumerate(block):
            if not is_suppressed[row]:
                selected.append(index)
                is_suppressed |= is_overlapping[row]
    return selected[:limit]


def _compute_iou(low: Array, high: Array, count: int) -> Array:
    """Return the intersection over union of each box with the first `count`, or NaN for 0/0."""
    areas = (high - low).prod(1)
    height, width = (
        np.maximum(np.minimum.outer(b, b[:count]) - np.maximum.outer(a, a[:count]), 0)
        for a, b in zip(low.T, high.T, strict=True)
    )
    return height * width / (np.add.outer(areas, areas[:count]) - height * width)
