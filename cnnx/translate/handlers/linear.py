"""Handlers for matrix products, and for the recurrent node placeholders that tracing inserts."""

import json

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.passes.legalize_dtypes import promote_integer
from cnnx.sources.native_nodes import NATIVE_NODE_OP, NATIVE_NODE_PREFIX
from cnnx.translate.registry import TfNode, Untranslatable, register_handler, require_dims

_T = ir.DataType
_INT8_OFFSET = 128


@register_handler("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def translate_matmul(op: Builder, node: TfNode, a: ir.Value, b: ir.Value) -> ir.Value:
    def emit_operand(x: ir.Value, *flags: str) -> ir.Value:
        if any(node.attr(flag) for flag in flags):
            *batch, rows, columns = range(len(require_dims(x)))
            x = op.Transpose(x, perm=[*batch, columns, rows])
        return x

    a, b = emit_operand(a, "transpose_a", "adj_x"), emit_operand(b, "transpose_b", "adj_y")
    if {a.dtype, b.dtype} <= {_T.INT8, _T.UINT8} and node.dtype == _T.INT32:
        (a, a_zero_point), (b, b_zero_point) = _to_uint8(op, a), _to_uint8(op, b)
        return op.MatMulInteger(a, b, a_zero_point, b_zero_point)
    y = op.MatMul(*(promote_integer(op, op.cast(x, node.dtype)) for x in (a, b)))
    return op.cast(y, node.dtype)


def _to_uint8(op: Builder, x: ir.Value) -> tuple[ir.Value, int]:
    """Return `x` as uint8, and its zero point. Without VNNI, x86's int8 kernels saturate."""
    if x.dtype == _T.UINT8:
        return x, 0
    return op.Cast(op.Add(op.cast(x, _T.INT32), _INT8_OFFSET), to=_T.UINT8), _INT8_OFFSET


@register_handler("Einsum")
def translate_einsum(op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    return op.Einsum(*inputs, equation=node.attr("equation"))


@register_handler(NATIVE_NODE_OP)
def translate_native_node(op: Builder, node: TfNode, *inputs: ir.Value) -> list[ir.Value]:
    token = node.attr("token")
    if not token.startswith(NATIVE_NODE_PREFIX):
        raise Untranslatable("it calls a Python function, which cannot be exported")
    op_type, input_mask, attributes = json.loads(token.removeprefix(NATIVE_NODE_PREFIX))
    remaining = iter(inputs)
    operands = [next(remaining) if is_present else None for is_present in input_mask]
    return op.call(op_type, *operands, outputs=len(node.operation.outputs), **attributes)


@register_handler("Cross")
def translate_cross(op: Builder, node: TfNode, a: ir.Value, b: ir.Value) -> ir.Value:
    def emit_term(x: ir.Value, y: ir.Value) -> ir.Value:
        return op.Mul(op.Gather(x, [1, 2, 0], axis=-1), op.Gather(y, [2, 0, 1], axis=-1))

    return op.Sub(emit_term(a, b), emit_term(b, a))
