"""Extend real handlers to complex tensors, represented as real ones with a last axis of size 2."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.translate.dtype_mapping import COMPLEX_AWARE_OPS

# These imports register the real handlers, which must exist before they are extended.
from cnnx.translate.handlers import elementwise, indexing, linear, reduction, shapes  # noqa: F401
from cnnx.translate.registry import HANDLERS, Handler, TfNode, register_handler

type ComplexParts = tuple[ir.Value, ir.Value]
_COMPONENTWISE_OPS = """Add AddN AddV2 BroadcastTo ConcatV2 Cumsum ExpandDims Fill GatherNd GatherV2
    Mean MirrorPad Neg Pack Pad PadV2 Reshape ReverseV2 Roll Select SelectV2 Slice Split SplitV
    Squeeze Sub Sum Tile Transpose Unpack ZerosLike"""


def split_complex(op: Builder, z: ir.Value) -> ComplexParts:
    return op.Gather(z, 0, axis=-1), op.Gather(z, 1, axis=-1)


def join_complex(op: Builder, real: ir.Value, imaginary: ir.Value) -> ir.Value:
    return op.Concat(op.Unsqueeze(real, [-1]), op.Unsqueeze(imaginary, [-1]), axis=-1)


def _extend_handler(op_types: str) -> Callable[[Handler], Handler]:
    """Register a handler for complex outputs. Its first argument is the op's real handler."""

    def wrap_handlers(handler: Handler) -> Handler:
        def dispatch_op(real: Handler, op: Builder, node: TfNode, *inputs: ir.Value) -> Any:
            is_complex = node.operation.outputs[0].dtype.is_complex
            return handler(real, op, node, *inputs) if is_complex else real(op, node, *inputs)

        for op_type in op_types.split():
            register_handler(op_type)(partial(dispatch_op, HANDLERS[op_type]))
            COMPLEX_AWARE_OPS.add(op_type)
        return handler

    return wrap_handlers


@_extend_handler(_COMPONENTWISE_OPS)
def translate_componentwise(real: Handler, op: Builder, node: TfNode, *inputs: ir.Value) -> Any:
    pairs = [
        split_complex(op, x) if tensor.dtype.is_complex else (x, x)
        for x, tensor in zip(inputs, node.operation.inputs, strict=True)
    ]
    first, second = (real(op, node, *component) for component in zip(*pairs, strict=True))
    if isinstance(first, ir.Value):
        return join_complex(op, first, second)
    return [join_complex(op, *pair) for pair in zip(first, second, strict=True)]


@_extend_handler("Mean")
def translate_complex_mean(real: Handler, op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    """Return 0 for an empty input, as TensorFlow does; the real mean would be NaN."""
    return op.Where(op.Equal(op.Size(inputs[0]), 0), 0, real(op, node, *inputs))


def _emit_product(op: Builder, mul: Handler, x: ComplexParts, y: ComplexParts) -> ir.Value:
    (a, b), (c, d) = x, y
    return join_complex(op, op.Sub(mul(a, c), mul(b, d)), op.Add(mul(a, d), mul(b, c)))


def _negate_imag(op: Builder, z: ComplexParts) -> ComplexParts:
    return z[0], op.Neg(z[1])


@_extend_handler("Mul MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def translate_complex_mul(real: Handler, op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    factors = [
        _negate_imag(op, split_complex(op, z)) if node.attr(flag) else split_complex(op, z)
        for z, flag in zip(inputs, ("adj_x", "adj_y"), strict=True)
    ]
    return _emit_product(op, partial(real, op, node), *factors)


@_extend_handler("Square")
def translate_complex_square(real: Handler, op: Builder, node: TfNode, z: ir.Value) -> ir.Value:
    pair = split_complex(op, z)
    return _emit_product(op, op.Mul, pair, pair)


@_extend_handler("Div RealDiv")
def translate_complex_div(real: Handler, op: Builder, node: TfNode, *inputs: ir.Value) -> ir.Value:
    x, y = inputs
    factors = split_complex(op, x), _negate_imag(op, split_complex(op, y))
    numerator = _emit_product(op, op.Mul, *factors)
    return op.Div(numerator, op.ReduceSum(op.Mul(y, y), [-1]))


@_extend_handler("Exp")
def translate_complex_exp(real: Handler, op: Builder, node: TfNode, z: ir.Value) -> ir.Value:
    exponent, angle = split_complex(op, z)
    modulus = op.Exp(exponent)
    return join_complex(op, op.Mul(modulus, op.Cos(angle)), op.Mul(modulus, op.Sin(angle)))
