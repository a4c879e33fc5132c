"""Evaluate shape arithmetic symbolically, as products of an integer and dynamic dimensions.

`ir.SymbolicDim` arithmetic would parse and build sympy expressions for every node that is added.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from cnnx.graphs.values import get_constant, get_dims, get_input, get_integers, get_rank

_MAX_ELEMENTS = 16
_MAX_DEPTH = 16
_WIDE_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


@dataclass(frozen=True)
class Size:
    """The product of the integer `factor` and the dynamic dimensions in `symbols`."""

    factor: int
    symbols: tuple[str, ...] = ()

    def __mul__(self, other: Size) -> Size:
        return Size(self.factor * other.factor, tuple(sorted(self.symbols + other.symbols)))

    def divide(self, other: Size) -> Size | None:
        """Return the quotient, or None unless it is an integer for all values of the symbols."""
        symbols, divisors = Counter(self.symbols), Counter(other.symbols)
        if not divisors <= symbols or other.factor == 0 or self.factor % other.factor:
            return None
        return Size(self.factor // other.factor, tuple((symbols - divisors).elements()))

    @property
    def dim(self) -> int | str | None:
        """The equivalent dimension, or None unless the size is an integer or a single symbol."""
        if not self.symbols:
            return self.factor
        return self.symbols[0] if self.factor == 1 and len(self.symbols) == 1 else None


def multiply_sizes(sizes: list[Size]) -> Size:
    return math.prod(sizes, start=Size(1))


def get_symbolic_shape(value: ir.Value) -> list[Size] | None:
    shape = get_dims(value)
    if shape is None or "" in shape:
        return None
    return [Size(dim) if isinstance(dim, int) else Size(1, (dim,)) for dim in shape]


def get_symbolic_value(value: ir.Value, depth: int = 0) -> list[Size] | None:
    """Return the elements of an integer scalar or vector that depends on shapes and constants."""
    if value.dtype not in _WIDE_INTEGERS or get_rank(value) not in (0, 1) or depth > _MAX_DEPTH:
        return None
    if (array := get_constant(value)) is not None:
        return [Size(n) for n in array.ravel().tolist()] if array.size <= _MAX_ELEMENTS else None
    node = value.producer()
    if node is None or node.domain or not node.inputs or node.inputs[0] is None:
        return None
    if node.op_type == "Shape":
        shape = get_symbolic_shape(get_input(node, 0))
        return shape and shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
    first = get_symbolic_value(get_input(node, 0), depth + 1)
    return None if first is None else _evaluate_node(node, first, depth + 1)


def get_static_value(value: ir.Value) -> np.ndarray | None:
    """Return the result of shape arithmetic if it depends on no dynamic dimension."""
    sizes = get_symbolic_value(value)
    if sizes is None or value.dtype is None or any(size.symbols for size in sizes):
        return None
    array = np.array([size.factor for size in sizes]).astype(value.dtype.numpy())
    return array if get_rank(value) else array.reshape(())


def infer_reshape_sizes(reshape: ir.Node) -> list[Size] | None:
    """Return the output sizes of `reshape`, with the entries 0 and -1 resolved."""
    shape = get_symbolic_shape(get_input(reshape, 0))
    target = get_symbolic_value(get_input(reshape, 1))
    if shape is None or target is None:
        return None
    if not reshape.attributes.get_int("allowzero"):
        target = [shape[i] if size == Size(0) else size for i, size in enumerate(target)]
    if Size(-1) in target:
        rest = multiply_sizes(shape).divide(multiply_sizes([s for s in target if s != Size(-1)]))
        return None if rest is None else [rest if size == Size(-1) else size for size in target]
    return target


def infer_output_shape(node: ir.Node) -> tuple[int | str | None, ...] | None:
    """Infer the output shape of a Reshape, Expand or ConstantOfShape from its shape input."""
    if node.op_type == "Reshape":
        sizes = infer_reshape_sizes(node)
    else:
        sizes = get_symbolic_value(get_input(node, len(node.inputs) - 1))
    if sizes is None:
        return None
    if node.op_type == "Expand":
        shape = get_dims(get_input(node, 0))
        if shape is None or len(shape) > len(sizes):
            return None
        shape = (1,) * (len(sizes) - len(shape)) + shape
        return tuple(map(_broadcast_dims, shape, (size.dim for size in sizes), strict=True))
    return tuple(size.dim for size in sizes)


def _broadcast_dims(first: int | str, second: int | str | None) -> int | str | None:
    """Return None for two different dynamic dimensions, since either may be 1."""
    if first in (1, second):
        return second
    if second == 1 or isinstance(first, int):
        return first
    return second if isinstance(second, int) else None


def _evaluate_node(node: ir.Node, first: list[Size], depth: int) -> list[Size] | None:
    match node.op_type:
        case "Cast" | "Identity" | "Reshape" | "Squeeze" | "Unsqueeze":
            return first
        case "ReduceProd" if not node.attributes.get_int("noop_with_empty_axes"):
            return [multiply_sizes(first)]
        case "Gather":
            indices = get_integers(node.inputs[1])
            if indices is not None and all(-len(first) <= i < len(first) for i in indices):
                return [first[index] for index in indices]
        case "Slice":
            starts, ends = get_integers(node.inputs[1]), get_integers(node.inputs[2])
            steps = get_integers(node.inputs[4]) if any(node.inputs[4:]) else [1]
            if starts and ends and steps == [1]:
                return first[starts[0] : ends[0]]
        case "Concat":
            rest = [get_symbolic_value(value, depth) for value in node.inputs[1:] if value]
            if all(part is not None for part in rest):
                return first + [size for part in rest for size in part or ()]
        case "Mul":
            second = get_symbolic_value(get_input(node, 1), depth)
            if first and second:
                count = max(len(first), len(second))
                return [first[i % len(first)] * second[i % len(second)] for i in range(count)]
    return None
