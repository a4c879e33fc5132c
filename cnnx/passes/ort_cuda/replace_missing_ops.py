"""Express the ops that have no CUDA kernel through ops that have one."""

import itertools
from functools import reduce

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import (
    get_attribute,
    get_constant,
    get_dims,
    get_input,
    get_optional_input,
    get_producer,
    get_scalar,
    is_float32,
)
from cnnx.passes.rewriting import Rule

_MAX_RANK = 8
_MAX_DFT_LENGTH = 2048  # The matrix of a real signal of this length has 16 MiB.


def _build_cosh(op: Builder, x: ir.Value) -> ir.Value:
    """Square exp(|x| / 2), since exp(|x|) overflows before the result does."""
    root = op.Exp(op.Mul(op.Abs(x), 0.5))
    return op.Add(op.Mul(op.Mul(root, 0.5), root), op.Div(0.5, op.Mul(root, root)))


def _replace_unary_op(op: Builder, node: ir.Node) -> ir.Value:
    x = get_input(node, 0)
    match node.op_type:
        case "Tan":
            return op.Div(op.Sin(x), op.Cos(x))
        case "Sinh":  # A difference of exponentials would cancel near 0.
            return op.Mul(op.Tanh(x), _build_cosh(op, x))
        case "Mish":
            return op.Mul(x, op.Tanh(op.Softplus(x)))
    return _build_cosh(op, x)


def _replace_bitwise_op(op: Builder, node: ir.Node) -> ir.Value | None:
    """The bits of x from `low` up to `high` are x mod 2^high - x mod 2^low."""
    x, mask = get_input(node, 0), get_constant(node.inputs[1])
    if mask is None or mask.ndim or mask.itemsize > 4:
        return None
    wide, bits = op.cast(x, ir.DataType.INT64), int(mask)
    # A negative mask has infinitely many set bits, so subtract those of its complement.
    selected, common = (~bits, wide) if bits < 0 else (bits, op.Mul(wide, 0))
    edges = [i for i in range(selected.bit_length() + 1) if (selected ^ selected << 1) >> i & 1]
    for low, high in itertools.batched(edges, 2, strict=True):
        part = op.Sub(op.Mod(wide, 1 << high), op.Mod(wide, 1 << low))
        common = op.Sub(common, part) if bits < 0 else op.Add(common, part)
    if node.op_type != "BitwiseAnd":
        common = op.Sub(op.Add(wide, bits), op.Mul(common, 1 + (node.op_type == "BitwiseXor")))
    return op.cast(common, x.dtype)


def _replace_integer_matmul(op: Builder, node: ir.Node) -> ir.Value | None:
    """The CUDA kernel takes only int8. Sums of 8-bit products are exact in float64."""
    zero_points = [get_optional_input(node, index) for index in (2, 3)]
    offsets = [0 if value is None else get_scalar(value) for value in zero_points]
    if None in offsets or all(get_input(node, i).dtype == ir.DataType.INT8 for i in (0, 1)):
        return None
    factors = [op.Cast(node.inputs[index], to=ir.DataType.DOUBLE) for index in (0, 1)]
    factors = [op.Sub(x, n) if n else x for x, n in zip(factors, offsets, strict=True)]
    return op.Cast(op.MatMul(*factors), to=ir.DataType.INT32)


def _replace_size_product(op: Builder, node: ir.Node) -> ir.Value | None:
    """Multiply the elements of a short int64 vector, such as a shape that depends on the data."""
    x = get_input(node, 0)
    is_short_vector = get_dims(x) in [(length,) for length in range(1, _MAX_RANK + 1)]
    if x.dtype != ir.DataType.INT64 or not is_short_vector or get_producer(x, "Shape"):
        return None
    if get_attribute(node, "noop_with_empty_axes"):
        return None
    keeps_axis = get_attribute(node, "keepdims", 1)
    indices = range(int((get_dims(x) or ())[0]))
    return reduce(op.Mul, (op.Gather(x, [i] if keeps_axis else i) for i in indices))


def _replace_dft(op: Builder, node: ir.Node) -> ir.Value | None:
    """Multiply by the DFT matrix, with the real and imaginary parts interleaved."""
    x, length_input = get_input(node, 0), get_optional_input(node, 1)
    shape, is_inverse = get_dims(x) or (), get_attribute(node, "inverse", 0)
    is_onesided = get_attribute(node, "onesided", 0)
    if len(shape) < 3 or not is_float32(x) or (is_inverse and is_onesided):
        return None
    if op.graph.opset_imports.get("", 0) >= 20:  # The axis is then an input.
        return None
    axis = get_attribute(node, "axis", 1) % len(shape)
    size, part_count = shape[axis], shape[-1]
    length = size if length_input is None else get_scalar(length_input)
    if not (isinstance(size, int) and isinstance(part_count, int) and isinstance(length, int)):
        return None
    if not 0 < size <= length <= _MAX_DFT_LENGTH:
        return None
    matrix = (np.fft.ifft if is_inverse else np.fft.fft)(np.eye(size, length))
    matrix = matrix[:, None, : length // 2 + 1 if is_onesided else length] * [[1], [1j]]
    weights = np.ascontiguousarray(matrix[:, :part_count], "complex64").view("float32")
    order = [*(i for i in range(len(shape) - 1) if i != axis), axis, len(shape) - 1]
    outer, is_last = [0] * (len(shape) - 2), order == sorted(order)
    rows = op.Reshape(x if is_last else op.Transpose(x, perm=order), [*outer, size * part_count])
    y = op.MatMul(rows, weights.reshape(size * part_count, -1))
    y = op.Reshape(y, [*outer, matrix.shape[-1], 2])
    return y if is_last else op.Transpose(y, perm=np.argsort(order))


RULES = [
    Rule(("Tan", "Sinh", "Cosh", "Mish"), _replace_unary_op),
    Rule(("BitwiseAnd", "BitwiseOr", "BitwiseXor"), _replace_bitwise_op),
    Rule(("MatMulInteger",), _replace_integer_matmul),
    Rule(("ReduceProd",), _replace_size_product),
    Rule(("DFT",), _replace_dft),
]
