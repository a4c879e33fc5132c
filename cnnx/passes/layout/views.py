"""Views of a tensor that permute its axes, or add and remove axes of size 1."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.symbolic_shapes import get_symbolic_shape
from cnnx.graphs.values import Dims, get_constant, get_dims, get_input, get_integers
from cnnx.passes.weights.derivation import inherit_encoding

_ASSUMED_DYNAMIC_SIZE = 32


@dataclass(frozen=True)
class Layout:
    """The physical axis of each logical axis. Unmapped axes of either kind have size 1."""

    axes: tuple[int | None, ...]
    rank: int

    @classmethod
    def create_identity(cls, rank: int) -> Layout:
        return cls(tuple(range(rank)), rank)

    def get_axis_order(self, shape: Dims) -> list[int]:
        """Return the logical axes whose size is not 1, in memory order."""
        pairs = [(index, axis) for axis, index in enumerate(self.axes) if index is not None]
        return [axis for _, axis in sorted(pairs) if shape[axis] != 1]

    def can_represent(self, shape: Dims) -> bool:
        return all(i is not None or size == 1 for i, size in zip(self.axes, shape, strict=True))

    def to_physical_order(self, per_axis: list[int], filler: int) -> list[int]:
        """Return `per_axis` in physical order, with `filler` for the unmapped axes."""
        by_axis = dict(zip(self.axes, per_axis, strict=True))
        return [by_axis.get(axis, filler) for axis in range(self.rank)]


@dataclass(frozen=True)
class View:
    value: ir.Value  # The physical tensor.
    layout: Layout
    shape: Dims  # The logical shape.

    def broadcast(self, rank: int) -> View:
        extra = rank - len(self.shape)
        layout = Layout((None,) * extra + self.layout.axes, self.layout.rank)
        return View(self.value, layout, (1,) * extra + self.shape)

    def estimate_copy_cost(self, layout: Layout) -> int:
        """Return the estimated number of elements that a conversion to `layout` copies."""
        is_free = self.layout.get_axis_order(self.shape) == layout.get_axis_order(self.shape)
        return 0 if is_free or get_constant(self.value) is not None else estimate_size(self.shape)


def estimate_size(shape: Dims) -> int:
    return math.prod(size if isinstance(size, int) else _ASSUMED_DYNAMIC_SIZE for size in shape)


def get_axis_mapping(node: ir.Node) -> list[int | None] | None:
    """Return the input axis of each output axis, or None if `node` does more than relabel axes."""
    if node.op_type not in ("Transpose", "Squeeze", "Unsqueeze", "Reshape", "Gather"):
        return None
    x_dims, y_dims = get_dims(get_input(node, 0)), get_dims(node.outputs[0])
    if x_dims is None or y_dims is None:
        return None
    if node.op_type == "Transpose":
        order = node.attributes.get_ints("perm")
        return list(reversed(range(len(x_dims))) if order is None else order)
    axes = get_integers(node.inputs[1]) if len(node.inputs) > 1 else None
    if node.op_type == "Gather":  # On an axis of size 1, such as a recurrent node's direction.
        gather_axis = node.attributes.get_int("axis", 0) % len(x_dims)
        is_squeeze = axes in ([0], [-1]) and x_dims[gather_axis] == 1 and len(y_dims) < len(x_dims)
        return [axis for axis in range(len(x_dims)) if axis != gather_axis] if is_squeeze else None
    if node.op_type == "Squeeze" and axes:
        return [a for a in range(len(x_dims)) if a not in axes and a - len(x_dims) not in axes]
    if node.op_type == "Unsqueeze" and axes:
        remaining, rank = iter(range(len(x_dims))), len(y_dims)
        return [None if {a, a - rank} & {*axes} else next(remaining) for a in range(rank)]
    if "" in y_dims or [n for n in x_dims if n != 1] != [n for n in y_dims if n != 1]:
        return None
    remaining = (axis for axis, size in enumerate(x_dims) if size != 1)
    return [None if size == 1 else next(remaining) for size in y_dims]


def convert_layout(op: Builder, view: View, layout: Layout) -> ir.Value:
    """Return the tensor of `view` in `layout`, using the minimum number of nodes."""
    sources = {
        new: old
        for old, new, size in zip(view.layout.axes, layout.axes, view.shape, strict=True)
        if size != 1 and old is not None and new is not None
    }
    x, rank = view.value, view.layout.rank
    if rank == layout.rank and all(new == old for new, old in sources.items()):
        return x
    order = [sources[new] for new in sorted(sources)]
    unit_axes = [old for old in range(rank) if old not in order]
    if (array := get_constant(x)) is not None:
        shape = [array.shape[sources[new]] if new in sources else 1 for new in range(layout.rank)]
        constant = op.constant(array.transpose(order + unit_axes).reshape(shape))
        inherit_encoding(constant, x)
        return constant
    if order == sorted(order) and (target := _get_reshape_target(x, sources, layout.rank)):
        return op.Reshape(x, target)
    if rank > layout.rank:
        targets = {old: new for new, old in sources.items()}
        permutation, extra = _align_axes(targets, rank, layout.rank)
        return op.Squeeze(_transpose_axes(op, x, permutation), extra)
    inverse, extra = _align_axes(sources, layout.rank, rank)
    x = op.Unsqueeze(x, extra) if extra else x
    return _transpose_axes(op, x, sorted(range(layout.rank), key=inverse.__getitem__))


def _align_axes(mapped: dict[int, int], rank: int, low_rank: int) -> tuple[list[int], list[int]]:
    """Return the permutation that aligns `rank` axes with `low_rank` axes, and the extra axes.

    An extra axis stays before its successor, so a sequence is transposed as a feature map of
    height 1. onnxruntime fuses only that Transpose into its own layout conversion.
    """
    unmapped = [axis for axis in range(rank) if axis not in mapped]
    unused = [i for i in range(low_rank) if i not in mapped.values()]
    mapped = mapped | dict(zip(unmapped, unused, strict=False))
    keys = [next((mapped[a] for a in range(i, rank) if a in mapped), low_rank) for i in range(rank)]
    order = sorted(range(rank), key=keys.__getitem__)
    return order, [i for i, axis in enumerate(order) if axis not in mapped]


def _transpose_axes(op: Builder, x: ir.Value, permutation: list[int]) -> ir.Value:
    return x if permutation == sorted(permutation) else op.Transpose(x, perm=permutation)


def _get_reshape_target(x: ir.Value, sources: dict[int, int], rank: int) -> list[int] | None:
    sizes = get_symbolic_shape(x)
    if sizes is None or any(size.factor == 0 for size in sizes):
        return None
    target = [1] * rank
    for new, old in sources.items():
        target[new] = sizes[old].factor if not sizes[old].symbols else 0 if old == new else -1
    # If a copied axis is empty, -1 is ambiguous.
    return target if target.count(-1) + (0 in target) <= 1 else None
