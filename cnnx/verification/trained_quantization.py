"""Compare onnxruntime with the unoptimized graph of a model that has fake quantization.

A value next to a tie may round either way, and later layers amplify that step. So the unoptimized
graph continues from onnxruntime's integers. Each integer must be a correct rounding of that graph's
value, and the outputs must then agree within the float32 rounding error.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from cnnx.graphs.provenance import get_node_layer
from cnnx.graphs.trained_quantization import (
    MAX_BIAS_ERROR,
    QUOTIENT_ERROR,
    is_trained,
)
from cnnx.graphs.values import get_attribute, get_constant, get_input, get_producer
from cnnx.runtime import Session
from cnnx.source_protocol import ActivationSource
from cnnx.tensor_spec import Arrays
from cnnx.verification.cases import VerificationCase, VerificationSuite
from cnnx.verification.compared_graphs import ComparedGraphs
from cnnx.verification.layer_stage import LayerStage
from cnnx.verification.report.results import (
    MAX_ERROR_RATIO,
    Check,
    ErrorUnit,
    Report,
    Stage,
    attribute_errors,
)
from cnnx.verification.request import Request
from cnnx.verification.tolerance.baseline import Baseline
from cnnx.verification.tolerance.rounding_model import RoundingNoiseHook

_NOTE = (
    "The source rounds activations to integers. A value next to a rounding boundary may differ by "
    "one step, which later layers propagate, so each layer was verified from its own inputs."
)
_UINT8_MAX = 255


class _Integers(NamedTuple):
    """A quantized tensor of the file, and the largest effect of a rounded bias on it, in steps."""

    name: str
    array: np.ndarray
    bias_error: float


def has_trained_quantization(compared: ComparedGraphs) -> bool:
    is_source_quantized = any(map(is_trained, compared.original.graph.model.graph))
    return is_source_quantized and bool(_find_quantized_values(compared.file.graph.model))


def check_trained_quantization(
    report: Report,
    request: Request,
    compared: ComparedGraphs,
    session: Session,
    suite: VerificationSuite,
) -> None:
    """Check the unoptimized graph against the source, and onnxruntime against that graph."""
    source, file, original = compared.source, compared.file, compared.original
    assert isinstance(source, ActivationSource)
    report.notes.append(_NOTE)
    layers = LayerStage(report, request, replace(compared, file=original))
    checker = _RoundingChecker(file.graph.model, session, compared.baseline)
    values = {value.name: value for value in original.graph.outputs}
    outputs = {name: values[original.output_names[key]] for key, name in file.output_names.items()}
    for case in suite.cases:
        with attribute_errors(Stage.CONVERSION):
            if case.activations is None:  # No end-to-end comparison covers this case.
                case = VerificationCase(case.feeds, *source.capture_activations(case.feeds))
            layers.check_cases([case], request.measure_all)
        with attribute_errors(Stage.RUNTIME):
            feeds = file.get_feeds(case.feeds), original.get_feeds(case.feeds)
            checks = checker.check_case(*feeds, outputs)
        if not report.checks or not all(check.passed for check in checks):
            report.checks = checks
        if report.first_mismatch:
            return


class _RoundingChecker:
    def __init__(self, file: ir.Model, session: Session, baseline: Baseline):
        self._session, self._baseline = session, baseline
        nodes = baseline.graph.model.graph
        self._quantizers = {n for n in nodes if n.op_type == "QuantizeLinear" and is_trained(n)}
        # Making a quantized tensor a graph output does not disable integer fusions.
        exposed = file.clone()
        values = _find_quantized_values(exposed)
        exposed.graph.outputs.extend([value for value in values if not value.is_graph_output()])
        self._values = {str(v.name): (key, _get_bias_error(v)) for v, key in values.items()}
        ir.external_data.load_to_model(exposed)
        self._exposed = Session(ir.to_proto(exposed).SerializeToString(), session.provider)

    def check_case(
        self, file_feeds: Arrays, feeds: Arrays, outputs: Mapping[str, ir.Value]
    ) -> list[Check]:
        """Return the check of the first failing or the worst quantizer, then those of `outputs`.

        `outputs` maps the file's output names to the values of the unoptimized graph.
        """
        candidates: dict[bytes, list[_Integers]] = defaultdict(list)
        for name, array in self._exposed.run(file_feeds).items():
            if name in self._values:
                key, bias_error = self._values[name]
                candidates[key].append(_Integers(name, array, bias_error))
        matches: dict[ir.Node, tuple[_Integers, np.ndarray]] = {}

        def substitute_integers(node: ir.Node, inputs: list[Any], compute: Any) -> list[Any]:
            if node in self._quantizers:
                exact = _compute_unrounded(node, *inputs)
                if match := _match_integers(exact, candidates[_get_parameter_key(node)]):
                    matches[node] = match, exact
                    return [match.array]
            return compute(inputs)

        graph = self._baseline.graph
        graph.run(feeds, np.float64, substitute_integers)
        checks = list(self._check_quantizers(feeds, matches))
        worst = [c for c in checks if not c.passed] or sorted(checks, key=lambda c: -c.worst)
        known = {node.outputs[0]: match.array for node, (match, _) in matches.items()}
        subgraph = graph.find_subgraph(list(outputs.values()), known)
        arrays = feeds | {str(value.name): array for value, array in known.items()}
        inputs = {str(value.name): arrays[str(value.name)] for value in subgraph.inputs}
        comparator = self._baseline.create_comparator([inputs], subgraph)
        results = self._session.run(file_feeds)
        actual = [[results[name] for name in outputs]]
        checks = comparator.compare_outputs(Stage.RUNTIME, actual, comparator.reference_outputs)
        return worst[:1] + [replace(c, output=n) for c, n in zip(checks, outputs, strict=True)]

    def _check_quantizers(
        self, feeds: Arrays, matches: Mapping[ir.Node, tuple[_Integers, np.ndarray]]
    ) -> Iterator[Check]:
        baseline, noise = self._baseline, {}
        add_noise = RoundingNoiseHook(baseline.seed, False, baseline.noise_model)

        def measure_noise(node: ir.Node, inputs: list[Any], compute: Any) -> list[Any]:
            if node not in matches:
                return add_noise(node, inputs, compute)
            match, exact = matches[node]
            rounded = _compute_unrounded(node, *inputs)
            if rounded.shape == exact.shape:
                noise[node] = float(np.nan_to_num(abs(rounded - exact)).max(initial=0))
            return [match.array]

        baseline.graph.run(feeds, np.float32, measure_noise)
        for node, (match, exact) in matches.items():
            errors = _compute_errors(match.array, exact)
            limit = 0.5 + match.bias_error + QUOTIENT_ERROR + MAX_ERROR_RATIO * noise.get(node, 0)
            rms, peak = (
                np.sqrt(np.square(errors).sum() / max(errors.size, 1)),
                errors.max(initial=0),
            )
            names = match.name, get_node_layer(node)
            check = Check(Stage.RUNTIME, *names, typical=float(rms), worst=float(peak))
            pattern = (
                f"An integer is {peak:.5f} steps from the unrounded value." if peak > limit else ""
            )
            yield replace(check, limit=limit, unit=ErrorUnit.LSB, pattern=pattern)


def _find_quantized_values(model: ir.Model) -> dict[ir.Value, bytes]:
    """Map the input of each activation's DequantizeLinear to the key of its parameters."""
    nodes = (node for node in model.graph if node.op_type == "DequantizeLinear")
    return {
        x: _get_parameter_key(node)
        for node in nodes
        if get_producer(x := get_input(node, 0), "QuantizeLinear", "Clip", "Cast")
    }


