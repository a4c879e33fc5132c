"""Check each quantizer of a file against the source's integers, and continue from those."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from cnnx.quantization_parameters import QuantizationParameters
from cnnx.source_protocol import QuantizedActivation
from cnnx.verification.quantized.quantizers import find_activation_quantizers, get_unrounded_value
from cnnx.verification.report.results import Check, ErrorUnit, Stage
from cnnx.verification.tolerance.error_metrics import ErrorNorms, measure_max_errors

# Against the unrounded value. One rounding gives 0.5 LSB; LiteRT rounds twice and uses tables.
MAX_LSB_ERROR = 1.5
_MATCH_SAMPLE_COUNT = 4096
_TIE_DISTANCE = 5e-4  # In LSB: the float32 error of a value of up to 255 LSB.
_TIE_MARGIN = 2  # The effects of all ties together can partly cancel.


class _Candidate(NamedTuple):
    activation: QuantizedActivation
    array: np.ndarray  # A view of the source's integers, in the file's order of axes.
    offset: int  # The file's integers minus the source's.


class SubstitutionHook:
    """A quantizer without a match is covered by the check of the next layer or of the output.

    The source does not expose the values inside its loops, so it may round a near tie there in
    either direction. `reverses_ties` rounds each of them the other way, to measure their effect.
    """

    def __init__(
        self,
        model: ir.Model,
        activations: Sequence[QuantizedActivation],
        reverses_ties: bool = False,
    ):
        self._graph, self._activations = model.graph, activations
        self._reverses_ties = reverses_ties
        self._iterations = dict.fromkeys(find_activation_quantizers(model), 0)
        self.checks: list[Check] = []
        self.has_unmatched_ties = False
        self._unrounded: dict[int, np.ndarray] = {}  # By index of the check, after such a tie.

    def widen_limits(self, reversed_run: SubstitutionHook) -> None:
        """Add to each check's limit the effect of the near ties that precede it."""
        for index, exact in self._unrounded.items():
            other = reversed_run._unrounded.get(index, exact)
            effect = _TIE_MARGIN * float(np.nanmax(abs(other - exact), initial=0))
            check = self.checks[index]
            self.checks[index] = replace(check, limit=round(check.limit + effect, 2))

    def __call__(self, node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> list[Any]:
        results = compute(inputs)
        if node not in self._iterations:
            return results
        (rounded,), (exact, parameters) = results, get_unrounded_value(node, inputs)
        candidates = [
            _Candidate(activation, layout, offset)
            for activation, array in self._select_arrays(node)
            if array.size == exact.size
            if (offset := _match_parameters(activation, parameters)) is not None
            for layout in _iterate_layouts(array, exact)
        ]
        self._iterations[node] += 1
        if candidates:
            return [self._check_nearest(candidates, exact, parameters).astype(rounded.dtype)]
        if node.op_type != "Round" or node.graph is self._graph:
            return results
        is_tie = abs(exact - rounded) > 0.5 - _TIE_DISTANCE
        self.has_unmatched_ties |= bool(is_tie.any())
        return [rounded + is_tie * np.sign(exact - rounded)] if self._reverses_ties else results

    def _select_arrays(self, node: ir.Node) -> Iterator[tuple[QuantizedActivation, np.ndarray]]:
        """Yield the source's arrays, or for `node` in a loop, their values in this iteration."""
        is_in_loop, iteration = node.graph is not self._graph, self._iterations[node]
        for activation in self._activations:
            if not is_in_loop and not activation.is_sequence:
                yield activation, activation.array
            elif is_in_loop and activation.is_sequence and iteration < len(activation.array):
                yield activation, activation.array[iteration]

    def _check_nearest(
        self, candidates: list[_Candidate], exact: np.ndarray, parameters: QuantizationParameters
    ) -> np.ndarray:
        """Add the check of the candidate that is nearest to `exact`, and return its integers."""
        for step in (exact.size // _MATCH_SAMPLE_COUNT | 1, 1):  # A sample usually decides.
            if len(candidates) > 1:
                sample = np.nan_to_num(exact.flat[::step])
                errors = [np.square(sample - c.array.flat[::step] - c.offset) for c in candidates]
                distances = np.array([error.sum() for error in errors])
                candidates = list(itertools.compress(candidates, distances == distances.min()))
        activation, array, offset = candidates[0]
        quantized = array.reshape(exact.shape).astype("int32") + offset
        to_real = replace(parameters, scale=activation.quantization.scale).to_real
        max_errors = measure_max_errors([to_real(exact)], [to_real(quantized)])
        error = ErrorNorms.from_arrays([quantized - exact])
        check = create_lsb_check(activation.layer, error, max_errors)
        if self.has_unmatched_ties:
            self._unrounded[len(self.checks)] = exact
        self.checks.append(replace(check, limit=round(MAX_LSB_ERROR + activation.kernel_error, 2)))
        return quantized


def _match_parameters(
    activation: QuantizedActivation, actual: QuantizationParameters
) -> int | None:
    """Return the offset from the integers of `activation` to the file's, or None on a mismatch."""
    expected, dtype = activation.quantization, activation.array.dtype
    offset = int(actual.zero_point) - int(expected.zero_point)
    if actual.zero_point.dtype.itemsize > 1:  # A Round has no parameters to compare.
        return offset if dtype.itemsize > 1 else None
    # The file may store the source's int8 values as uint8.
    is_shift = offset == np.iinfo(actual.zero_point.dtype).min - np.iinfo(dtype).min
    return offset if is_shift and expected.scale == np.float32(actual.scale) else None


def _iterate_layouts(array: np.ndarray, target: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each transposition of `array` that has the shape of `target`, ignoring size-1 axes."""
    array, shape = array.squeeze(), target.squeeze().shape
    for permutation in itertools.permutations(range(array.ndim)):
        if (transposed := array.transpose(permutation)).shape == shape:
            yield transposed


def create_lsb_check(name: str, error: ErrorNorms, max_errors: tuple[float, float]) -> Check:
    check = Check(Stage.CONVERSION, name, name, math.nan, error.rms, error.peak, *max_errors)
    return replace(check, limit=MAX_LSB_ERROR, unit=ErrorUnit.LSB)
