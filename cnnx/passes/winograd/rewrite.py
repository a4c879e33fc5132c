"""Rewrite Convs as Winograd convolutions, built from Gather and MatMul.

Activations are flattened to channels-last with one row per pixel. The next Gather's indices account
for any row order, so consecutive layers never restore the spatial layout.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from cnnx.graphs import editing
from cnnx.graphs.builder import Builder
from cnnx.graphs.provenance import get_layers, get_node_layer
from cnnx.graphs.rewrite_error import record_rewrite_error
from cnnx.graphs.values import get_attributes, get_constant, get_dims, get_input, get_scalar
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.winograd.flat_tensor import OUT_OF_BOUNDS, FlatTensor
from cnnx.passes.winograd.single_axis import Winograd1D, build_winograd_1d
from cnnx.passes.winograd.tiling import ConvGeometry, WinogradND
from cnnx.passes.winograd.transforms import compute_transforms

type ConvAlgorithm = WinogradND | Winograd1D
type WinogradPlan = Mapping[ConvGeometry, ConvAlgorithm]
# Takes a new feature map and the value that it replaces, and returns the final replacement.
type LayoutHook = Callable[[Builder, ir.Value, ir.Value], ir.Value]

_ZERO_PRESERVING_OPS = ("Relu", "LeakyRelu", "Elu", "Tanh", "HardSwish")
_BIAS_ROW_LENGTH = 1024


def count_geometries(model: ir.Model) -> Counter[ConvGeometry]:
    convs = filter(None, map(Conv.from_node, model.graph))
    return Counter(filter(None, map(ConvGeometry.from_conv, convs)))


def rewrite_convs(
    model: ir.Model, plan: WinogradPlan, restore_layout: LayoutHook | None = None
) -> int:
    """Return the number of rewritten Convs. The replaced nodes remain as dead code."""
    rewriter = _WinogradRewriter(plan, restore_layout)
    algorithms = {node: a for node in model.graph if (a := rewriter.get_algorithm(node))}
    error = max((algorithm.rounding_error for algorithm in algorithms.values()), default=0)
    record_rewrite_error(model, map(get_node_layer, algorithms), error)
    for node in list(model.graph):
        rewriter.visit_node(node)
    return len(algorithms)


class _WinogradRewriter:
    def __init__(self, plan: WinogradPlan, restore_layout: LayoutHook | None):
        self._plan, self._restore_layout = plan, restore_layout
        self._flattened: dict[ir.Value, FlatTensor] = {}

    def visit_node(self, node: ir.Node) -> None:
        assert node.graph is not None
        op = Builder(node.graph, get_layers(node), before=node)
        x = self._flattened.get(node.inputs[0]) if node.inputs and node.inputs[0] else None
        conv, algorithm = Conv.from_node(node), self.get_algorithm(node)
        if conv and isinstance(algorithm, Winograd1D):
            y = FlatTensor(*build_winograd_1d(op, conv, algorithm))
        elif conv and isinstance(algorithm, WinogradND):
            y = self._build_conv(op, x or FlatTensor.from_feature_map(op, conv.x), conv, algorithm)
        elif x and _is_zero_preserving(node):
            activation = op.call(node.op_type, x.value, *node.inputs[1:], **get_attributes(node))
            y = replace(x, value=activation)
        elif x and _is_small_max_pool(node) and self._has_nd_consumer(node):
            y = _build_max_pool(op, x, node)
        elif x and node.op_type == "Add" and (addend := self._get_flat_addend(node)):
            y = _build_add(op, x, addend)
        else:
            return
        output = y.to_feature_map(op)
        if self._restore_layout:
            output = self._restore_layout(op, output, node.outputs[0])
        editing.replace_value(node.outputs[0], output, op)
        self._flattened[output] = y

    def get_algorithm(self, node: ir.Node) -> ConvAlgorithm | None:
        geometry = ConvGeometry.from_conv(conv) if (conv := Conv.from_node(node)) else None
        return self._plan.get(geometry) if geometry else None

    def _get_flat_addend(self, add: ir.Node) -> FlatTensor | None:
        first, second = get_input(add, 0), get_input(add, 1)
        return self._flattened.get(second) if get_dims(first) == get_dims(second) else None

    def _has_nd_consumer(self, node: ir.Node) -> bool:
        return any(
            isinstance(self.get_algorithm(consumer), WinogradND)
            or (_can_run_flattened(consumer) and self._has_nd_consumer(consumer))
            for consumer in node.successors()
        )

    def _build_conv(
        self, op: Builder, source: FlatTensor, conv: Conv, tiling: WinogradND
    ) -> FlatTensor:
        output_indices, bias = tiling.compute_output_indices(), get_constant(conv.bias)
        weights = tiling.build_weights(op, conv)
        channels, products, filters = map(int, get_dims(weights) or ())
        x, tiles = source.gather_pixels(op, tiling.compute_input_indices()), tiling.tile_count
        rows = np.empty(tiling.geometry.output_size, int)
        is_valid = output_indices != OUT_OF_BOUNDS
        rows.flat[output_indices[is_valid]] = np.flatnonzero(is_valid)
        if products == 1:
            y = op.MatMul(op.Reshape(x, [0, tiles, channels]), op.Squeeze(weights, [1]))
            return FlatTensor(y if bias is None else op.Add(y, conv.bias), rows)
        steps = [compute_transforms(tiling.tile_shape, tiling.tap_counts)]
        if tiling.is_separable:
            axes = zip(tiling.tile_shape, tiling.tap_counts, strict=True)
            steps = [compute_transforms((size,), (taps,)) for size, taps in axes]
        x = _transform_tiles(op, x, [step.inputs for step in steps])
        x = op.Reshape(x, [0, products, tiles, channels])
        if tiling.has_large_weights:
            # onnxruntime prepacks a 2-D constant once, but packs a 3-D constant on every run.
            parts = op.Split(x, axis=1, num_outputs=products, outputs=products)
            y = op.Concat(
                *(op.MatMul(p, op.Gather(weights, i, axis=1)) for i, p in enumerate(parts)), axis=1
            )
        else:
            y = op.MatMul(x, op.Transpose(weights, perm=[1, 0, 2]))
        # An extra all-zero output per tile provides the next Conv's padding without a copy.
        extra = int(self._has_nd_consumer(conv.node) and not tiling.is_separable)
        y = _transform_tiles(op, y, [np.pad(s.outputs, [(0, extra), (0, 0)]) for s in steps])
        outputs = len(output_indices) + extra
        if bias is not None:
            # onnxruntime broadcasts a short row slowly, so one bias row spans several tiles.
            repeats = max(n for n in range(1, _BIAS_ROW_LENGTH // filters + 2) if tiles % n == 0)
            is_output = np.arange(outputs)[:, None, None] < len(output_indices)
            biases = op.Mul(op.Tile(conv.bias, [repeats]), is_output)
            y = op.Add(op.Reshape(y, [0, outputs, tiles // repeats, repeats * filters]), biases)
        y = op.Reshape(y, [0, outputs * tiles, filters])
        return FlatTensor(y, rows, output_indices.size if extra else None)


def _transform_tiles(op: Builder, x: ir.Value, matrices: list[np.ndarray]) -> ir.Value:
    """Multiply the outermost axes of each sample of `x`, in order, by `matrices`."""
    outer_size, inner_size = 1, math.prod(map(int, (get_dims(x) or ())[1:]))
    for matrix in matrices:
        inner_size //= matrix.shape[1]
        x = op.MatMul(matrix, op.Reshape(x, [0, outer_size, matrix.shape[1], inner_size]))
        outer_size *= len(matrix)
    return x


def _can_run_flattened(node: ir.Node) -> bool:
    return node.op_type == "Add" or _is_zero_preserving(node) or _is_small_max_pool(node)


def _build_add(op: Builder, first: FlatTensor, second: FlatTensor) -> FlatTensor:
    """Add in the row order of `first`. The sum has a zero row only if both operands have one."""
    order = np.full(first.row_count, second.zero_row or 0)
    order[first.row_indices] = second.row_indices
    is_aligned = first.row_count == second.row_count and first.zero_row == second.zero_row
    is_aligned = is_aligned and np.array_equal(first.row_indices, second.row_indices)
    y = op.Add(first.value, second.value if is_aligned else second.gather_rows(op, order))
    return FlatTensor(y, first.row_indices, None if second.zero_row is None else first.zero_row)


def _is_zero_preserving(node: ir.Node) -> bool:
    if node.op_type == "Clip" and len(node.inputs) == 3:
        low, high = get_scalar(node.inputs[1]), get_scalar(node.inputs[2])
        return low is not None and high is not None and low <= 0 <= high
    return node.op_type in _ZERO_PRESERVING_OPS


def _is_small_max_pool(node: ir.Node) -> bool:
    if node.op_type != "MaxPool" or len(node.outputs) > 1:
        return False
    attributes = get_attributes(node)
    is_unpadded = not any(attributes.get("pads", ())) and not attributes.get("ceil_mode")
    is_unpadded &= attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    is_undilated = max(attributes.get("dilations", [1])) == 1
    return is_unpadded and is_undilated and math.prod(attributes["kernel_shape"]) <= 4


def _build_max_pool(op: Builder, x: FlatTensor, node: ir.Node) -> FlatTensor:
    kernel = (attributes := get_attributes(node))["kernel_shape"]
    windows = np.lib.stride_tricks.sliding_window_view(x.row_indices, kernel)
    windows = windows[tuple(slice(None, None, s) for s in attributes.get("strides", ()))]
    shape = windows.shape[: len(kernel)]
    y = op.Max(*(x.gather_rows(op, windows[..., *tap]) for tap in np.ndindex(*kernel)))
    return FlatTensor(y, np.arange(math.prod(shape)).reshape(shape))
