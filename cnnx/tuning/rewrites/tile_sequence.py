"""Split a long 1-D sequence into overlapping tiles, one per thread.

onnxruntime parallelizes a Conv over rows, and a sequence has only one. A subgraph of Convs, pools,
Resizes and elementwise ops can instead run on tiles that are stacked as rows. Outputs near a cut
are invalid, and the overlapping tile supplies them. Padding at the sequence's ends is unchanged.
"""

import math
from dataclasses import dataclass

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import remove_dead_code, replace_value
from cnnx.graphs.op_helpers import get_nearest_scales
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.values import get_attribute, get_attributes, get_constant, get_input
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.matchers.sequence import get_sequence_length, is_position_invariant

_MAX_OVERHEAD = 1.4  # The total length of the tiles, divided by the length of the sequence.

type _Halos = dict[ir.Value, _Halo]


@dataclass(frozen=True)
class _Halo:
    """A value's length, its stride in the subgraph's input, and its invalid steps at each cut."""

    length: int
    stride: int = 1
    left: int = 0
    right: int = 0


def tile_sequences(
    model: ir.Model, tile_count: int, max_filter_count: int | None = None
) -> ir.Model | None:
    """Return a copy of `model` with each long sequence subgraph tiled, or None if there is none.

    Convs with more than `max_filter_count` filters are skipped: they parallelize over filters.
    """
    model, tiled_nodes = model.clone(), set[ir.Node]()
    for node in list(model.graph):
        x = get_input(node, 0) if node not in tiled_nodes and Conv.from_node(node) else None
        if x is not None and (length := get_sequence_length(x)):
            nodes, halos = _find_subgraph(x, length, tile_count, max_filter_count or math.inf)
            if any(map(Conv.from_node, nodes)) and tiled_nodes.isdisjoint(nodes):
                _tile_subgraph(x, nodes, halos, tile_count)
                tiled_nodes.update(nodes)
    remove_dead_code(model)
    return model if tiled_nodes else None


def _find_subgraph(
    x: ir.Value, length: int, tile_count: int, max_filter_count: float
) -> tuple[list[ir.Node], _Halos]:
    """Return the nodes that depend only on `x` and stay within `_MAX_OVERHEAD`, and their halos."""
    assert x.graph is not None
    nodes, halos = [], {x: _Halo(length)}
    for node in x.graph:
        if len(node.outputs) != 1 or not (halo := _propagate_halo(node, halos)):
            continue
        if (conv := Conv.from_node(node)) and len(conv.weights) > max_filter_count:
            continue
        step = _compute_tile_step([*halos.values(), halo], tile_count)
        if step > 0 and tile_count * (length - (tile_count - 1) * step) <= _MAX_OVERHEAD * length:
            nodes.append(node)
            halos[node.outputs[0]] = halo
    return nodes, halos


def _compute_tile_step(halos: list[_Halo], tile_count: int) -> int:
    """Return the maximum distance between tile starts that is a multiple of every stride."""
    lcm = math.lcm(*(halo.stride for halo in halos))
    return min((h.length - h.left - h.right) * h.stride // tile_count for h in halos) // lcm * lcm


def _propagate_halo(node: ir.Node, halos: _Halos) -> _Halo | None:
    inputs = [halos[x] for x in node.inputs if x in halos]
    if not inputs or node.domain or not (length := get_sequence_length(node.outputs[0])):
        return None
    arrays = [get_constant(x) for x in node.inputs if x is not None and x not in halos]
    if any(array is None for array in arrays) or len({(h.length, h.stride) for h in inputs}) > 1:
        return None
    if node.op_type in ("Conv", "MaxPool", "AveragePool"):
        return _propagate_window_halo(node, inputs[0], length)
    if factors := get_nearest_scales(node):
        (halo,), factor = inputs, factors[3]
        upsampled = _Halo(length, halo.stride // factor, halo.left * factor, halo.right * factor)
        return None if halo.stride % factor else upsampled
    left, right = max(h.left for h in inputs), max(h.right for h in inputs)
    return _Halo(length, inputs[0].stride, left, right) if is_position_invariant(node) else None


def _propagate_window_halo(node: ir.Node, halo: _Halo, length: int) -> _Halo | None:
    conv = Conv.from_node(node)
    kernel = conv.kernel if conv else get_attribute(node, "kernel_shape")
    pads = get_attribute(node, "pads", [0] * 4)
    if kernel is None or kernel[0] != 1 or pads[0] or pads[2] or get_attribute(node, "ceil_mode"):
        return None
    if get_attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    stride, dilation = (get_attribute(node, name, [1, 1])[1] for name in ("strides", "dilations"))
    last_valid = (halo.length - halo.right - 1 + pads[1] - (kernel[1] - 1) * dilation) // stride
    left = -(-(halo.left + pads[1]) // stride)
    return _Halo(length, halo.stride * stride, left, max(length - 1 - last_valid, 0))


def _create_builder(node: ir.Node) -> Builder:
    assert node.graph is not None
    return Builder(node.graph, get_layers(node), before=node)


def _tile_subgraph(x: ir.Value, nodes: list[ir.Node], halos: _Halos, tile_count: int) -> None:
    step, op = _compute_tile_step(list(halos.values()), tile_count), _create_builder(nodes[0])
    width = halos[x].length - (tile_count - 1) * step
    tiles = (op.Slice(x, [row * step], [row * step + width], [3]) for row in range(tile_count))
    tiled = {x: op.Concat(*tiles, axis=2)}
    for node in nodes:
        attributes = get_attributes(node)
        if "strides" in attributes:  # TensorFlow's 1-D ops may have a stride on the unit axis too.
            attributes["strides"] = [1, attributes["strides"][1]]
        inputs = [value and tiled.get(value, value) for value in node.inputs]
        tiled[node.outputs[0]] = _create_builder(node).call(node.op_type, *inputs, **attributes)
    for node in nodes:  # Outputs without a consumer outside the subgraph become dead code.
        value, halo, op = node.outputs[0], halos[node.outputs[0]], _create_builder(node)
        starts = [0] + [halo.left] * (tile_count - 1)
        ends = [halo.left + step // halo.stride] * (tile_count - 1) + [halo.length]
        bounds = enumerate(zip(starts, ends, strict=True))
        parts = (op.Slice(tiled[value], [row, a], [row + 1, b], [2, 3]) for row, (a, b) in bounds)
        replace_value(value, op.Concat(*parts, axis=3), op)
