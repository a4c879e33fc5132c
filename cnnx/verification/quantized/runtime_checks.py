"""Compare onnxruntime with the reference executor on an int8 or float16 graph.

The reference continues from the runtime's integers, so rounding differences do not accumulate.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.runtime import Session
from cnnx.tensor_spec import Arrays
from cnnx.verification.quantized.quantizers import (
    expose_quantizers,
    find_activation_quantizers,
    get_unrounded_value,
)
from cnnx.verification.reference_graph import ReferenceGraph
from cnnx.verification.tolerance.error_metrics import compute_absolute_error, measure_max_errors

# A value's name, its errors in the comparator's unit, and its max absolute and relative error.
type _Errors = Iterator[tuple[str, np.ndarray, tuple[float, float]]]

# Against the unrounded value: correct rounding gives at most 0.5 LSB, and truncation up to 1.
MAX_LSB_ERROR = 0.75
_STEP_COUNT = 255
_MIN_MAGNITUDE = 1e-37
_FLOAT16_EPSILON = 2.0**-11


class Int8Comparator:
    def __init__(self, model: ir.Model, session: Session):
        self._reference, self._session = ReferenceGraph(model), session
        # Making a QuantizeLinear's result a graph output does not disable integer fusions.
        exposed = model.clone()
        names = expose_quantizers(exposed)
        self._nodes = dict(zip(find_activation_quantizers(model), names, strict=True))
        ir.external_data.load_to_model(exposed)
        self._exposed = Session(ir.to_proto(exposed).SerializeToString(), session.provider)

    def compute_errors(self, feeds: Arrays) -> _Errors:
        """Yield errors in LSB, in graph order. For a float output, 1 LSB is 1/255 of its range."""
        exposed, outputs = self._exposed.run(feeds), self._session.run(feeds)
        layer_errors = []
        # A quantizer in a loop has one result for each iteration.
        results = {
            node: iter(
                [exposed[name]] if node.graph is self._reference.model.graph else exposed[name]
            )
            for node, name in self._nodes.items()
        }

        def substitute_output(node: ir.Node, inputs: list[Any], compute: Any) -> list[Any]:
            if node not in self._nodes:
                return compute(inputs)
            quantized = np.asarray(next(results[node]))
            errors = _measure_lsb_errors(quantized, node, inputs)
            layer_errors.append((str(node.outputs[0].name), *errors))
            return [quantized.astype(inputs[0].dtype) if node.op_type == "Round" else quantized]

        expected = self._reference.run(feeds, np.float64, substitute_output)
        yield from layer_errors
        # A runtime may merge two consecutive roundings, unless the first one is a graph output.
        is_same = all(np.array_equal(y, exposed[k], equal_nan=True) for k, y in outputs.items())
        dithered = expected if is_same else self._run_dithered(feeds)
        for name, y in outputs.items():
            finite = expected[name][np.isfinite(expected[name])].astype(np.float64)
            step = float(finite.max(initial=0) - finite.min(initial=0)) / _STEP_COUNT
            noise = float(compute_absolute_error(dithered[name], expected[name]).max(initial=0))
            error = compute_absolute_error(y, expected[name]) / max(step, 4 * noise, _MIN_MAGNITUDE)
            yield name, error, measure_max_errors([y], [expected[name]])

    def _run_dithered(self, feeds: Arrays) -> Arrays:
        rng = np.random.default_rng(0)

        def add_dither(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> list[Any]:
            if node not in self._nodes:
                return compute(inputs)
            x, *parameters = inputs
            scale = parameters[0] if parameters else 1
            return compute([x + scale * rng.uniform(-0.5, 0.5, x.shape), *parameters])

        return self._reference.run(feeds, np.float64, add_dither)


def _measure_lsb_errors(
    quantized: np.ndarray, node: ir.Node, inputs: list[Any]
) -> tuple[np.ndarray, tuple[float, float]]:
    exact, parameters = get_unrounded_value(node, inputs)
    exact = np.where(np.isnan(exact), quantized, exact)  # ONNX does not define NaN's integer.
    actual, expected = ([parameters.to_real(y)] for y in (quantized, exact))
    return abs(quantized - exact).astype(np.float32), measure_max_errors(actual, expected)


class Float16Comparator:
    def __init__(self, model: ir.Model, session: Session):
        self._reference, self._session = ReferenceGraph(model), session

    def compute_errors(self, feeds: Arrays) -> _Errors:
        """Yield each output's errors in multiples of its float16 rounding error."""
        exact = self._reference.run(feeds, np.float64, _skip_casts)
        rounded = self._reference.run(feeds, np.float64, _round_outputs)
        for name, y in self._session.run(feeds).items():
            error, noise = (compute_absolute_error(x, exact[name]) for x in (y, rounded[name]))
            if y.dtype.kind != "f":  # Rounding can change discrete outputs, so count the changes.
                error = np.array([np.count_nonzero(error) / (np.count_nonzero(noise) or 1)])
            else:
                peak = abs(exact[name][np.isfinite(exact[name])]).max(initial=_MIN_MAGNITUDE)
                error = error / noise[np.isfinite(noise)].max(initial=peak * _FLOAT16_EPSILON)
            yield name, error, measure_max_errors([y], [exact[name]])


def _is_float16(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT16


def _skip_casts(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> list[Any]:
    return inputs if node.op_type == "Cast" and _is_float16(node.outputs[0]) else compute(inputs)


def _round_outputs(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> list[Any]:
    results = zip(node.outputs, compute(inputs), strict=False)
    return [y.astype(np.float16).astype(y.dtype) if _is_float16(v) else y for v, y in results]
