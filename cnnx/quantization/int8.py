"""Insert QuantizeLinear/DequantizeLinear pairs, which onnxruntime fuses into integer kernels."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import apply_replacements
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.values import get_attribute, get_attributes, get_constant, get_input, get_rank
from cnnx.quantization import int8_lowerings as lowerings
from cnnx.quantization.calibration import Interval
from cnnx.quantization.op_support import (
    HARD_SWISH_BOUND,
    MERGE_OPS,
    find_swish_consumer,
    get_clamp_bounds,
    get_data_inputs,
    is_data_movement,
    is_weighted,
)
from cnnx.quantization.parameter_selection import UINT8_MAX, Int8Weights, Uint8Parameters
from cnnx.quantization.partitioning import QuantizedRegions
from cnnx.targets.target import MAX_UNSATURATED_WEIGHT


@dataclass
class Int8Scheme:
    """Build int8 variants of `model` that differ in the nodes left in float32."""

    model: ir.Model
    ranges: Mapping[str, Interval]
    channel_means: Mapping[str, np.ndarray]
    max_weight: int
    is_plain: bool = False  # Only wrap each node in quantizers, as every runtime expects.
    _cache: dict[tuple[str | None, Uint8Parameters], Int8Weights] = field(default_factory=dict)

    def select_layers(self, excluded: Collection[str] = ()) -> list[ir.Node]:
        """Return the quantized nodes that can be excluded. Other nodes depend on their inputs."""
        graph = self.model.graph
        nodes = QuantizedRegions(graph, self.ranges, excluded).nodes
        return [n for n in graph if n in nodes and (is_weighted(n) or n.op_type in MERGE_OPS)]

    def build_model(self, excluded: Collection[str]) -> ir.Model:
        model = self.model.clone()
        _Int8Lowering(self, model, QuantizedRegions(model.graph, self.ranges, excluded)).run()
        return model

    def build_cpu_model(self, excluded: Collection[str]) -> ir.Model:
        return self.build_model(excluded)

    def quantize_weights(self, node: ir.Node, input_qparams: Uint8Parameters) -> Int8Weights:
        """Quantize with output channels first, and cache the result for later search steps."""
        if (key := (node.name, input_qparams)) not in self._cache:
            weights, bias, *_ = *map(get_constant, node.inputs[1:]), None
            assert weights is not None
            if node.op_type != "Conv" and not get_attribute(node, "transB"):
                weights = weights.T
            bias = np.broadcast_to(0.0 if bias is None else bias.ravel(), len(weights))
            means, scale = self.channel_means[str(node.outputs[0].name)], input_qparams.scale
            self._cache[key] = Int8Weights.from_float(weights, bias, scale, means, self.max_weight)
        return self._cache[key]


class _Uint8Value(NamedTuple):
    value: ir.Value
    qparams: Uint8Parameters

    def dequantize(self, op: Builder) -> ir.Value:
        return op.DequantizeLinear(self.value, *self.qparams)


def _quantize_value(op: Builder, x: ir.Value, qparams: Uint8Parameters) -> _Uint8Value:
    if (array := get_constant(x)) is not None:
        return _Uint8Value(op.constant(qparams.quantize_array(array)), qparams)
    return _Uint8Value(op.QuantizeLinear(x, *qparams), qparams)


def _build_scalar(op: Builder, scalar: float) -> ir.Value:
    qparams = Uint8Parameters.from_range(Interval(scalar, scalar))
    return _quantize_value(op, op.constant(np.float32(scalar)), qparams).dequantize(op)


class _Int8Lowering:
    """Add integer nodes beside the float nodes, then redirect the float nodes' consumers."""

    def __init__(self, scheme: Int8Scheme, model: ir.Model, regions: QuantizedRegions):
        self._scheme, self._model, self._regions = scheme, model, regions
        self._quantized: dict[ir.Value, _Uint8Value] = {}
        self._sigmoids: dict[ir.Value, ir.Value] = {}
        self._replacements: dict[ir.Value, tuple[ir.Value, Builder]] = {}

    def run(self) -> None:
        nodes = list(self._model.graph)
        for node in nodes:
            if node in self._regions.nodes and node.outputs[0] not in self._replacements:
                self._lower_node(node)
        apply_replacements(self._model, self._replacements)
        for node in nodes:
            if node.graph and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
                self._insert_fusion_barrier(node)

    def _lower_node(self, node: ir.Node) -> None:
        clamp = self._regions.find_fused_clamp(node)
        layers = [*get_layers(node), *(get_layers(clamp) if clamp else [])]
        op, output = Builder(self._model.graph, layers, before=node), (clamp or node).outputs[0]
        inputs = [self._quantize_input(op, value) for value in get_data_inputs(node)]
        if node.op_type in ("Gemm", "MatMul"):
            self._replacements[output] = self._lower_dense(op, node, inputs[0]), op
            return
        if self._scheme.is_plain and node.op_type == "Sigmoid":
            # OpenCV 5 miscomputes a Sigmoid between two quantizers.
            self._sigmoids[output] = op.Sigmoid(inputs[0].dequantize(op))
            self._replacements[output] = self._sigmoids[output], op
            return
        if self._scheme.is_plain:
            y = self._lower_plain_node(op, node, inputs, output)
        elif is_data_movement(node):
            y = _Uint8Value(_lower_data_movement(op, node, inputs[0]), inputs[0].qparams)
        elif node.op_type == "HardSigmoid":
            alpha, beta = get_attribute(node, "alpha", 0.2), get_attribute(node, "beta", 0.5)
            y = _build_hard_sigmoid(op, inputs[0], alpha, beta)
        else:
            qparams = Uint8Parameters.from_range(self._regions.get_range(output))
            y = _Uint8Value(self._lower_requantizing_node(op, node, inputs, qparams), qparams)
        self._quantized[output] = y
        self._replacements[output] = y.dequantize(op), op

    def _lower_plain_node(
        self, op: Builder, node: ir.Node, inputs: list[_Uint8Value], output: ir.Value
    ) -> _Uint8Value:
        qparams, attributes = inputs[0].qparams, get_attributes(node)
        if node.op_type == "Conv":
            y = _build_conv(op, inputs[0], self._scheme.quantize_weights(node, qparams), attributes)
        else:
            pairs = zip(get_data_inputs(node), inputs, strict=True)
            operands = [self._sigmoids.get(value) or x.dequantize(op) for value, x in pairs]
            y = op.call(node.op_type, *operands, *node.inputs[len(inputs) :], **attributes)
        if not is_data_movement(node):
            qparams = Uint8Parameters.from_range(self._regions.get_range(output))
        return _quantize_value(op, y, qparams)

    def _quantize_input(self, op: Builder, value: ir.Value) -> _Uint8Value:
        if value not in self._quantized:
            qparams = Uint8Parameters.from_range(self._regions.get_range(value))
            self._quantized[value] = _quantize_value(op, value, qparams)
        return self._quantized[value]

    def _lower_requantizing_node(
        self, op: Builder, node: ir.Node, inputs: list[_Uint8Value], qparams: Uint8Parameters
    ) -> ir.Value:
        """Return the output of `node`, quantized with `qparams`."""
        if node.op_type == "Concat" and all(x.qparams == qparams for x in inputs):
            return op.Concat(*(x.value for x in inputs), **get_attributes(node))
        for value, x in zip(get_data_inputs(node), inputs, strict=True):
            if find_swish_consumer(value) is node and (get_rank(value) or 0) > 2:
                return lowerings.lower_swish(op, x.value, x.qparams, qparams)
        if node.op_type != "Conv":
            return _quantize_value(op, _build_weightless_op(op, node, inputs), qparams).value
        x = inputs[0]
        weights = self._scheme.quantize_weights(node, x.qparams)
        if (stem := lowerings.PackedStemConv.from_node(node)) is None:
            return op.QuantizeLinear(_build_conv(op, x, weights, get_attributes(node)), *qparams)
        packed = _Uint8Value(stem.pack_input(op, x.value), x.qparams)
        y = _build_conv(op, packed, *stem.pack_weights(weights))
        return stem.unpack_output(op, op.QuantizeLinear(y, *qparams))

    def _lower_dense(self, op: Builder, node: ir.Node, x: _Uint8Value) -> ir.Value:
        weights = self._scheme.quantize_weights(node, x.qparams)
        transposed = weights._replace(values=np.ascontiguousarray(weights.values.T))
        kernel = _dequantize_kernel(op, transposed, axis=1)
        if node.op_type == "MatMul":
            return op.MatMul(x.dequantize(op), kernel)
        return op.Gemm(x.dequantize(op), kernel, _dequantize_bias(op, weights, x.qparams))

    def _insert_fusion_barrier(self, node: ir.Node) -> None:
        """Stop onnxruntime from quantizing a float `node` that consumes a DequantizeLinear."""
        x = get_input(node, 0)
        while (producer := x.producer()) is not None and is_data_movement(producer):
            x = get_input(producer, 0)
        if producer is not None and producer.op_type == "DequantizeLinear":
            op = Builder(self._model.graph, get_layers(node), before=node)
            node.replace_input_with(0, op.Sum(node.inputs[0]))


