"""Model the rounding errors of a correct float32 runtime that NumPy's arithmetic does not have.

Each error is injected at the ops that cause it, and propagates. No tolerance is widened globally.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs import RESAMPLED_KEY, SOURCE_DTYPE_KEY
from cnnx.graphs.values import get_attribute
from cnnx.verification.tolerance.accumulation_error import estimate_accumulation_error

EPSILON = float(np.finfo(np.float32).eps)

# Runtimes approximate these ops with a fixed absolute error, however small the result.
_APPROXIMATED_OPS = {"Sigmoid", "Tanh", "Erf", "Softplus", "Elu", "Selu", "Celu", "Sin", "Cos"}
_APPROXIMATED_OPS |= {"LogSoftmax", "LSTM", "GRU", "RNN"}
# NumPy sums pairwise. Runtimes sum sequentially, so their error grows with the term count.
_SUM_OPS = {"ReduceSum", "ReduceMean", "ReduceL2", "GlobalAveragePool", "AveragePool"}
_PRODUCT_OPS = {"Conv", "Gemm", "MatMul"}
_NUMPY_SUM_ERROR = 2 * EPSILON
_UNIFORM_WIDTH = math.sqrt(12)  # The width of a uniform distribution with unit variance.


@dataclass(frozen=True)
class NoiseModel:
    # The relative error that a node's rewrite may add.
    rewrite_errors: Mapping[ir.Node, float] = field(default_factory=dict)
    is_sigmoid_approximated: bool = True  # It is in onnxruntime, but not in TensorFlow.


class RoundingNoiseHook:
    """Injects errors into a float32 run. `as_source` adds the source's 16-bit rounding."""

    def __init__(self, seed: int, as_source: bool, model: NoiseModel):
        self._model, self._as_source = model, as_source
        self._rng = np.random.default_rng(seed)
        self._float16s: set[ir.Value] = set()

    def __call__(self, node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> list[Any]:
        if node.op_type == "Det":  # NumPy factorizes in float64, which hides cancellation.
            (x,) = inputs
            inputs = [x * (1 + EPSILON * self._rng.standard_normal(x.shape, np.float32))]
        outputs = compute(inputs)
        for index, (value, y) in enumerate(zip(node.outputs, outputs, strict=False)):
            if not isinstance(y, np.ndarray) or y.dtype.kind != "f":
                continue
            width = _estimate_error_width(node, inputs, y)
            if node.op_type == "Sigmoid" and not self._model.is_sigmoid_approximated:
                width = 2 * EPSILON * y
            if rewrite_error := self._model.rewrite_errors.get(node):
                width = max(width or 0, rewrite_error * _UNIFORM_WIDTH * _get_rms(y))
            if width is not None:
                y = y + width * (self._rng.random(y.shape, np.float32) - np.float32(0.5))
            if self._as_source and (dtype := value.meta.get(SOURCE_DTYPE_KEY)) is not None:
                y = y.astype(dtype).astype(y.dtype)
            if self._is_float16(node, value):
                self._float16s.add(value)
                y = y.astype("float16").astype(y.dtype)
            outputs[index] = np.asarray(y)
        return outputs

    def _is_float16(self, node: ir.Node, value: ir.Value) -> bool:
        """Return whether `value` is float16, inferring an undeclared dtype from the inputs."""
        if (dtype := value.dtype or get_attribute(node, "to")) is not None:
            return dtype == ir.DataType.FLOAT16
        return any(
            x and (x in self._float16s or x.dtype == ir.DataType.FLOAT16) for x in node.inputs
        )


def estimate_dot_product_error(node: ir.Node, kernel: Sequence[int]) -> float:
    """Return the relative error of a dot product that is summed sequentially, as in TensorFlow."""
    if node.op_type not in _PRODUCT_OPS or not kernel:
        return 0
    if node.op_type == "Conv":
        term_count = math.prod(kernel[1:])
    else:
        term_count = kernel[-1] if get_attribute(node, "transB") else kernel[-2:][0]
    return EPSILON * math.sqrt(term_count) / 10


def _get_rms(y: np.ndarray) -> float:
    return math.sqrt(np.square(y[np.isfinite(y)], dtype="float64").sum() / max(y.size, 1))


def _estimate_error_width(node: ir.Node, inputs: list[Any], y: np.ndarray) -> Any:
    """Return the width of the uniform error to add to `y`, or None."""
    if node.op_type in _APPROXIMATED_OPS:
        return EPSILON
    if node.op_type in _SUM_OPS and y.size:
        typical = np.abs(y) * (EPSILON * math.sqrt(inputs[0].size / y.size) / 4)
        return np.maximum(typical, _UNIFORM_WIDTH * estimate_accumulation_error(node, inputs, y))
    if node.op_type == "InstanceNormalization":
        return _UNIFORM_WIDTH * estimate_accumulation_error(node, inputs, y)
    if RESAMPLED_KEY in node.outputs[0].meta:
        return EPSILON * max(*inputs[1].shape, *y.shape[1:]) * _get_rms(y) * _UNIFORM_WIDTH
    if node.op_type in ("DFT", "STFT"):  # Runtimes compute the twiddle factors in float32.
        return EPSILON * math.sqrt(max(y.shape[1:])) * _get_rms(y) * _UNIFORM_WIDTH
    if node.op_type in _PRODUCT_OPS:
        error = estimate_dot_product_error(node, inputs[1].shape)
        return error * _UNIFORM_WIDTH * _get_rms(y) if error > _NUMPY_SUM_ERROR else None
    if node.op_type == "Resize" and get_attribute(node, "mode", "nearest") != "nearest" and y.size:
        # Coordinates are float32, so they are exact only if sizes change by a power of two.
        sizes = [(a, b) for a, b in zip(inputs[0].shape, y.shape, strict=True) if a != b]
        is_aligned = get_attribute(node, "coordinate_transformation_mode") == "align_corners"
        inexact = [a for a, b in sizes if is_aligned or math.log2(b / a) % 1]
        return EPSILON * max(inexact) * float(inputs[0].std()) / 2 if inexact else None
    return None
