"""Map between the layout of an ONNX value `x` and that of a source activation `y`."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from cnnx.graphs.origins import Axes

type Shape = tuple[int, ...]

_MAX_RANK = 5


@dataclass(frozen=True)
class LayoutMapping:
    """A transposition or reshape, optionally with padding or omitted positions."""

    shape: Shape  # The shape of the ONNX value.
    permutation: Shape  # Transposes the ONNX value into the source's axis order.
    unpadded_shape: Shape | None = None  # None if the ONNX value has no padding.
    positions: tuple[range, ...] = ()  # The positions on each source axis, unless it holds all.

    @classmethod
    def from_axes(cls, axes: Axes | None, source_shape: Shape) -> LayoutMapping | None:
        """Resolve a recorded layout, or return None if it cannot apply to `source_shape`."""
        if axes is None:
            return cls(source_shape, tuple(range(len(source_shape))))
        complete = tuple(map(range, source_shape))
        positions = dict(enumerate(complete))
        for axis, start, step, length, _ in axes:
            if axis is not None:
                positions[axis] = positions.get(axis, range(0))[start::step][:length]
        sizes = tuple(1 if a.axis is None else len(positions[a.axis]) for a in axes)
        if len(positions) > len(complete) or math.prod(sizes) != math.prod(
            map(len, positions.values())
        ):
            return None
        shape = tuple(size + a.padding for size, a in zip(sizes, axes, strict=True))
        permutation = tuple(sorted(range(len(axes)), key=lambda index: axes[index].axis or 0))
        selected = tuple(positions.values())
        unpadded_shape = None if sizes == shape else sizes
        return cls(shape, permutation, unpadded_shape, () if selected == complete else selected)

    def get_view(self, x: np.ndarray) -> np.ndarray:
        """Return a view of `x` with the element order of `select_positions`."""
        unpadded = x if self.unpadded_shape is None else x[*map(slice, self.unpadded_shape)]
        return unpadded.transpose(self.permutation)

    def select_positions(self, y: np.ndarray) -> np.ndarray:
        return y[*(slice(r.start, r.stop, r.step) for r in self.positions)] if self.positions else y

    def to_source_layout(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return `x` in the shape of `y`, which supplies the positions that `x` omits."""
        if not self.positions:
            return self.get_view(x).reshape(y.shape)
        selected = self.select_positions(filled := y.astype(x.dtype))
        selected[...] = self.get_view(x).reshape(selected.shape)
        return filled

    def to_onnx_layout(self, y: np.ndarray) -> np.ndarray:
        if self.unpadded_shape is None:
            x = self.select_positions(y).reshape([self.shape[axis] for axis in self.permutation])
            return x.transpose(np.argsort(self.permutation).tolist())
        return self.overlay_activation(np.zeros(self.shape, y.dtype), y)

    def overlay_activation(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a copy of `x` whose mapped elements are replaced by those of `y`."""
        result = x.copy()
        self.get_view(result)[...] = self.select_positions(y).reshape(self.get_view(x).shape)
        return result


@lru_cache(maxsize=1 << 14)
def find_layout_mappings(shape: Shape, target: Shape) -> tuple[LayoutMapping, ...]:
    """Return the transpositions and reshapes from `shape` to `target`, most likely first."""
    if math.prod(shape) != math.prod(target):
        return ()
    axes = tuple(range(len(shape)))
    channels_last = (*axes[:1], *axes[2:], *axes[1:2])
    nonunit = [axis for axis in axes if shape[axis] != 1]
    orders = [[axis for axis in channels_last if axis in nonunit]] if shape != target else []
    orders += map(list, itertools.permutations(nonunit)) if len(nonunit) <= _MAX_RANK else []
    unit_axes, sizes = [axis for axis in axes if axis not in nonunit], [n for n in target if n != 1]
    valid = [order for order in orders if [shape[axis] for axis in order] == sizes]
    # A value with more axes than `target` may still be transposed before it is flattened.
    valid += [nonunit] if len(nonunit) <= len(sizes) else []
    return tuple(dict.fromkeys(LayoutMapping(shape, (*unit_axes, *order)) for order in valid))
