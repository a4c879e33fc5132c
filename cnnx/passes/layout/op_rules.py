"""The layout-agnostic ops, each with a planner that adapts its axes to a physical layout."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_nearest_resize, get_nearest_scales, get_pad_widths
from cnnx.graphs.op_traits import ELEMENTWISE_OPS
from cnnx.graphs.values import (
    get_attribute,
    get_attributes,
    get_constant,
    get_input,
    get_integers,
    get_optional_input,
    get_rank,
    get_scalar,
)
from cnnx.passes.layout.views import Layout

REDUCTION_OPS = frozenset(f"Reduce{name}" for name in ("L2", "Max", "Mean", "Min", "Prod", "Sum"))

# Emits a node from its data inputs in the physical layout. Returns the outputs and their layout.
type NodeEmitter = Callable[[Builder, list[ir.Value]], tuple[list[ir.Value], Layout]]


def get_data_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that have the node's layout, or [] if the op requires a fixed layout."""
    if node.op_type == "Concat" or (node.op_type in ELEMENTWISE_OPS and node.op_type != "Clip"):
        return [value for value in node.inputs if value is not None]
    return [get_input(node, 0)] if node.op_type in _PLANNERS else []


def skip_elementwise_ops(value: ir.Value) -> ir.Value:
    """Return the input of the elementwise chain that ends in `value`, following first operands."""
    while (node := value.producer()) is not None and node.op_type in ELEMENTWISE_OPS:
        operands = get_data_inputs(node)
        value = next((x for x in operands if get_constant(x) is None), operands[0])
    return value


def create_emitter(node: ir.Node, layout: Layout) -> NodeEmitter | None:
    """Return an emitter that runs `node` in `layout`, or None if the op does not support it."""
    return _PLANNERS[node.op_type](node, layout)


def _to_physical_axes(layout: Layout, axes: list[int] | None) -> list[int] | None:
    indices = [layout.axes[axis] for axis in axes or ()]
    return [i for i in indices if i is not None] if indices and None not in indices else None


def _plan_clone(
    node: ir.Node, layout: Layout, rest: list[Any] | None = None, **overrides: Any
) -> NodeEmitter:
    """`rest` replaces the inputs after the data inputs, and `overrides` replaces attributes."""
    rest = list(node.inputs[len(get_data_inputs(node)) :]) if rest is None else rest
    arguments = get_attributes(node) | overrides | {"outputs": len(node.outputs)}
    return lambda op, inputs: (op.call(node.op_type, *inputs, *rest, **arguments), layout)


def _plan_quantization(node: ir.Node, layout: Layout) -> NodeEmitter | None:
    if get_scalar(node.inputs[1]) is not None:
        return _plan_clone(node, layout)
    is_per_axis = get_rank(get_input(node, 1)) == 1
    axes = _to_physical_axes(layout, [get_attribute(node, "axis", 1)]) if is_per_axis else None
    return _plan_clone(node, layout, axis=axes[0]) if axes else None


def _plan_axis_op(node: ir.Node, layout: Layout) -> NodeEmitter | None:
    is_softmax = node.op_type.endswith("Softmax")
    axes = _to_physical_axes(layout, [get_attribute(node, "axis", -1 if is_softmax else 0)])
    # onnxruntime adds two Transposes for a Softmax on any axis but the last.
    if axes is None or (is_softmax and axes != [layout.rank - 1]):
        return None
    return _plan_clone(node, layout, axis=axes[0])


def _plan_reduction(node: ir.Node, layout: Layout) -> NodeEmitter | None:
    is_arg_op, axis = node.op_type.startswith("Arg"), get_attribute(node, "axis", 0)
    logical_axes = [axis] if is_arg_op else get_integers(get_optional_input(node, 1))
    if (axes := _to_physical_axes(layout, logical_axes)) is None:
        return None
    if not get_attribute(node, "keepdims", 1):
        layout = Layout(tuple(i for i in layout.axes if i not in axes), layout.rank)
    if is_arg_op:
        return _plan_clone(node, layout, [], axis=axes[0], keepdims=1)
    return _plan_clone(node, layout, [sorted(axes)], keepdims=1)


def _plan_slice(node: ir.Node, layout: Layout) -> NodeEmitter | None:
    axes = _to_physical_axes(layout, get_integers(get_optional_input(node, 3)))
    return _plan_clone(node, layout, [*node.inputs[1:3], axes, *node.inputs[4:]]) if axes else None


def _plan_gather(node: ir.Node, layout: Layout) -> NodeEmitter | None:
    if get_rank(get_input(node, 1)) == 1:
        return _plan_axis_op(node, layout)
    index = get_constant(node.inputs[1])
    axes = _to_physical_axes(layout, [get_attribute(node, "axis", 0)])
    if index is None or index.ndim or axes is None:
        return None
    # The physical axis remains with size 1, as in a reduction.
    layout = Layout(tuple(i for i in layout.axes if i not in axes), layout.rank)
    return _plan_clone(node, layout, [index.reshape(1)], axis=axes[0])


def _plan_pad(node: ir.Node, layout: Layout) -> NodeEmitter | None:
    widths = get_pad_widths(node)
    if widths is None or not layout.can_represent(tuple(1 + abs(widths).sum(0))):
        return None
    pads = [width for row in widths.tolist() for width in layout.to_physical_order(row, 0)]
    return _plan_clone(node, layout, [pads, *node.inputs[2:3]])


def _plan_resize(node: ir.Node, layout: Layout) -> NodeEmitter | None:
    factors = get_nearest_scales(node)
    if factors is None or not layout.can_represent(tuple(factors)):
        return None
    scales = layout.to_physical_order(factors, 1)
    return lambda op, inputs: ([build_nearest_resize(op, inputs[0], scales)], layout)


_PLANNERS: dict[str, Callable[[ir.Node, Layout], NodeEmitter | None]] = {
    **dict.fromkeys(ELEMENTWISE_OPS, _plan_clone),
    **dict.fromkeys((*REDUCTION_OPS, "ArgMax", "ArgMin"), _plan_reduction),
    **dict.fromkeys(("Concat", "Split", "Softmax", "LogSoftmax"), _plan_axis_op),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _plan_quantization),
    "Gather": _plan_gather,
    "Pad": _plan_pad,
    "Resize": _plan_resize,
    "Slice": _plan_slice,
}
