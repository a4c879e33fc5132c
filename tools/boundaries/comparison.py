"""Export one case without verification, and compare it with TensorFlow on many inputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import tensorflow as tf

from cnnx import sources
from cnnx.errors import InputShapeError
from cnnx.graphs import OPSET
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.convert_opset import convert_opset
from cnnx.passes.finalize_names import finalize_model
from cnnx.passes.guards import guard_kernels
from cnnx.runtime import Session
from cnnx.strings import to_string_array
from cnnx.targets import X86
from cnnx.translate import translate_source
from tools.boundaries.operands import Operand, combine_boundary_values, draw_input_sets

INPUT_SET_COUNT = 40
_MIN_VALID_INPUTS = 4
_RELATIVE_TOLERANCE = 2e-5
_DENORMAL = 2e-38  # TensorFlow flushes smaller values to zero.


@dataclass(frozen=True)
class BoundaryCase:
    """An elementwise case's tolerance is relative to each value, plus `absolute_tolerance`.

    Other cases' tolerance is relative to the largest finite input or output, since sums cancel.
    """

    function: Callable
    operands: Sequence[Operand]
    is_elementwise: bool = False
    absolute_tolerance: float = _DENORMAL
    opset: int = OPSET
    # Set if TensorFlow's kernel may ignore a NaN, depending on the operands' order or values.
    may_propagate_nan: bool = False

    def trace(self):
        specs = [operand.create_spec(f"x{index}") for index, operand in enumerate(self.operands)]
        function = tf.function(lambda *inputs: self.function(*inputs), autograph=False)
        return function.get_concrete_function(*specs)


def check_case(case: BoundaryCase, seed: int = 0) -> None:
    """Raise an AssertionError with the first input on which an export differs from TensorFlow."""
    function = case.trace()
    sessions = dict(_create_sessions(function, case.opset))
    input_sets = draw_input_sets(case.operands, seed, INPUT_SET_COUNT)
    if case.is_elementwise:
        input_sets = chain(combine_boundary_values(case.operands), input_sets)
    accepted_count = 0
    for inputs in input_sets:
        tensors = [tf.constant(x, x.dtype) for x in inputs]
        try:
            expected = list(map(_to_array, tf.nest.flatten(function(*tensors))))
        except tf.errors.OpError:
            continue
        accepted_count += 1
        for stage, session in sessions.items():
            try:
                _check_outputs(case, session, inputs, expected)
            except Exception as error:
                with np.printoptions(threshold=60, linewidth=200):
                    raise AssertionError(f"{stage}: {error}\nInputs: {inputs}") from error
    assert accepted_count >= _MIN_VALID_INPUTS, f"TensorFlow accepts only {accepted_count} inputs"


def _to_array(tensor: tf.Tensor) -> np.ndarray:
    return to_string_array(tensor.numpy()) if tensor.dtype == tf.string else np.asarray(tensor)


def _create_sessions(function, opset: int) -> Iterator[tuple[str, Session]]:
    source = sources.load_source(function)
    unoptimized = translate_source(source).model
    for stage, model in (("optimized", X86.optimize(unoptimized)), ("unoptimized", unoptimized)):
        guard_kernels(model)
        convert_opset(model, opset)
        finalize_model(model, [spec.name for spec in source.outputs], {})
        yield stage, Session(serialize_model(model), threads=1)


def _check_outputs(
    case: BoundaryCase, session: Session, inputs: list, expected_outputs: list
) -> None:
    try:
        outputs = session.run({f"x{index}": array for index, array in enumerate(inputs)})
    except InputShapeError:
        if any(array.size == 0 for array in (*inputs, *expected_outputs)):
            return  # cnnx rejects empty tensors that would crash onnxruntime.
        raise
    for index, (actual, expected) in enumerate(
        zip(outputs.values(), expected_outputs, strict=True)
    ):
        types = [f"{array.dtype}{list(array.shape)}" for array in (actual, expected)]
        assert types[0] == types[1], f"output {index} is {types[0]}, expected {types[1]}"
        mask = _find_mismatches(case, actual, expected, inputs)
        if mask.any():
            arguments = [
                np.broadcast_to(x, actual.shape)[mask] for x in inputs[:3] if case.is_elementwise
            ]
            raise AssertionError(
                f"output {index} is {actual[mask][:6]}, expected {expected[mask][:6]}, at "
                f"{[x[:6] for x in arguments] or np.argwhere(mask)[:3].tolist()}"
            )


def _find_mismatches(case: BoundaryCase, actual: np.ndarray, expected: np.ndarray, inputs: list):
    if expected.dtype.kind != "f":
        return np.asarray(actual != expected)
    magnitude = np.abs(expected.astype("float64"))
    if not case.is_elementwise:
        arrays = [array for array in (expected, *inputs) if array.dtype.kind == "f"]
        magnitude = max(np.abs(array[np.isfinite(array)]).max(initial=0) for array in arrays)
    with np.errstate(all="ignore"):
        error = np.abs(actual.astype("float64") - expected)
    is_close = error <= _RELATIVE_TOLERANCE * magnitude + case.absolute_tolerance
    # Whether a sum is infinite or NaN depends on the order of its terms.
    is_same_infinity = actual == expected if case.is_elementwise else ~np.isfinite(actual)
    is_match = np.where(np.isnan(expected), ~np.isfinite(actual), is_same_infinity)
    is_match = np.where(np.isfinite(expected), is_close, is_match)
    if case.may_propagate_nan and any(np.isnan(array).any() for array in inputs):
        is_match |= np.isnan(actual)
    return np.asarray(~is_match)
