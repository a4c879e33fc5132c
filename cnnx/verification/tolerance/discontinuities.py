"""Compute tolerances for outputs that depend on a discontinuous op, such as ArgMax or Round."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.graphs.trained_quantization import QUOTIENT_ERROR, get_scale, is_trained
from cnnx.graphs.values import get_attribute
from cnnx.tensor_spec import Arrays
from cnnx.verification.reference_graph import Hook, ReferenceGraph
from cnnx.verification.report.results import MAX_ERROR_RATIO

type _Operands = dict[tuple[ir.Node, int], list[np.ndarray]]  # By node and input index, per call.

_OP_TYPES = {"ArgMax", "ArgMin", "TopK", "Round", "Floor", "Ceil", "Sign", "Mod", "Hardmax"}
_OP_TYPES |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ThresholdedRelu"}
_OP_TYPES |= {"QuantizeLinear", "DynamicQuantizeLinear", "NonMaxSuppression", "NonZero"}
_RANDOM_RUN_COUNT = 10


def is_discontinuous(node: ir.Node) -> bool:
    types = [value.dtype for value in node.inputs if value is not None]
    if all(dtype is not None and not dtype.is_floating_point() for dtype in types):
        return False  # Integer inputs, such as shapes, have no rounding error.
    if node.op_type == "Cast":
        return get_attribute(node, "to") not in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return node.op_type in _OP_TYPES or (node.op_type == "MaxPool" and len(node.outputs) > 1)


def compute_tolerances(graph: ReferenceGraph, feeds: Arrays, noise: Hook, seed: int) -> Arrays:
    """Return each output element's change when the inputs of discontinuous ops are perturbed.

    The perturbation is `MAX_ERROR_RATIO` times the input's rounding error. A value that is exact in
    float32, such as a Relu's zero, is not perturbed, so `>` in place of `>=` is still detected.
    """
    expected, exact = _record_operands(graph, feeds, np.float64, None)
    _, rounded = _record_operands(graph, feeds, np.float32, noise)
    deltas = {
        k: list(map(_compute_delta, exact[k], rounded.get(k, []), strict=False)) for k in exact
    }
    for node, index in deltas:
        if is_trained(node) and index == 0:  # The source rounds x / scale, and breaks ties upward.
            minimum = QUOTIENT_ERROR * get_scale(node).max()
            pairs = zip(deltas[node, 0], exact[node, 0], strict=False)
            deltas[node, 0] = [np.maximum(delta, np.full(x.shape, minimum)) for delta, x in pairs]
    rng = np.random.default_rng(seed)
    directions: list[Callable[[tuple[int, ...]], Any]] = [lambda _: 1, lambda _: -1]
    directions += [lambda shape: rng.choice([-1, 1], shape)] * _RANDOM_RUN_COUNT
    tolerances = {name: np.zeros(array.shape) for name, array in expected.items()}
    for direction in directions:
        try:
            outputs = graph.run(feeds, np.float64, _create_perturbation_hook(deltas, direction))
        except CnnxError:  # A perturbed index can be out of range.
            continue
        for name, y in outputs.items():
            if y.shape == expected[name].shape:
                is_text = y.dtype.hasobject
                change = y != expected[name] if is_text else abs(y.astype(float) - expected[name])
                tolerances[name] = np.fmax(tolerances[name], change)
    return tolerances


def _find_sensitive_inputs(node: ir.Node, inputs: list[Any]) -> list[int]:
    operands = enumerate(inputs if is_discontinuous(node) else ())
    return [index for index, x in operands if isinstance(x, np.ndarray) and x.dtype.kind == "f"]


def _record_operands(
    graph: ReferenceGraph, feeds: Arrays, dtype: type, hook: Hook | None
) -> tuple[Arrays, _Operands]:
    operands: _Operands = {}

    def record_inputs(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> list[Any]:
        for index in _find_sensitive_inputs(node, inputs):
            operands.setdefault((node, index), []).append(inputs[index].copy())
        return compute(inputs) if hook is None else hook(node, inputs, compute)

    return graph.run(feeds, dtype, record_inputs), operands


def _compute_delta(exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    if exact.shape != rounded.shape or not exact.size:
        return np.zeros(())
    error = np.nan_to_num(abs(exact - rounded), posinf=0)
    return MAX_ERROR_RATIO * np.where(error > 0, np.maximum(error, np.sqrt(np.mean(error**2))), 0)


def _create_perturbation_hook(deltas: _Operands, direction: Callable[..., Any]) -> Hook:
    iterators = {key: iter(arrays) for key, arrays in deltas.items()}

    def perturb_inputs(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> list[Any]:
        perturbed = list(inputs)
        for i in _find_sensitive_inputs(node, inputs):
            delta = next(iterators.get((node, i), iter(())), np.zeros(()))
            if delta.shape == inputs[i].shape and delta.any():
                # The two operands of a comparison move in opposite directions.
                perturbed[i] = np.asarray(inputs[i] + delta * direction(delta.shape) * (-1) ** i)
        return compute(perturbed)

    return perturb_inputs
