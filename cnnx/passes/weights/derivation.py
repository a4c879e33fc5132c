"""Express the weights that a rewrite creates as steps on the encoded weights that it replaces.

The steps are found by value, so the rules need not know about encodings.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from cnnx.graphs.values import get_constant
from cnnx.graphs.weight_encoding import (
    ARITHMETIC,
    Step,
    WeightEncoding,
    get_encoding,
    is_weight_shape,
    list_dtype_values,
    set_encoding,
)

type _Steps = list[Step] | None

_MAX_PERMUTED_RANK = 5
_SAMPLE_COUNT = 16
_MAX_MATCH_DEPTH = 8  # No rule replaces a longer chain of nodes.
_SCALE_TOLERANCE = 2**-21  # The rounding of a scaled element, and of the quotient of two elements.


def inherit_encodings(node: ir.Node, new_nodes: Sequence[ir.Node]) -> bool:
    """Encode the weights of `new_nodes`, which replace `node`. Return False if one has no encoding.

    The file would then store that weight wider than the source does, or a second time.
    """
    inputs = dict.fromkeys(x for new in new_nodes for x in new.inputs if x is not None)
    created = [
        (x, array)
        for x in inputs
        if (array := get_constant(x)) is not None
        and array.dtype.kind == "f"
        and not get_encoding(x)
        and all(consumer in new_nodes for consumer in x.consumers())
    ]
    sources = _find_replaced_weights(node, set(inputs)) if created else []
    for value, array in created if sources else ():
        is_encoded = any(inherit_encoding(value, source) for source in sources)
        if not is_encoded and is_weight_shape(array.shape):
            return False
    return True


def inherit_encoding(value: ir.Value, source: ir.Value | None) -> bool:
    """Give the constant `value` an encoding that extends that of `source`, if there is one."""
    encoding = get_encoding(source)
    old, new = get_constant(source), get_constant(value)
    if encoding is None or old is None or new is None or new.ndim < 2 or new.dtype != old.dtype:
        return False
    for find_steps in (find_rearrangement, _find_scaling, _find_padding, _find_selection):
        if (steps := find_steps(old, new)) is not None:
            set_encoding(value, encoding.append_steps(*steps))
            return True
    if not encoding.is_shared and (narrow := _encode_elements(encoding, new)) is not None:
        set_encoding(value, narrow)
        return True
    return False


def _find_replaced_weights(node: ir.Node, kept: set[ir.Value]) -> list[ir.Value]:
    """Return the encoded inputs of `node` and of its ancestors, up to the values in `kept`."""
    weights: list[ir.Value] = []
    nodes = [node]
    for _ in range(_MAX_MATCH_DEPTH):
        inputs = dict.fromkeys(x for n in nodes for x in n.inputs if x and x not in kept)
        weights += filter(get_encoding, inputs)
        nodes = [producer for x in inputs if (producer := x.producer()) is not None]
    return weights


def find_rearrangement(old: np.ndarray, new: np.ndarray) -> _Steps:
    """Find a Transpose and a Reshape that turn `old` into `new`, bit for bit."""
    if old.size != new.size or old.dtype != new.dtype:
        return None
    indices = np.linspace(0, old.size - 1, _SAMPLE_COUNT).astype(int)
    expected = new.flat[indices].tobytes()
    for order in _iterate_permutations(old.shape):
        transposed = old.transpose(order)
        if transposed.flat[indices].tobytes() == expected and np.array_equal(
            view_bits(transposed), view_bits(new).reshape(transposed.shape)
        ):
            steps = [] if order == sorted(order) else [Step("Transpose", tuple(order))]
            return steps if transposed.shape == new.shape else [*steps, Step("Reshape", new.shape)]
    return None


def view_bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def _iterate_permutations(shape: tuple[int, ...]) -> Iterator[list[int]]:
    """Yield the permutations of the axes whose size is not 1, starting with the identity."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for order in itertools.permutations(axes) if len(axes) <= _MAX_PERMUTED_RANK else [axes]:
        sources = dict(zip(axes, order, strict=True))
        yield [sources.get(axis, axis) for axis in range(len(shape))]


def _find_scaling(old: np.ndarray, new: np.ndarray) -> _Steps:
    """Find a factor for each output or input channel."""
    for axis in (0, 1) if old.shape == new.shape else ():
        old_rows, new_rows = (
            np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (old, new)
        )
        largest = np.arange(len(old_rows)), abs(old_rows).argmax(1)
        with np.errstate(all="ignore"):
            factors = np.where(old_rows[largest] != 0, new_rows[largest] / old_rows[largest], 1)
            errors = abs(old_rows * factors[:, None] - new_rows)
        if (errors <= _SCALE_TOLERANCE * abs(new_rows)).all():
            return [Step("Mul", factors.reshape(-1, *[1] * (old.ndim - axis - 1)))]
    return None


def _find_padding(old: np.ndarray, new: np.ndarray) -> _Steps:
    if old.ndim != new.ndim or (extra := np.subtract(new.shape, old.shape)).min() < 0:
        return None
    step = Step("Pad", tuple((0, int(count)) for count in extra))
    return [step] if np.array_equal(step.apply(old), new) else None


def _find_selection(old: np.ndarray, new: np.ndarray) -> _Steps:
    """Find a slice or a permutation along one axis."""
    if old.ndim != new.ndim:
        return None
    axes = np.flatnonzero(np.subtract(old.shape, new.shape)).tolist() or [0]
    if len(axes) > 1:
        return None
    rows = {row.tobytes(): index for index, row in enumerate(np.moveaxis(old, axes[0], 0))}
    indices = [rows.get(row.tobytes(), -1) for row in np.moveaxis(new, axes[0], 0)]
    return None if -1 in indices else [Step("Gather", np.array(indices, "int32"), axes[0])]


def _encode_elements(encoding: WeightEncoding, new: np.ndarray) -> WeightEncoding | None:
    """Look up each element of `new` among the values that a per-tensor `encoding` can decode."""
    steps = tuple(step for step in encoding.steps if not step.is_layout)
    dtype = encoding.stored.dtype
    if dtype.itemsize > 2 or any(s.op_type in ARITHMETIC and s.operand.size > 1 for s in steps):
        return None
    steps = tuple(s if s.op_type == "Cast" else Step(s.op_type, s.operand.ravel()) for s in steps)
    codes = list_dtype_values(dtype)
    with np.errstate(all="ignore"):
        table = WeightEncoding(codes, steps).decode_array()
    order = table.argsort()
    indices = order[np.searchsorted(table[order], new).clip(max=len(order) - 1)]
    return WeightEncoding(codes[indices], steps) if np.array_equal(table[indices], new) else None
