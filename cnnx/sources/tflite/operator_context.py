"""Dequantize a TFLite operator's inputs, and quantize its outputs.

Inside the graph, int8 becomes uint8, with 128 added to the zero point. onnxruntime has uint8
kernels on every CPU, whereas its sums with int8 weights overflow 16 bits without VNNI. It has no
16-bit kernels, so a 16-bit activation is a float32 tensor of integers, minus the zero point.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

from cnnx.errors import CnnxError
from cnnx.quantization_parameters import QuantizationParameters
from cnnx.sources.native_nodes import create_native_node
from cnnx.sources.tflite.dynamic_range import DynamicQuantizer
from cnnx.sources.tflite.flatbuffer_model import TfliteOperator, TfliteSubgraph, TfliteTensor
from cnnx.sources.tflite.weights import emit_quantized_weights, emit_real_weights, to_uint8

_FUSED = schema.ActivationFunctionType
_BOUNDS = {_FUSED.RELU: (0, np.inf), _FUSED.RELU_N1_TO_1: (-1, 1), _FUSED.RELU6: (0, 6)}
_REQUIRED = object()
_PRODUCTS = ("MUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL")
_MAX_MULTIPLIER = 1 << 15  # A product of two 8-bit values has 16 bits.


@dataclass(frozen=True)
class OperatorContext:
    """An operator's options and inputs. `op[i]` is the dequantized input, or None if omitted."""

    options: Any
    inputs: Sequence[TfliteTensor | None]
    values: Sequence[Any]
    output: TfliteTensor
    custom_options: bytes = b""
    intermediates: Sequence[TfliteTensor] = ()
    quantizer: DynamicQuantizer | None = None  # Set if a hybrid kernel's rounding is reproduced.

    def __getitem__(self, index: int) -> Any:
        tensor, value = self.inputs[index], self.values[index]
        if tensor is None:
            return None
        if self._has_integer_kernel(index):
            return self.get_weights(index, range(value.ndim))
        x = self.get_real_value(index)
        is_rounded = self.quantizer and index == self.quantizer.input_index
        return self.quantizer.round_tensor(x) if self.quantizer and is_rounded else x

    def get_real_value(self, index: int) -> tf.Tensor:
        """Return input `index` dequantized, without a DequantizeLinear for a constant."""
        tensor, value = self.inputs[index], self.values[index]
        assert tensor is not None
        is_constant = isinstance(value, np.ndarray)
        return emit_real_weights(value, tensor) if is_constant else dequantize_tensor(value, tensor)

    @property
    def has_8bit_output(self) -> bool:
        return self.output.quantization is not None and self.output.dtype.itemsize == 1

    def _has_integer_kernel(self, index: int) -> bool:
        """Return whether input `index` is a quantized constant that onnxruntime can use as such."""
        tensor, is_constant = self.inputs[index], isinstance(self.values[index], np.ndarray)
        return bool(tensor and tensor.quantization) and is_constant and self.has_8bit_output

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self.inputs)))

    def has_input(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def get_option(self, name: str, default: Any = _REQUIRED) -> Any:
        if default is _REQUIRED:
            return getattr(self.options, name)
        return getattr(self.options, name, default)

    def get_weights(self, index: int, order: Sequence[int]) -> Any:
        """Return input `index` transposed by `order`; a constant is dequantized afterward."""
        tensor, value = self.inputs[index], self.values[index]
        if not self._has_integer_kernel(index):
            return tf.transpose(self[index], order)
        assert tensor is not None
        return _emit_dequantize(*emit_quantized_weights(value, tensor, order))

    @property
    def output_dtype(self) -> tf.DType:
        return tf.float32 if self.output.quantization else tf.as_dtype(self.output.dtype)


def apply_activation(x: tf.Tensor, fused: int, params: QuantizationParameters | None = None) -> Any:
    if fused == _FUSED.NONE:
        return x
    if fused == _FUSED.TANH:
        return tf.tanh(x)
    low, high = _BOUNDS[fused]
    if params is not None:  # Quantization usually saturates at the activation's bounds.
        limits, quantize = np.iinfo(params.zero_point.dtype), params.to_quantized_units
        if quantize(low) < limits.min + 0.5 and quantize(high) > limits.max - 0.5:
            return x
    if fused == _FUSED.RELU_N1_TO_1:
        return tf.clip_by_value(x, low, high)
    return tf.nn.relu(x) if fused == _FUSED.RELU else tf.nn.relu6(x)


def overflows_multiplier(graph: TfliteSubgraph, operator: TfliteOperator) -> bool:
    """Return whether the output scale is so small that an integer kernel overflows int32.

    A tensor that was zero throughout calibration has such a scale. The file saturates it in
    float32, and the check of the next layer shows that LiteRT's value makes no difference.
    """
    if operator.op_type not in _PRODUCTS:
        return False
    tensors = (graph.tensors[index] for index in (*operator.inputs[:2], operator.outputs[0]))
    a, b, y = (float(x.quantization.scale.max()) if x.quantization else 0 for x in tensors)
    return 0 < _MAX_MULTIPLIER * y < a * b


def quantize_tensor(x: tf.Tensor, tensor: TfliteTensor, in_float32: bool = False) -> tf.Tensor:
    if (params := tensor.quantization) is None:
        return x
    if tensor.dtype.itemsize == 1 and not in_float32:
        return _emit_quantize(x, _shift_zero_point(params))
    if tensor.dtype not in (np.int8, np.uint8, np.int16):
        raise CnnxError(
            f"The tensor {tensor.name!r} is quantized to {tensor.dtype}, but cnnx supports only "
            "8-bit and int16 activations. Export the source model of the TFLite file."
        )
    limits, offset = np.iinfo(tensor.dtype), int(params.zero_point)
    return tf.round(tf.clip_by_value(x / params.scale, limits.min - offset, limits.max - offset))


def dequantize_tensor(x: tf.Tensor, tensor: TfliteTensor) -> tf.Tensor:
    if (params := tensor.quantization) is None:
        return tf.convert_to_tensor(x)
    if x.dtype == tf.float32:
        return x * params.scale
    return _emit_dequantize(x, _shift_zero_point(params))


def round_to_tensor(x: tf.Tensor, tensor: TfliteTensor) -> tf.Tensor:
    return dequantize_tensor(quantize_tensor(x, tensor), tensor)


def get_real_bounds(params: QuantizationParameters) -> tuple[float, float]:
    limits = np.iinfo(params.zero_point.dtype)
    low, high = params.to_real(np.array([limits.min, limits.max]))
    return float(low), float(high)


def to_internal_dtype(x: tf.Tensor, tensor: TfliteTensor) -> tf.Tensor:
    """Convert the subgraph input `x` to uint8 if it is quantized to int8, or float32 if int16."""
    if (params := tensor.quantization) is None or tensor.dtype not in (np.int8, np.int16):
        return x
    if tensor.dtype == np.int16:
        return tf.cast(x, tf.float32) - float(params.zero_point)
    return quantize_tensor(_emit_dequantize(x, params), tensor)


def to_declared_dtype(value: Any, tensor: TfliteTensor) -> tf.Tensor:
    if (params := tensor.quantization) is None or value.dtype == tensor.dtype:
        return tf.convert_to_tensor(value)
    if value.dtype == tf.float32:
        return tf.cast(value + float(params.zero_point), tensor.dtype)
    return _emit_quantize(_emit_dequantize(value, _shift_zero_point(params)), params)


def _emit_quantize(x: tf.Tensor, params: QuantizationParameters) -> tf.Tensor:
    operands = [x, tf.constant(params.scale), tf.constant(params.zero_point)]
    return create_native_node("QuantizeLinear", operands, operands[2].dtype, x.shape)


def _emit_dequantize(value: Any, params: QuantizationParameters) -> tf.Tensor:
    inputs = list(map(tf.convert_to_tensor, (value, params.scale, params.zero_point)))
    axis = params.axis if params.scale.ndim else None
    return create_native_node("DequantizeLinear", inputs, tf.float32, inputs[0].shape, axis=axis)


def _shift_zero_point(params: QuantizationParameters) -> QuantizationParameters:
    return replace(params, zero_point=to_uint8(params.zero_point))
