"""Compare the outputs of two executions, in multiples of the model's own rounding error."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from cnnx.graphs import SOURCE_DTYPE_KEY
from cnnx.graphs.op_traits import REARRANGING_OPS
from cnnx.graphs.provenance import get_value_layer
from cnnx.graphs.values import get_producer
from cnnx.messages import format_count
from cnnx.tensor_spec import Arrays
from cnnx.verification.reference_graph import ReferenceGraph
from cnnx.verification.report.results import FAST_PATH_THRESHOLD, MAX_ERROR_RATIO, Check, Stage
from cnnx.verification.tolerance import discontinuities
from cnnx.verification.tolerance.error_metrics import (
    ErrorNorms,
    compute_absolute_error,
    compute_magnitude,
    compute_noise_floor,
    estimate_rounding_noise,
    measure_max_errors,
    to_logits,
)
from cnnx.verification.tolerance.rounding_model import NoiseModel, RoundingNoiseHook

type Outputs = list[np.ndarray]  # The outputs of one execution, in the model's order.

# One run can underestimate the rounding error of a small output, or of one dominant element. So a
# failure on few elements, or by a small ratio, is confirmed with more runs.
_MIN_ELEMENT_COUNT, _BORDERLINE_RATIO = 256, 10 * MAX_ERROR_RATIO
_EXTRA_RUN_COUNT = 8
_JITTER = 1e-3
_MAX_CONSTANT_VARIATION = 1e-3  # Above this relative variation, an output is clearly not constant.


class Comparator:
    """Measures the rounding error of `baseline` on `feeds`, and compares outputs against it."""

    def __init__(self, baseline: ReferenceGraph, feeds: list[Arrays], seed: int, noise: NoiseModel):
        self.notes: list[str] = []
        self._baseline, self._feeds, self._seed, self._noise_model = baseline, feeds, seed, noise
        self._outputs = baseline.outputs
        # Both are keyed by `as_source`, which adds the rounding of a 16-bit source.
        self._deviations: dict[bool, list[Outputs]] = {}
        self._tolerances: dict[bool, list[Arrays]] = {}

    @cached_property
    def reference_outputs(self) -> list[Outputs]:
        """The baseline's float64 outputs, for each test case."""
        return [list(self._baseline.run(feeds).values()) for feeds in self._feeds]

    def compare_outputs(
        self, stage: Stage, actual: list[Outputs], expected: list[Outputs]
    ) -> list[Check]:
        return [
            self._check_output(stage, i, [y[i] for y in actual], [y[i] for y in expected])
            for i in range(len(self._outputs))
        ]

    def with_reference_outputs(self, outputs: list[Outputs]) -> Comparator:
        """Return a comparator that takes the source's `outputs` in place of a float64 run."""
        comparator = Comparator(self._baseline, self._feeds, self._seed, self._noise_model)
        comparator.reference_outputs = outputs
        return comparator

    def try_fast_path(self, actual: list[Outputs], expected: list[Outputs]) -> list[Check] | None:
        """Check the runtime against the source at half the tolerance; return None otherwise."""
        if self._has_half_precision:
            return None
        checks = []
        for index, output in enumerate(self._outputs):
            xs, ys = ([outputs[index] for outputs in runs] for runs in (actual, expected))
            if [x.shape for x in xs] != [y.shape for y in ys]:
                return None
            errors = [self._measure_error(index, x, y) for x, y in zip(xs, ys, strict=True)]
            magnitude = compute_magnitude([self._transform_output(index, ys[0])])
            floor = compute_noise_floor(magnitude) if ys[0].dtype.kind == "f" else ErrorNorms(0, 0)
            is_measured = any(max(error.divide(floor)) > FAST_PATH_THRESHOLD for error in errors)
            noise = self._measure_noise(index) if is_measured else floor
            rms, peak = map(max, zip(*(error.divide(noise) for error in errors), strict=True))
            if max(rms, peak) > FAST_PATH_THRESHOLD:
                return None
            names = str(output.name), get_value_layer(output)
            metrics = noise.divide(magnitude)[0], rms, peak, *measure_max_errors(xs, ys)
            checks.append(Check(Stage.RUNTIME, *names, *metrics, is_noise_measured=is_measured))
        return checks

    def is_within_tolerance(self, actual: Outputs, expected: Outputs) -> bool:
        """Compare outputs for other inputs, using the rounding error measured on `feeds`."""
        return all(
            a.shape == b.shape
            and max(self._measure_error(i, a, b).divide(self._measure_noise(i))) <= MAX_ERROR_RATIO
            for i, (a, b) in enumerate(zip(actual, expected, strict=True))
        )

    def is_output_constant(self, index: int, executions: list[Outputs]) -> bool:
        """Return whether output `index` is equal for all samples, within its rounding error."""
        arrays = [self._transform_output(index, outputs[index]) for outputs in executions]
        if len({array.shape[1:] for array in arrays}) > 1 or not arrays[0].ndim:
            return False
        # Without a batch axis, each test case is one sample.
        has_batch_axis = len({array.shape for array in arrays}) > 1
        samples = np.concatenate(arrays) if has_batch_axis else np.stack(arrays)
        if len(samples) < 2 or samples.dtype.kind != "f":
            return False
        variation, _ = measure_max_errors([samples], [np.broadcast_to(samples[:1], samples.shape)])
        if variation > _MAX_CONSTANT_VARIATION * compute_magnitude([samples]).peak:
            return False
        return variation <= MAX_ERROR_RATIO * self._measure_noise(index).peak

    def _compute_errors(self, index: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return compute_absolute_error(*(self._transform_output(index, x) for x in (a, b)))

    def _measure_error(self, index: int, a: np.ndarray, b: np.ndarray) -> ErrorNorms:
        return ErrorNorms.from_arrays([self._compute_errors(index, a, b)])

    def _check_output(self, stage: Stage, index: int, actual: Outputs, expected: Outputs) -> Check:
        name, layer = str(self._outputs[index].name), get_value_layer(self._outputs[index])
        pairs = list(zip(actual, expected, strict=True))
        for a, b in pairs:
            if a.shape != b.shape:
                problem = f"output {name!r} has shape {list(a.shape)}, expected {list(b.shape)}"
                return Check(stage, name, layer, problem=problem)
        as_source = stage is Stage.CONVERSION and self._has_half_precision
        float64_outputs = actual if stage is Stage.CONVERSION else expected
        magnitude = compute_magnitude([self._transform_output(index, y) for y in float64_outputs])
        errors = [self._compute_errors(index, a, b) for a, b in pairs]
        max_errors = measure_max_errors(actual, expected)

        def create_check() -> Check:
            noise = self._measure_noise(index, as_source)
            ratios = ErrorNorms.from_arrays(errors).divide(noise)
            return Check(stage, name, layer, noise.divide(magnitude)[0], *ratios, *max_errors)

        check = create_check()
        is_small = sum(error.size for error in errors) < _MIN_ELEMENT_COUNT
        if not check.passed and (is_small or check.error < _BORDERLINE_RATIO):
            self._add_noise_samples(as_source)
            check = create_check()
        nodes = self._baseline.iterate_nodes()
        if not check.passed and any(map(discontinuities.is_discontinuous, nodes)):
            errors = self._mask_discontinuities(index, errors, pairs, as_source)
            check = create_check()
        return check

    def _measure_noise(self, index: int, as_source: bool = False) -> ErrorNorms:
        if as_source not in self._deviations:
            cases = zip(self._feeds, self.reference_outputs, strict=True)
            self._deviations[as_source] = [self._sample_noise(*case, as_source) for case in cases]
        arrays = [self._transform_output(index, y[index]) for y in self.reference_outputs]
        deviations = [outputs[index] for outputs in self._deviations[as_source]]
        if is_softmax(self._outputs[index]) and not any(array.any() for array in arrays):
            # A single class has probability 1. Its logarithm is 0, but has the rounding error of 1.
            arrays = list(map(np.ones_like, arrays))
        return estimate_rounding_noise(arrays, deviations)

    def _sample_noise(
        self, feeds: Arrays, exact: Outputs, as_source: bool, run: int = 0
    ) -> Outputs:
        hook = RoundingNoiseHook(self._seed + run, as_source, self._noise_model)
        rounded = self._baseline.run(feeds, np.float32, hook).values()
        return [
            self._compute_errors(index, a, b) if a.shape == b.shape else np.zeros(0)
            for index, (a, b) in enumerate(zip(rounded, exact, strict=True))
        ]

    def _add_noise_samples(self, as_source: bool) -> None:
        """Sample the rounding error on slightly perturbed feeds, which round differently."""
        deviations, rng = self._deviations[as_source], np.random.default_rng(self._seed)
        for run in range(len(deviations), len(self._feeds) + _EXTRA_RUN_COUNT):
            feeds = dict(self._feeds[run % len(self._feeds)])
            for name, x in feeds.items():
                if x.dtype.kind == "f":
                    feeds[name] = np.asarray(x * rng.uniform(1, 1 + _JITTER, x.shape), x.dtype)
            exact = list(self._baseline.run(feeds).values())
            deviations.append(self._sample_noise(feeds, exact, as_source, run))

    def _mask_discontinuities(
        self,
        index: int,
        errors: Outputs,
        pairs: list[tuple[np.ndarray, np.ndarray]],
        as_source: bool,
    ) -> Outputs:
        """Zero the `errors` that rounding at the input of a discontinuous op can explain."""
        if as_source not in self._tolerances:
            hook = RoundingNoiseHook(self._seed, as_source, self._noise_model)
            self._tolerances[as_source] = [
                discontinuities.compute_tolerances(self._baseline, feeds, hook, self._seed)
                for feeds in self._feeds
            ]
        remaining, count = [], 0
        for error, (a, b), by_name in zip(errors, pairs, self._tolerances[as_source], strict=True):
            tolerance = list(by_name.values())[index]
            is_within = tolerance.shape == b.shape and compute_absolute_error(a, b) <= 2 * tolerance
            count += int(np.sum(is_within & (error > 0)))
            remaining.append(np.where(is_within, 0, error))
        if count:
            self.notes.append(
                "Rounding at a discontinuous op, such as ArgMax, can change "
                f"{format_count(count, 'value')} of {get_value_layer(self._outputs[index])!r}."
            )
        return remaining

    def _transform_output(self, index: int, array: np.ndarray) -> np.ndarray:
        return to_logits(array) if is_softmax(self._outputs[index]) else array

    @cached_property
    def _has_half_precision(self) -> bool:
        nodes = self._baseline.iterate_nodes()
        return any(SOURCE_DTYPE_KEY in value.meta for node in nodes for value in node.outputs)


def is_softmax(value: ir.Value) -> bool:
    while (node := get_producer(value, *REARRANGING_OPS)) and (operand := node.inputs[0]):
        value = operand
    return get_producer(value, "Softmax") is not None
