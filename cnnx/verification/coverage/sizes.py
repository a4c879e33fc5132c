"""Solve for the sizes of the dynamic axes that a model accepts.

Axes with one name have one size. Shape evaluation excludes invalid sizes; the source confirms the
remaining ones.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from cnnx.graphs.provenance import get_node_layer
from cnnx.tensor_spec import TensorSpec
from cnnx.verification.coverage.shape_evaluation import ShapeEvaluation, ShapeEvaluator, Validity

type Sizes = dict[str, int]
type Predicate = Callable[[Sizes], bool]
type Group = tuple[str, ...]  # Axes that the model forces to be equal.

_TYPICAL_SIZE = 32
_MAX_INPUT_ELEMENTS = 1 << 24
_MAX_BOUND, _MAX_GROWN_ELEMENTS = 1 << 20, 1 << 26
_MAX_EVALUATED_NODES = 300_000  # After this much work, every new size counts as invalid.
_MAX_SCAN_LENGTH, _MAX_GROUP_TRIES = 64, 8


class SizeSolver:
    """The first of `evaluators` decides which sizes are valid. All contribute their bounds."""

    def __init__(self, inputs: Sequence[TensorSpec], evaluators: Sequence[ShapeEvaluator]):
        self._inputs, self._evaluators = inputs, evaluators
        dims = [(i, dim) for spec in inputs for i, dim in enumerate(spec.shape or ())]
        self.axes = list(dict.fromkeys(dim for _, dim in dims if isinstance(dim, str)))
        self.inner_axes = [a for a in self.axes if any(i and dim == a for i, dim in dims)]
        self.batch_axes = [axis for axis in self.axes if axis not in self.inner_axes]
        self._evaluations: dict[tuple[Any, ...], ShapeEvaluation] = {}
        self._node_count = 0

    def get_shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {
            spec.name: tuple(sizes[n] if isinstance(n, str) else n for n in spec.shape or ())
            for spec in self._inputs
        }

    def is_valid(self, sizes: Sizes) -> bool:
        return self._evaluate(sizes).validity is Validity.VALID

    def iterate_typical_sizes(self) -> Iterator[Sizes]:
        """Yield valid sizes, preferably with one sample and a moderate size on the other axes."""
        ones = dict.fromkeys(self.axes, 1)
        if not self.inner_axes:
            yield ones
        for axes in filter(None, (self.inner_axes, self.batch_axes and self.axes)):
            minimum = self._find_lower_bound(ones, axes)
            if self._is_too_large(_assign(ones, axes, minimum)):
                continue  # Axis 0 is too small, as the height of an unbatched image can be.
            candidates = (_assign(ones, axes, size) for size in _iterate_round_sizes(minimum))
            yield from filter(self.is_valid, candidates)
        # The evaluation may have rejected every size, because some tensor is always empty.
        yield from (_assign(ones, self.inner_axes, _TYPICAL_SIZE << power) for power in range(4))

    def find_distinct_sizes(
        self, sizes: Sizes, offsets: dict[str, int], is_accepted: Predicate
    ) -> tuple[Sizes, list[Group]]:
        """Move each axis by about its offset to its own size, along with the axes tied to it."""
        groups, pending = [], list(offsets)
        while pending:
            axis, *peers = pending
            options = (
                (group, _assign(sizes, group, size))
                for group in _iterate_groups(axis, [p for p in peers if sizes[p] == sizes[axis]])
                for size in self._iterate_new_sizes(sizes, axis, offsets[axis])
            )
            valid = (option for option in options if self.is_valid(option[1]))
            group, sizes = next((o for o in valid if is_accepted(o[1])), ((), sizes))
            groups += [group] if group else []
            pending = [peer for peer in peers if peer not in group]
        return sizes, groups

    def find_smallest_sizes(self, sizes: Sizes, group: Group) -> Sizes:
        minimum = self._find_lower_bound(sizes, group)
        candidates = (_assign(sizes, group, size) for size in range(minimum, sizes[group[0]]))
        return next(filter(self.is_valid, itertools.islice(candidates, _MAX_SCAN_LENGTH)), sizes)

    def find_bounds(self, sizes: Sizes) -> dict[str, Predicate]:
        """Name each constant that limits a dynamic size, with a test of whether sizes exceed it."""
        bounds: dict[str, Predicate] = {}

        def create_test(index: int, key: Any, side: int) -> Predicate:
            def is_beyond(other: Sizes) -> bool:
                pair = self._evaluate(other, index).comparisons.get(key)
                return pair is not None and pair[1 - side] > pair[side]

            return is_beyond

        for index, evaluator in enumerate(self._evaluators):
            if not evaluator.may_compare_sizes():
                continue
            grown = self._evaluate({axis: 4 * size for axis, size in sizes.items()}, index)
            for key, pair in self._evaluate(sizes, index).comparisons.items():
                other = grown.comparisons.get(key, pair)
                for side, bound in enumerate(pair):
                    if 1 < bound == other[side] < _MAX_BOUND and other[1 - side] > pair[1 - side]:
                        name = f"{get_node_layer(key[0])} (a size above {bound})"
                        bounds[name] = create_test(index, key, side)
        return bounds

    def iterate_larger_sizes(self, sizes: Sizes) -> Iterator[Sizes]:
        """Double the inner axes together, each alone, and the batch, within a memory limit."""
        groups = [self.inner_axes, *([a] for a in self.inner_axes[:4]), self.batch_axes]
        for axes in dict.fromkeys(map(tuple, filter(None, groups))):
            for power in range(1, _MAX_BOUND.bit_length()):
                grown = sizes | {axis: sizes[axis] << power for axis in axes}
                if (
                    not self.is_valid(grown)
                    or self._evaluate(grown).element_count > _MAX_GROWN_ELEMENTS
                ):
                    break
                yield grown

    def _iterate_new_sizes(self, sizes: Sizes, axis: str, offset: int) -> Iterator[int]:
        current = sizes[axis]
        yield current + offset
        if axis in self.inner_axes:  # The model may require a multiple of its total stride.
            low = max(current + offset, *(sizes[other] + 1 for other in self.inner_axes))
            rounded = (low + -(low - current) % (1 << power) for power in range(1, 10))
            candidates = itertools.chain(rounded, range(low, low + _MAX_SCAN_LENGTH))
            valid = (n for n in candidates if self.is_valid(_assign(sizes, self.inner_axes, n)))
            yield from itertools.islice(valid, 1)
        if current - offset > 1:  # A size of 1 would be valid by broadcasting, even if tied.
            yield current - offset

    def _find_lower_bound(self, sizes: Sizes, axes: Sequence[str]) -> int:
        def is_large_enough(size: int) -> bool:
            return self._evaluate(_assign(sizes, axes, size)).validity is not Validity.TOO_SMALL

        high = next(size for power in itertools.count() if is_large_enough(size := 1 << power))
        return bisect.bisect(range(high), False, high // 2 + 1, key=is_large_enough)

    def _is_too_large(self, sizes: Sizes) -> bool:
        return sum(map(math.prod, self.get_shapes(sizes).values())) > _MAX_INPUT_ELEMENTS

    def _evaluate(self, sizes: Sizes, index: int = 0) -> ShapeEvaluation:
        if (key := (index, *map(sizes.get, self.axes))) not in self._evaluations:
            if self._is_too_large(sizes) or self._node_count > _MAX_EVALUATED_NODES:
                return ShapeEvaluation(Validity.INCONSISTENT)
            if not self._evaluators:
                return ShapeEvaluation(Validity.VALID)
            self._evaluations[key] = evaluation = self._evaluators[index].evaluate(
                self.get_shapes(sizes)
            )
            self._node_count += evaluation.node_count
        return self._evaluations[key]


def _assign(sizes: Sizes, axes: Iterable[str], size: int) -> Sizes:
    return sizes | dict.fromkeys(axes, size)


def _iterate_round_sizes(minimum: int) -> Iterable[int]:
    """Return the sizes from `minimum`. Strides make multiples of a large power of two likely."""
    sizes = range(minimum, max(2 * minimum, minimum + 16 * _TYPICAL_SIZE))
    return sorted(sizes, key=lambda size: -min(size & -size, _TYPICAL_SIZE))


def _iterate_groups(axis: str, peers: list[str]) -> Iterable[Group]:
    subsets = (s for count in range(len(peers)) for s in itertools.combinations(peers, count))
    return ((axis, *subset) for subset in (*itertools.islice(subsets, _MAX_GROUP_TRIES), peers))
