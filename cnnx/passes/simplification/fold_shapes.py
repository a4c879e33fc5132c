"""Replace computed shapes with constants, using Reshape's 0 (copy) and -1 (infer) sizes."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.symbolic_shapes import (
    Size,
    get_static_value,
    get_symbolic_shape,
    get_symbolic_value,
    infer_reshape_sizes,
)
from cnnx.graphs.values import get_attribute, get_input, get_integers, sole_producer
from cnnx.passes.rewriting import Rule


def _fold_shape_arithmetic(op: Builder, node: ir.Node) -> ir.Value | None:
    array = get_static_value(node.outputs[0])
    return None if array is None else op.constant(array)


def _fold_reshape_target(op: Builder, node: ir.Node) -> ir.Value | None:
    sizes = infer_reshape_sizes(node) or get_symbolic_shape(node.outputs[0])
    if sizes is None or any(size.factor <= 0 for size in sizes):
        return None
    x = get_input(node, 0)
    previous = sole_producer(x, "Reshape")
    for source in (get_input(previous, 0), x) if previous else (x,):
        shape = get_symbolic_shape(source) or []
        target = [
            size.factor if not size.symbols else 0 if shape[i : i + 1] == [size] else -1
            for i, size in enumerate(sizes)
        ]
        # If a copied axis is empty, -1 is ambiguous. Allow that only if the original had a -1.
        original = get_symbolic_value(get_input(node, 1)) or ()
        if target.count(-1) > 1 or ({0, -1} <= set(target) and Size(-1) not in original):
            continue
        is_same = target == get_integers(node.inputs[1]) and not get_attribute(node, "allowzero")
        if source is x and is_same:
            return None
        return source if shape == sizes and shape else op.Reshape(source, target)
    return None


RULES = [
    Rule(("Shape", "Gather", "Slice", "Concat", "Mul", "ReduceProd"), _fold_shape_arithmetic),
    Rule(("Reshape",), _fold_reshape_target),
]