def _get_parameter_key(node: ir.Node) -> bytes:
    return b"".join(a.tobytes() for a in map(get_constant, node.inputs[1:]) if a is not None)


def _get_bias_error(value: ir.Value) -> float:
    """Return half the int32 step of the bias before `value`, capped: the file declares it.

    Below opset 13, a Mul dequantizes the bias.
    """
    while node := get_producer(value, "Clip", "Cast"):
        value = get_input(node, 0)
    quantizer = get_producer(value, "QuantizeLinear")
    conv = quantizer and get_producer(quantizer.inputs[0], "Conv")
    bias = conv and conv.inputs[2:] and get_producer(conv.inputs[2], "DequantizeLinear", "Mul")
    if not quantizer or not bias:
        return 0
    step, scale = get_constant(bias.inputs[1]), get_constant(quantizer.inputs[1])
    if step is None or scale is None or not scale.min() > 0:
        return 0
    return min(MAX_BIAS_ERROR, float(abs(step).max() / scale.min() / 2))


def _compute_unrounded(
    quantizer: ir.Node, x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray
) -> np.ndarray:
    shape = [1] * x.ndim
    if scale.ndim:
        shape[get_attribute(quantizer, "axis", 1)] = -1
    return np.clip(x / scale.reshape(shape) + zero_point.reshape(shape), 0, _UINT8_MAX)


def _compute_errors(integers: np.ndarray, exact: np.ndarray) -> np.ndarray:
    return np.nan_to_num(abs(integers - exact))  # ONNX does not define the integer of NaN.


def _match_integers(exact: np.ndarray, candidates: Sequence[_Integers]) -> _Integers | None:
    """Return the closest candidate, in the layout of `exact`.

    A wrong choice hides no defect: it passes only if it is a correct rounding too.
    """
    shape, best, best_error = np.squeeze(exact).shape, None, np.inf
    for candidate in candidates:
        array = np.squeeze(candidate.array)
        for order in itertools.permutations(range(array.ndim)) if array.size == exact.size else ():
            if array.transpose(order).shape == shape:
                transposed = array.transpose(order).reshape(exact.shape)
                if (error := _compute_errors(transposed, exact).sum()) < best_error:
                    best, best_error = candidate._replace(array=transposed), error
    return best
