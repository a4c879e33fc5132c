"""Estimate the error of a long float32 sum whose terms are added sequentially, as in runtimes.

Rounding errors mostly cancel, but those of a repeated term, such as a ReLU's zero minus the mean,
have the same sign and grow with the term count. So the error is measured on the actual terms.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.values import get_attribute

_MIN_TERMS = 256  # A shorter sum stays within the default tolerance of sums.


def estimate_accumulation_error(node: ir.Node, inputs: list[Any], y: np.ndarray) -> Any:
    """Return the accumulation error of each element of `y`, the output of `node`, or 0."""
    x = inputs[0]
    if node.op_type == "InstanceNormalization" and math.prod(x.shape[2:]) >= _MIN_TERMS:
        rows = x.reshape(-1, math.prod(x.shape[2:]))
        return _measure_sum_error(np.square(rows - rows.mean(1, keepdims=True))) * np.abs(y) / 2
    if node.op_type == "AveragePool" and y.size:
        # Each channel's first elements stand for the terms of its windows.
        term_count = math.prod(get_attribute(node, "kernel_shape"))
        rows = x.reshape(-1, math.prod(x.shape[2:]))[:, :term_count]
        return _measure_sum_error(rows) * np.abs(y) if term_count >= _MIN_TERMS else 0
    is_sum = node.op_type in ("ReduceSum", "ReduceMean", "GlobalAveragePool")
    if not is_sum or not y.size or x.size < _MIN_TERMS * y.size:
        return 0
    axes = _get_axes(node, inputs)
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(y.size, -1)
    magnitudes = np.abs(rows).sum(1) if node.op_type == "ReduceSum" else np.abs(rows).mean(1)
    return _measure_sum_error(rows) * magnitudes.reshape(y.shape)


def _get_axes(node: ir.Node, inputs: list[Any]) -> list[int]:
    all_axes = list(range(inputs[0].ndim))
    if node.op_type == "GlobalAveragePool":
        return all_axes[2:]
    axes = inputs[1] if inputs[1:] and inputs[1] is not None else get_attribute(node, "axes", ())
    return np.ravel(axes).tolist() or all_axes


def _measure_sum_error(rows: np.ndarray) -> float:
    """Return the error relative to the absolute sum, as an RMS over `rows` to reduce variance."""
    errors = rows.cumsum(1, dtype="float32")[:, -1] - rows.sum(1, dtype="float64")
    ratios = errors / np.abs(rows).sum(1, dtype="float64")
    return math.sqrt(np.square(ratios[np.isfinite(ratios)]).sum() / max(len(rows), 1))
