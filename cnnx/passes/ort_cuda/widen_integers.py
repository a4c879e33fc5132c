"""An op that only moves or compares integers gives the same result in any dtype that holds them."""

from collections.abc import Callable, Mapping
from functools import partial

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attributes, get_input, get_optional_input
from cnnx.passes.rewriting import Rule

type KernelQuery = Callable[[ir.Node, Mapping[ir.DataType, ir.DataType]], bool]

# By op type, the indices of the inputs that hold data.
_DATA_INPUTS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "DepthToSpace", "SpaceToDepth", "GatherND", "Tile"), (0,)),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"), (0, 1)),
    "Pad": (0, 2),
    "Clip": (0, 1, 2),
    "Where": (1, 2),
}
_INDEX_OR_FLAG_OPS = ("Arg", "Equal", "Less", "Greater")


def _widen_integers(op: Builder, node: ir.Node, has_kernel: KernelQuery) -> ir.Value | None:
    indices = _DATA_INPUTS[node.op_type]
    dtype = get_input(node, indices[0]).dtype
    if dtype is None or dtype.numpy().kind not in "biu" or has_kernel(node, {}):
        return None
    if node.op_type == "Pad" and dtype == ir.DataType.INT64:
        return _pad_halves(op, node)
    if dtype.itemsize > 4 or (node.op_type == "Where" and dtype == ir.DataType.BOOL):
        return None
    exact_float = ir.DataType.FLOAT if dtype.itemsize <= 2 else ir.DataType.DOUBLE
    if not has_kernel(node, {dtype: exact_float}):
        return None
    inputs = [
        x and op.cast(x, exact_float) if i in indices else x for i, x in enumerate(node.inputs)
    ]
    y = op.call(node.op_type, *inputs, **get_attributes(node))
    return y if node.op_type.startswith(_INDEX_OR_FLAG_OPS) else op.cast(y, dtype)


def _pad_halves(op: Builder, node: ir.Node) -> ir.Value:
    """Pad the quotient and the remainder by 2^32 separately, which float64 holds exactly."""

    def split_value(x: ir.Value) -> list[ir.Value]:
        high = op.Div(x, 1 << 32)
        return [
            op.cast(half, ir.DataType.DOUBLE) for half in (high, op.Sub(x, op.Mul(high, 1 << 32)))
        ]

    fill = get_optional_input(node, 2)
    fills = [None, None] if fill is None else split_value(fill)
    high, low = (
        op.cast(
            op.Pad(x, node.inputs[1], value, *node.inputs[3:], **get_attributes(node)),
            ir.DataType.INT64,
        )
        for x, value in zip(split_value(get_input(node, 0)), fills, strict=True)
    )
    return op.Add(op.Mul(high, 1 << 32), low)


def create_rule(has_kernel: KernelQuery) -> Rule:
    return Rule(tuple(_DATA_INPUTS), partial(_widen_integers, has_kernel=has_kernel))
