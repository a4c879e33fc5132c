"""The hybrid kernels of a dynamic-range file: integer weights, and inputs rounded at run time.

A hybrid kernel rounds each row or sample of its float input to 8 bits, with a scale that it
computes from that row. The zero point is an integer, so it does not change the rounded values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

from cnnx.sources.tflite.flatbuffer_model import (
    OMITTED_INPUT,
    STATE_INPUTS,
    TfliteModel,
    TfliteOperator,
    TfliteSubgraph,
)

RECURRENT_OPERATORS = tuple(
    f"{direction}DIRECTIONAL_SEQUENCE_{cell}"
    for direction in ("UNI", "BI")
    for cell in ("LSTM", "RNN")
)
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_HYBRID_OPERATORS = (*_CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL", *RECURRENT_OPERATORS)
_HYBRID_OPERATORS += tuple(STATE_INPUTS)
_DEQUANTIZE_VERSION = 5  # This operator version supports per-channel scales.
# The optimized 4-bit kernel, which is always symmetric, needs this many units and input channels.
_MIN_4BIT_SHAPE = (4, 32)


@dataclass(frozen=True)
class DynamicQuantizer:
    """How a hybrid kernel rounds its input `input_index`: the values along `axes` share a scale."""

    input_index: int
    axes: tuple[int, ...]
    is_symmetric: bool
    row_size: int | None = None  # If set, the kernel first reshapes its input to such rows.

    def round_tensor(self, x: tf.Tensor) -> tf.Tensor:
        if self.row_size and x.shape[-1] != self.row_size:
            x = tf.reshape(x, [-1, self.row_size])
        high = tf.maximum(tf.reduce_max(x, self.axes, keepdims=True), 0)
        low = tf.minimum(tf.reduce_min(x, self.axes, keepdims=True), 0)
        step = tf.maximum(high, -low) / 127 if self.is_symmetric else (high - low) / 255
        scale = tf.maximum(step, np.finfo("float32").tiny)
        return tf.round(x / scale) * scale

    def compute_integers(self, x: np.ndarray, scratch: Sequence[np.ndarray] = ()) -> np.ndarray:
        """Return LiteRT's integers for `x`, minus their zero points.

        The direction of a tie depends on the CPU, so a `scratch` tensor of the kernel that holds
        the integers takes precedence.
        """
        x = x.reshape(-1, self.row_size) if self.row_size else x
        high, low = (f(x, self.axes, keepdims=True, initial=0) for f in (np.max, np.min))
        zero_point = np.zeros_like(high)
        with np.errstate(all="ignore"):
            if self.is_symmetric:
                inverse = 127 / np.maximum(high, -low)
            else:
                scale = (high.astype("float64") - low) / 255
                from_min, from_max = -128 - low / scale, 127 - high / scale
                is_min_closer = 128 + abs(low / scale) < 127 + abs(high / scale)
                zero_point = _round_half_away(np.where(is_min_closer, from_min, from_max))
                inverse = 1 / scale.astype("float32")
            integers = (_round_half_away(x * inverse) + zero_point).clip(-128, 127)
        for array in scratch:
            if array.size == x.size and not (abs(array.reshape(x.shape) - integers) > 1).any():
                integers = array.reshape(x.shape)
                break
        return np.nan_to_num(integers - zero_point).astype("int16")


def _round_half_away(x: np.ndarray) -> np.ndarray:
    return np.trunc(x + np.copysign(0.5, x))


def get_dynamic_quantizer(
    graph: TfliteSubgraph, operator: TfliteOperator
) -> DynamicQuantizer | None:
    """Return how `operator` rounds its input, or None if it has no hybrid kernel."""
    op_type, options = operator.op_type, operator.raw.builtinOptions
    index = 2 if op_type == "TRANSPOSE_CONV" else 0
    if op_type not in _HYBRID_OPERATORS:
        return None
    x = graph.tensors[operator.inputs[index]]
    # An LSTM's input 1 is optional.
    weights = graph.tensors[operator.inputs[2 if op_type.endswith("LSTM") else 1]]
    if x.dtype != np.float32 or weights.dtype.kind not in "iu":
        return None
    if op_type in _CONVOLUTIONS:
        is_per_tensor = weights.quantization and np.ptp(weights.quantization.scale) == 0
        is_plain = op_type == "CONV_2D" and x.shape[-1] == weights.shape[-1]
        return DynamicQuantizer(index, (1, 2, 3), bool(is_per_tensor and is_plain))
    is_symmetric = not getattr(options, "asymmetricQuantizeInputs", False)
    if op_type != "FULLY_CONNECTED":
        return DynamicQuantizer(0, (-2 if getattr(options, "adjX", False) else -1,), is_symmetric)
    row_size = weights.raw.shape[-1]
    is_4bit = weights.raw.type == schema.TensorType.INT4
    if is_4bit and weights.block_scales is None and row_size % 2 == 0:
        is_symmetric |= bool((weights.raw.shape >= np.array(_MIN_4BIT_SHAPE)).all())
    return DynamicQuantizer(0, (-1,), is_symmetric, int(row_size))


def list_hybrid_weights(graph: TfliteSubgraph, operator: TfliteOperator) -> list[int]:
    if get_dynamic_quantizer(graph, operator) is None:
        return []
    indices = dict.fromkeys(index for index in operator.inputs if index != OMITTED_INPUT)
    return [index for index in indices if graph.tensors[index].dtype.itemsize == 1]


def retype_legacy_weights(model: TfliteModel) -> None:
    """Declare as int8 the hybrid weights that old converters declare as uint8."""
    weights = [
        graph.tensors[index].raw
        for graph in model.subgraphs
        for operator in graph.operators
        for index in list_hybrid_weights(graph, operator)
        if graph.tensors[index].raw.type == schema.TensorType.UINT8
    ]
    for tensor in weights:
        tensor.type = schema.TensorType.INT8
    if weights:
        model.reload_subgraphs()


def dequantize_weights(content: bytes) -> bytes:
    """Return the file `content` with a DEQUANTIZE for each weight of a hybrid kernel.

    LiteRT then runs float kernels, which do not round their inputs.
    """
    model = TfliteModel(content)
    for graph in model.subgraphs:
        operators: list[Any] = []
        for operator in graph.operators:
            weights = list_hybrid_weights(graph, operator)
            added = {index: _add_dequantize(model, graph, index) for index in weights}
            remapped = {index: node.outputs[0] for index, node in added.items()}
            operator.raw.inputs = [remapped.get(index, index) for index in operator.inputs]
            operators += [*added.values(), operator.raw]
        graph.raw.operators = operators
    model.reload_subgraphs()
    return model.to_bytes()


def _add_dequantize(model: TfliteModel, graph: TfliteSubgraph, index: int) -> Any:
    tensor = graph.tensors[index].raw
    output = graph.add_tensor(tensor.shape, "float32", name=tensor.name)
    return model.create_operator("DEQUANTIZE", [index], [output], _DEQUANTIZE_VERSION)
