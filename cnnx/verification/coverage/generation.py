"""Generate random test cases, at sizes that cover each dynamic axis."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cnnx.errors import CnnxError, ProviderError
from cnnx.graphs.input_ranges import (
    INTEGER_RANGE,
    PIXEL_RANGE,
    SIGNED_RANGE,
    UNIT_RANGE,
    ValueRange,
)
from cnnx.messages import format_option
from cnnx.tensor_spec import TensorSpec
from cnnx.verification.cases import CaseRunner, VerificationCase, VerificationSuite, format_shapes
from cnnx.verification.coverage.counter import CoverageCounter
from cnnx.verification.coverage.shape_evaluation import ShapeEvaluator
from cnnx.verification.coverage.sizes import Group, Sizes, SizeSolver
from cnnx.verification.reference_graph import GraphUnderTest
from cnnx.verification.report.results import Feature

# A model with few activations gets a larger batch, because a wrong weight affects only the samples
# that activate its neuron.
_MAX_TINY_ELEMENT_COUNT, _TINY_MODEL_BATCH_SIZE = 300_000, 7
# For one set of value ranges: the sizes to offer to the source, and the non-finite results to take.
_MAX_SIZE_TRIES, _MAX_NONFINITE_TRIES = 20, 3
_MAX_SINGLE_AXIS_CASES = 4
_MIN_CALL_COUNT = 4  # For a source with state.


def generate_suite(
    inputs: Sequence[TensorSpec],
    ranges: Sequence[ValueRange],
    runner: CaseRunner,
    seed: int,
    graphs: Sequence[GraphUnderTest] = (),
) -> VerificationSuite:
    """The first of `graphs` determines the valid sizes. Without it, only the source does."""
    generator = _CaseGenerator(inputs, list(ranges), runner, seed, graphs)
    generator.add_cases()
    bounds = " and ".join(dict.fromkeys(map(str, generator.ranges)))
    description = f"random inputs in {bounds} from seed {seed}: {format_shapes(generator.cases)}"
    return VerificationSuite(generator.cases, description, counter=generator.counter)


def create_generation_error(reason: str) -> CnnxError:
    advice = f"Pass real samples with {format_option('data')}."
    return CnnxError(f"Cannot test this model on random inputs: {reason.rstrip('.')}. {advice}")


def _reject_nan_weights(graphs: Sequence[GraphUnderTest]) -> None:
    """Raise if a weight has NaN, because other inputs would then give no finite output either."""
    for value in graphs[0].graph.model.graph.initializers.values() if graphs else ():
        array = np.asarray(value.const_value)
        if array.dtype.kind == "f" and array.ndim > 1 and (count := int(np.isnan(array).sum())):
            raise CnnxError(
                f"Cannot test this model: it has no finite output, and {count:,} of the "
                f"{array.size:,} values of a weight of shape {array.shape} are NaN.\nTraining "
                "probably diverged. Export an earlier checkpoint, or train the model again."
            )


class _CaseGenerator:
    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        ranges: list[ValueRange],
        runner: CaseRunner,
        seed: int,
        graphs: Sequence[GraphUnderTest],
    ):
        self.ranges, self.counter = ranges, CoverageCounter()
        self.cases: list[VerificationCase] = []
        self._inputs, self._runner, self._rng = inputs, runner, np.random.default_rng(seed)
        self._solver = SizeSolver(inputs, [ShapeEvaluator(g, runner.state_feeds) for g in graphs])
        self._tested: list[Sizes] = []
        self._graphs = graphs
        self._error_message = "every output is empty, NaN or infinite"

    def add_cases(self) -> None:
        solver, typical = self._solver, self._add_first_case()
        is_tiny = 0 < self.cases[0].element_count <= _MAX_TINY_ELEMENT_COUNT
        batch = dict.fromkeys(solver.batch_axes, _TINY_MODEL_BATCH_SIZE if is_tiny else 2)
        batched = typical | {axis: max(size, typical[axis] + 1) for axis, size in batch.items()}
        # Odd sizes in ascending order, and then even sizes in descending order.
        offsets = {axis: 1 + 6 * index for index, axis in enumerate(solver.inner_axes)}
        offsets |= {axis: 1 + index for index, axis in enumerate(solver.batch_axes[1:])}
        distinct, groups = self._add_distinct_case([batched, typical], offsets)
        if solver.inner_axes:
            offsets = {a: 2 + 4 * index for index, a in enumerate(reversed(solver.inner_axes))}
            self._add_distinct_case([typical], offsets)
        self._add_smallest_cases(typical, distinct, groups)
        self._add_large_cases(typical)
        while (
            self._runner.state_feeds
            and len(self.cases) < _MIN_CALL_COUNT
            and self._add_case(typical)
        ):
            pass

    def _add_first_case(self) -> Sizes:
        """Select `ranges` and sizes on which the source gives finite outputs, if there are any."""
        fallback = None
        for ranges in self._iterate_range_options():
            self.ranges, nonfinite_count = ranges, 0
            for sizes in itertools.islice(self._solver.iterate_typical_sizes(), _MAX_SIZE_TRIES):
                if (case := self._run_case(sizes)) is None:
                    continue
                if case.finite_fraction > 0:
                    fallback = fallback or (case, sizes, ranges)
                    if case.finite_fraction == 1:
                        return self._accept_case(case, sizes)
                    break
                if (nonfinite_count := nonfinite_count + 1) == _MAX_NONFINITE_TRIES:
                    break
        if fallback is None:
            _reject_nan_weights(self._graphs)
            raise create_generation_error(self._error_message)
        case, sizes, self.ranges = fallback
        return self._accept_case(case, sizes)

    def _add_distinct_case(
        self, bases: list[Sizes], offsets: dict[str, int]
    ) -> tuple[Sizes, list[Group]]:
        """Add a case in which independent axes differ. Return its sizes and the tied axes."""
        solver = self._solver
        for base in bases:
            # Asking the source about every axis is slower, but it may have further constraints.
            for is_accepted in (lambda _: True, lambda sizes: bool(self._run_case(sizes))):
                sizes, groups = solver.find_distinct_sizes(base, offsets, is_accepted)
                if self._add_case(sizes):
                    for group in groups if len(solver.axes) > 1 else ():
                        self.counter.add(Feature.SIZE, f"{group[0]} (a size of its own)", True)
                    return sizes, groups
        return bases[-1], []

    def _add_smallest_cases(self, typical: Sizes, distinct: Sizes, groups: list[Group]) -> None:
        solver, smallest = self._solver, typical
        groups = [g for g in (*groups, tuple(solver.batch_axes)) if g and typical[g[0]] > 1]
        for group in groups:
            smallest = solver.find_smallest_sizes(smallest, group)
        self._cover_sizes(smallest)
        # A size of 1 on a single axis may broadcast.
        axes = solver.inner_axes + (solver.batch_axes if len(solver.batch_axes) > 1 else [])
        for axis in axes[:_MAX_SINGLE_AXIS_CASES]:
            self._cover_sizes(solver.find_smallest_sizes(distinct, (axis,)))
        for axis, size in smallest.items():
            is_covered = any(sizes[axis] <= size for sizes in self._tested)
            self.counter.add(Feature.SIZE, f"{axis} (its smallest size, {size})", is_covered)

    def _add_large_cases(self, typical: Sizes) -> None:
        bounds = self._solver.find_bounds(typical) if typical else {}
        for name, is_beyond in bounds.items():
            if not any(map(is_beyond, self._tested)):
                larger = filter(is_beyond, self._solver.iterate_larger_sizes(typical))
                self._cover_sizes(next(larger, typical))
            self.counter.add(Feature.SIZE, name, any(map(is_beyond, self._tested)))

    def _cover_sizes(self, sizes: Sizes) -> None:
        """A boundary size counts only if the source's outputs are as finite as on the first."""
        if sizes not in self._tested:
            self._add_case(sizes, min_finite_fraction=self.cases[0].finite_fraction)

    def _add_case(self, sizes: Sizes, min_finite_fraction: float = 1e-9) -> bool:
        case = self._run_case(sizes)
        if case is None or case.finite_fraction < min_finite_fraction:
            return False
        self._accept_case(case, sizes)
        return True

    def _accept_case(self, case: VerificationCase, sizes: Sizes) -> Sizes:
        self.cases.append(self._runner.accept_case(case))
        self._tested.append(sizes)
        return sizes

    def _iterate_range_options(self) -> Iterator[list[ValueRange]]:
        """Yield `ranges`, then non-negative ranges, which a logarithm or a lookup may require."""
        yield (inferred := self.ranges)
        if any(r.keys for r in inferred):
            yield (inferred := [replace(r, unknown_fraction=0) if r.keys else r for r in inferred])
        if any(r.low < 0 for r in inferred):
            non_negative = [
                UNIT_RANGE if r == SIGNED_RANGE else replace(r, low=max(r.low, 0)) for r in inferred
            ]
            yield non_negative
            ones, default = ValueRange(1, 1, True), INTEGER_RANGE.high
            yield [
                PIXEL_RANGE if r == UNIT_RANGE else ones if r.high == default and not r.keys else r
                for r in non_negative
            ]

    def _run_case(self, sizes: Sizes) -> VerificationCase | None:
        shapes = self._solver.get_shapes(sizes)
        is_batch = any(sizes[axis] > 1 for axis in self._solver.batch_axes)
        feeds = {
            spec.name: value_range.sample_array(self._rng, shapes[spec.name], spec.dtype, is_batch)
            for spec, value_range in zip(self._inputs, self.ranges, strict=True)
        }
        try:
            return self._runner.run_case(feeds)
        except ProviderError:
            raise
        except CnnxError as error:
            self._error_message = str(error)
            return None
