"""Ops on sequences, represented as lists, and optionals, represented as a value or None."""

from typing import Any

import numpy as np

from cnnx.reference.ops.registry import Array, op
from cnnx.reference.ops.shape import Split

type Tensors = list[Array]


@op()
def SequenceEmpty(*, dtype: int | None = None) -> Tensors:
    return []


@op()
def SequenceConstruct(*inputs: Array) -> Tensors:
    return list(inputs)


@op()
def SequenceLength(sequence: Tensors) -> Array:
    return np.array(len(sequence), np.int64)


@op()
def SequenceAt(sequence: Tensors, position: Array) -> Array:
    return sequence[position.item()]


@op()
def SequenceInsert(sequence: Tensors, x: Array, position: Array | None = None) -> Tensors:
    index = len(sequence) if position is None else position.item()
    if abs(index) > len(sequence):
        raise IndexError(f"position {index} is out of range for {len(sequence)} elements")
    return [*sequence[:index], x, *sequence[index:]]


@op()
def SequenceErase(sequence: Tensors, position: Array | None = None) -> Tensors:
    remaining = list(sequence)
    del remaining[-1 if position is None else position.item()]
    return remaining


@op()
def ConcatFromSequence(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@op()
def SplitToSequence(
    x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    if split is not None and split.ndim == 1:
        return list(Split(x, split, axis=axis))
    size = 1 if split is None else split.item()
    parts = np.split(x, range(size, x.shape[axis], size), axis) if x.shape[axis] else []
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@op()
def Optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@op()
def OptionalHasElement(x: Any = None) -> Array:
    return np.array(x is not None)


@op()
def OptionalGetElement(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x