def _build_weightless_op(op: Builder, node: ir.Node, inputs: list[_Uint8Value]) -> ir.Value:
    x, is_pool = inputs[0], node.op_type == "AveragePool"
    if is_pool and (conv := lowerings.lower_average_pool(node, MAX_UNSATURATED_WEIGHT)):
        return _build_conv(op, x, *conv)
    if node.op_type == "HardSwish":
        return op.Mul(x.dequantize(op), _build_hard_swish_factor(op, x).dequantize(op))
    if get_clamp_bounds(node):  # A clamp has no integer kernel, but Add saturates its output.
        return op.Add(x.dequantize(op), _build_scalar(op, 0))
    return op.call(node.op_type, *(y.dequantize(op) for y in inputs), **get_attributes(node))


def _build_conv(op: Builder, x: _Uint8Value, weights: Int8Weights, attributes: dict) -> ir.Value:
    data, kernel = x.dequantize(op), _dequantize_kernel(op, weights, axis=0)
    return op.Conv(data, kernel, _dequantize_bias(op, weights, x.qparams), **attributes)


def _dequantize_kernel(op: Builder, weights: Int8Weights, axis: int) -> ir.Value:
    zero_points = np.zeros(len(weights.scales), "int8")
    return op.DequantizeLinear(weights.values, weights.scales, zero_points, axis=axis)


