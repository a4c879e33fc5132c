"""Keras's upsampling, an Unsqueeze, Tile and Reshape for each axis, equals a nearest Resize."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_nearest_resize, get_nearest_scales
from cnnx.graphs.symbolic_shapes import Size, get_symbolic_shape, infer_reshape_sizes
from cnnx.graphs.values import get_input, get_integers, get_producer, is_float32, sole_producer
from cnnx.passes.rewriting import Rule


def _fuse_upsampling(op: Builder, reshape: ir.Node) -> ir.Value | None:
    tile = sole_producer(reshape.inputs[0], "Tile")
    unsqueeze = tile and get_producer(tile.inputs[0], "Unsqueeze")
    if tile is None or unsqueeze is None:
        return None
    axes, repeats = get_integers(unsqueeze.inputs[1]), get_integers(tile.inputs[1])
    x = get_input(unsqueeze, 0)
    shape = get_symbolic_shape(x)
    if not is_float32(x) or shape is None or repeats is None or axes is None or len(axes) != 1:
        return None
    new_axis = axes[0] % len(repeats)
    count = repeats.pop(new_axis)
    if new_axis == 0 or count < 1 or set(repeats) != {1}:
        return None
    repeats[new_axis - 1] = count
    output_shape = [size * Size(factor) for size, factor in zip(shape, repeats, strict=True)]
    if output_shape not in (infer_reshape_sizes(reshape), get_symbolic_shape(reshape.outputs[0])):
        return None
    return build_nearest_resize(op, x, repeats)


def _merge_resizes(op: Builder, second: ir.Node) -> ir.Value | None:
    first = sole_producer(second.inputs[0], "Resize")
    inner, outer = first and get_nearest_scales(first), get_nearest_scales(second)
    if first is None or not inner or not outer:
        return None
    scales = [a * b for a, b in zip(inner, outer, strict=True)]
    return build_nearest_resize(op, get_input(first, 0), scales)


RULES = [Rule(("Reshape",), _fuse_upsampling), Rule(("Resize",), _merge_resizes)]
