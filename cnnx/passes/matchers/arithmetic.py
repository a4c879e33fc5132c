"""Match chains of arithmetic ops, in any association.

A chain includes only values with one consumer, so it ends at any shared tensor.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from cnnx.graphs.values import get_constant, get_input, get_rank, get_scalar, sole_producer

_AFFINE_OPS = ("Add", "Sub", "Mul", "Div", "Neg")


class Affine(NamedTuple):
    """base * scale + shift"""

    base: ir.Value
    scale: np.ndarray
    shift: np.ndarray


def match_affine(node: ir.Node) -> Affine | None:
    """Match a float32 op with a finite constant as a float64 affine map of its other input."""
    x, one, zero = get_input(node, 0), np.ones(()), np.zeros(())
    if x.dtype != ir.DataType.FLOAT:
        return None
    if node.op_type == "Neg":
        return Affine(x, -one, zero)
    left, right = get_constant(x), get_constant(node.inputs[1])
    constant = left if right is None else right
    if constant is None or not np.isfinite(constant).all():
        return None
    base, operand = get_input(node, int(right is None)), constant.astype("float64")
    match node.op_type:
        case "Add":
            return Affine(base, one, operand)
        case "Mul":
            return Affine(base, operand, zero)
        case "Sub":
            return Affine(base, -one, operand) if right is None else Affine(base, one, -operand)
    return Affine(base, 1 / operand, zero) if right is not None and operand.all() else None


def match_batch_norm(node: ir.Node) -> Affine | None:
    x, weights = get_input(node, 0), map(get_constant, node.inputs[1:])
    shape = (-1, *[1] * ((get_rank(x) or 0) - 2))
    arrays = [array.astype("float64").reshape(shape) for array in weights if array is not None]
    if len(arrays) != 4 or x.dtype != ir.DataType.FLOAT or node.attributes.get_int("training_mode"):
        return None
    gamma, beta, mean, variance = arrays
    scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return Affine(x, scale, beta - mean * scale)


def match_affine_chain(value: ir.Value, *, scalars_only: bool) -> Affine:
    """Return the composition of the longest chain of affine ops that ends in `value`."""
    chain = Affine(value, np.ones(()), np.zeros(()))
    while (node := sole_producer(chain.base, *_AFFINE_OPS)) and (step := match_affine(node)):
        is_scalar = step.scale.size == step.shift.size == 1
        if get_rank(step.base) != get_rank(value) or (scalars_only and not is_scalar):
            break
        chain = Affine(step.base, step.scale * chain.scale, step.shift * chain.scale + chain.shift)
    return chain


def collect_factors(node: ir.Node) -> tuple[float, list[ir.Value]]:
    """Return the scalar coefficient and the tensor factors of a tree of Mul and Div nodes."""
    if node.op_type not in ("Mul", "Div"):
        return 1.0, [node.outputs[0]]
    coefficient = 1.0
    tensors: list[ir.Value] = []
    for index in (0, 1):
        value, other = get_input(node, index), get_input(node, 1 - index)
        scalar = get_scalar(value) if (get_rank(value) or 0) <= (get_rank(other) or 0) else None
        if node.op_type == "Div" and index == 1:
            if not scalar:
                return 1.0, [node.outputs[0]]
            coefficient /= scalar
        elif scalar is not None:
            coefficient *= scalar
        elif inner := sole_producer(value, "Mul", "Div"):
            inner_coefficient, inner_tensors = collect_factors(inner)
            coefficient, tensors = coefficient * inner_coefficient, tensors + inner_tensors
        else:
            tensors.append(value)
    return coefficient, tensors


def is_nearly_equal(actual: float | np.ndarray, expected: float) -> bool:
    """Return whether the values are equal within the rounding of a few float32 constants."""
    return math.isclose(np.asarray(actual).item(), expected, rel_tol=2**-22)


def to_channel_vector(array: np.ndarray, rank: int, axis: int, count: int) -> np.ndarray | None:
    """Return `array` as `count` values along `axis`, or None if it varies along another axis."""
    if array.ndim > rank:
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    if array.size != shape[axis] or array.size not in (1, count):
        return None
    return np.broadcast_to(array.ravel(), count)
