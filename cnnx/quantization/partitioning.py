"""Select the nodes that run in int8, and the range of each quantized tensor."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from cnnx.graphs.values import get_attribute, get_constant, get_dims, get_input
from cnnx.quantization.calibration import Interval
from cnnx.quantization.op_support import (
    HARD_SWISH_BOUND,
    find_swish_consumer,
    get_clamp_bounds,
    get_data_inputs,
    has_integer_kernel,
    is_data_movement,
    is_weighted,
)
from cnnx.quantization.parameter_selection import UINT8_MAX

_SIGMOID_BOUND = 8.0  # Beyond this magnitude, Sigmoid is within 0.1 LSB of 0 or 1.
_MAX_RANGE_RATIO = 3.0  # The resolution that a Concat input may lose to share the output's range.
_MIN_HARD_SWISH_ZERO_POINT = 8
_UNBOUNDED = Interval(-math.inf, math.inf)


class QuantizedRegions:
    """A region starts at a Conv and extends through consumers that have integer kernels.

    A dense layer has a quantized input and a float output, so that logits keep their resolution.
    """

    def __init__(self, graph: ir.Graph, ranges: Mapping[str, Interval], excluded: Collection[str]):
        self._ranges = ranges
        self._shared_ranges: dict[ir.Value, Interval] = {}
        self.nodes = self._select_nodes([node for node in graph if node.name not in excluded])
        for node in reversed(graph):
            if node in self.nodes and node.op_type == "Concat":
                self._share_concat_range(node)

    def find_fused_clamp(self, node: ir.Node) -> ir.Node | None:
        """Return the Relu or Clip consumer that the output saturation of `node` implements."""
        consumers = (output := node.outputs[0]).consumers()
        if len(consumers) != 1 or output.is_graph_output() or consumers[0] not in self.nodes:
            return None
        is_requantizing = not is_data_movement(node) and node.op_type != "HardSigmoid"
        return consumers[0] if is_requantizing and get_clamp_bounds(consumers[0]) else None

    def get_range(self, value: ir.Value) -> Interval:
        if (array := get_constant(value)) is not None:
            return Interval(float(array.min(initial=0)), float(array.max(initial=0)))
        if value in self._shared_ranges:
            return self._shared_ranges[value]
        if not (interval := self._ranges.get(str(value.name), _UNBOUNDED)).is_finite:
            return interval
        interval = interval.clip(_get_effective_range(value))
        has_hard_swish = any(consumer.op_type == "HardSwish" for consumer in value.consumers())
        return _align_hard_swish_range(interval) if has_hard_swish else interval

    def _select_nodes(self, nodes: list[ir.Node]) -> set[ir.Node]:
        candidates = []
        quantized: set[ir.Value] = set()
        for node in nodes:
            if is_weighted(node) or _can_extend_region(node, quantized):
                tensors = [*get_data_inputs(node), node.outputs[0]]
                if all(self.get_range(x).is_finite for x in tensors) and _has_finite_weights(node):
                    candidates.append(node)
                    if node.op_type not in ("Gemm", "MatMul"):
                        quantized.add(node.outputs[0])
        # Requantization is profitable only on a path to another quantized weighted layer.
        selected: set[ir.Node] = set()
        for node in reversed(candidates):
            if is_weighted(node) or selected.intersection(node.outputs[0].consumers()):
                selected.add(node)
        for node in candidates:
            is_lossless = is_data_movement(node) or get_clamp_bounds(node)
            if is_lossless and get_input(node, 0).producer() in selected:
                selected.add(node)
        return selected

    def _share_concat_range(self, concat: ir.Node) -> None:
        """Assign the output's range to similar inputs, which then need no requantization."""
        shared = self.get_range((self.find_fused_clamp(concat) or concat).outputs[0])
        for value in get_data_inputs(concat):
            while (node := value.producer()) in self.nodes and node and is_data_movement(node):
                value = get_input(node, 0)
            interval = self.get_range(value)
            bounds = Interval(*((node and get_clamp_bounds(node)) or _UNBOUNDED))
            is_close = shared.high - shared.low <= _MAX_RANGE_RATIO * (interval.high - interval.low)
            if is_close and shared.is_superset(interval) and bounds.is_superset(shared):
                self._shared_ranges.setdefault(value, shared)


def _align_hard_swish_range(interval: Interval) -> Interval:
    """Start `interval` at exactly -3, so that quantized x doubles as HardSwish's sigmoid factor."""
    bound = HARD_SWISH_BOUND
    zero_point = math.floor(UINT8_MAX * bound / (max(interval.high, 0) + bound))
    can_align = -bound <= interval.low <= -bound / 2 and zero_point >= _MIN_HARD_SWISH_ZERO_POINT
    return Interval(-bound, UINT8_MAX * bound / zero_point - bound) if can_align else interval


def _can_extend_region(node: ir.Node, quantized: set[ir.Value]) -> bool:
    if not is_data_movement(node) and not has_integer_kernel(node):
        return False
    floats = [x for x in get_data_inputs(node) if x not in quantized]
    if len(floats) == len(get_data_inputs(node)):
        return False
    # A Mul by a full-size float tensor ends an activation, such as Gelu, that is fused in float.
    return node.op_type != "Mul" or all(get_dims(x) != get_dims(node.outputs[0]) for x in floats)


def _has_finite_weights(node: ir.Node) -> bool:
    arrays = (get_constant(value) for value in node.inputs[1:])
    return not is_weighted(node) or all(x is None or np.isfinite(x).all() for x in arrays)


def _get_effective_range(value: ir.Value) -> Interval:
    """Return the range to which `value` can be clipped without changing any consumer's output."""
    if value.is_graph_output() or not value.uses():
        return _UNBOUNDED
    ranges = [_get_unsaturated_range(consumer, value) for consumer in value.consumers()]
    return Interval(min(low for low, _ in ranges), max(high for _, high in ranges))


def _get_unsaturated_range(consumer: ir.Node, value: ir.Value) -> Interval:
    if bounds := get_clamp_bounds(consumer):
        return Interval(*bounds)
    match consumer.op_type:
        case "HardSwish":
            return Interval(-HARD_SWISH_BOUND, math.inf)
        case "Sigmoid":
            return Interval(-_SIGMOID_BOUND, _SIGMOID_BOUND)
        case "HardSigmoid" if (alpha := get_attribute(consumer, "alpha", 0.2)) > 0:
            beta = get_attribute(consumer, "beta", 0.5)
            return Interval(-beta / alpha, (1 - beta) / alpha)
        case "Mul" if consumer is find_swish_consumer(value):
            return Interval(-_SIGMOID_BOUND, math.inf)
    return _UNBOUNDED