def _dequantize_bias(op: Builder, weights: Int8Weights, input_qparams: Uint8Parameters) -> ir.Value:
    return op.DequantizeLinear(weights.bias, weights.scales * input_qparams.scale, axis=0)


def _lower_data_movement(op: Builder, node: ir.Node, x: _Uint8Value) -> ir.Value:
    if (upsampled := lowerings.lower_upsampling(op, node, x.value)) is not None:
        return upsampled
    operands = list(node.inputs[1:])
    if node.op_type == "Pad":
        operands[1:2] = [op.constant(x.qparams.zero_point)]
    return op.call(node.op_type, x.value, *operands, **get_attributes(node))


def _build_hard_swish_factor(op: Builder, x: _Uint8Value) -> _Uint8Value:
    zero_point = int(x.qparams.zero_point)
    if not math.isclose(zero_point * x.qparams.scale, HARD_SWISH_BOUND, rel_tol=1e-6):
        return _build_hard_sigmoid(op, x, 0.5 / HARD_SWISH_BOUND, 0.5)
    y = x.value if 2 * zero_point >= UINT8_MAX else op.Clip(x.value, None, 2 * zero_point)
    return _Uint8Value(y, Uint8Parameters(np.float32(0.5 / zero_point), np.uint8(0)))


def _build_hard_sigmoid(op: Builder, x: _Uint8Value, alpha: float, beta: float) -> _Uint8Value:
    """Build an Add that saturates to [0, 1 / alpha], and reinterpret its output as [0, 1]."""
    shifted = op.Add(x.dequantize(op), _build_scalar(op, beta / alpha))
    y = _quantize_value(op, shifted, Uint8Parameters.from_range(Interval(0, 1 / alpha)))
    return _Uint8Value(y.value, Uint8Parameters(np.float32(1 / UINT8_MAX), np.uint8(0)))
