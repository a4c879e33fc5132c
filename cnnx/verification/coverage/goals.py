"""The conditions on a node's operands that some test input should meet."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.data_flow import find_dependent_values, is_shape_op
from cnnx.graphs.op_traits import DATA_MOVEMENT_OPS, ELEMENTWISE_OPS
from cnnx.graphs.values import get_attribute, get_constant, get_optional_input, get_producer
from cnnx.verification.report.results import Feature

_COMPARISON_OPS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_TAIL_OPS = {"Sigmoid", "Softmax", "Exp"}
# By op type, the input in which a small absolute error becomes a large one.
_AMPLIFIED_INPUTS = {"Log": 0, "Pow": 0, "Reciprocal": 0, "Div": 1}
_TAIL_PATH_OPS = ELEMENTWISE_OPS | DATA_MOVEMENT_OPS | {"ReduceSum", "ReduceMean", "ReduceMax"}
_MAX_TAIL_DEPTH = 5
_TAIL = 20.0  # Beyond this logit, a probability is below float32's epsilon.
_MAX_BOUND = 1e6  # A larger constant stands for infinity.
_RELATIONS = {"below": np.less, "at": np.equal, "above": np.greater}


@dataclass(frozen=True, eq=False)
class Goal:
    """`is_met` takes the inputs of `node`. Without it, the goal is a step of zeros."""

    feature: Feature
    node: ir.Node
    label: str
    is_met: Callable[[list[Any]], Any] | None
    constant: float | None = None  # A value that test inputs should reach and cross.


def is_guard(node: ir.Node) -> bool:
    """Return whether `node` reads a shape, or detects NaN, infinity or a negative index."""
    if node.op_type == "Less" and (bound := get_constant(node.inputs[1])) is not None:
        return bound.dtype.kind == "i" and not bound.any()
    return is_shape_op(node) or node.op_type in ("IsNaN", "IsInf")


def find_data_values(nodes: Iterable[ir.Node], inputs: Iterable[ir.Value]) -> set[ir.Value]:
    """Return the values that valid elements of `inputs` can change."""
    return find_dependent_values(nodes, inputs, is_guard)


def list_goals(nodes: Iterable[ir.Node], data: Collection[ir.Value]) -> list[Goal]:
    """Return the goals of those `nodes` whose operands are in `data`."""
    return [
        goal
        for node in nodes
        if not node.domain
        and node.outputs[0] in data
        and (indices := [i for i, x in enumerate(node.inputs) if x in data])
        for goal in _iterate_goals(node, indices)
    ]


def find_tail_values(node: ir.Node) -> set[ir.Value]:
    """Return the values between a Sigmoid, Softmax or Exp and a Log, Div or Pow that follows."""

    def visit_value(value: ir.Value, depth: int) -> set[ir.Value]:
        path: set[ir.Value] = set()
        for consumer, index in value.uses():
            if _AMPLIFIED_INPUTS.get(consumer.op_type) == index:
                path.add(value)
            elif depth and consumer.op_type in _TAIL_PATH_OPS:
                path |= visit_value(consumer.outputs[0], depth - 1)
        return path and path | {value}

    return visit_value(node.outputs[0], _MAX_TAIL_DEPTH) if node.op_type in _TAIL_OPS else set()


def _iterate_goals(node: ir.Node, data_indices: list[int]) -> Iterator[Goal]:
    op_type, index = node.op_type, data_indices[0]
    if op_type in _COMPARISON_OPS | {"Min", "Max"} and len(node.inputs) == 2:
        is_comparison = op_type in _COMPARISON_OPS
        constant = get_constant(node.inputs[1 - index])
        relations = ["below", "above", *["at"] * (is_comparison and constant is not None)]
        if constant is not None and constant.dtype.kind in "fiu":
            feature = Feature.COMPARISON if is_comparison else Feature.SATURATION
            if op_type == "Equal":
                relations = ["at"]
            elif _is_count(node.inputs[index]) and not constant.any():
                relations.remove("below")
            yield from _compare_operand(feature, node, index, constant, relations)
        elif is_comparison and op_type != "Equal":
            for name in relations:
                yield Goal(
                    Feature.COMPARISON,
                    node,
                    f"{name} its other operand",
                    partial(_compare_inputs, name),
                )
    elif op_type in ("If", "Where") and index == 0:
        yield Goal(Feature.BRANCH, node, "true branch", lambda inputs: inputs[0].any())
        yield Goal(Feature.BRANCH, node, "false branch", lambda inputs: not inputs[0].all())
    elif op_type in ("Div", "Reciprocal") and len(node.inputs) - 1 in data_indices:
        yield Goal(Feature.DIVISION, node, "a step of zeros", None)
    elif find_tail_values(node):
        if op_type == "Softmax":
            yield Goal(Feature.TAIL, node, "saturated", partial(_is_saturated, node))
        else:
            yield from _compare_operand(Feature.TAIL, node, 0, -_TAIL, ["below"])
            yield from _compare_operand(Feature.TAIL, node, 0, _TAIL, ["above"])
    elif index == 0:
        for name, bound in zip(("below", "above"), _get_bounds(node), strict=False):
            if bound is not None:
                yield from _compare_operand(Feature.SATURATION, node, 0, bound, [name])


def _is_count(value: ir.Value | None) -> bool:
    """Return whether `value` counts the true elements of a mask, as the translation of Any does."""
    while node := get_producer(value, "ReduceSum", "ReduceMax", "ReduceMin", "Cast"):
        value = node.inputs[0]
    return get_producer(value, "Not", "And", "Or", *_COMPARISON_OPS) is not None


def _get_bounds(node: ir.Node) -> list[Any]:
    """Return the operand values at which `node` starts to saturate, the lower one first."""
    match node.op_type:
        case "Relu":
            return [0]
        case "HardSwish":
            return [-3, 3]
        case "HardSigmoid" if alpha := get_attribute(node, "alpha", 0.2):
            return sorted((y - get_attribute(node, "beta", 0.5)) / alpha for y in (0, 1))
        case "Clip":  # Before opset 11, the bounds are attributes.
            bounds = {"min": get_optional_input(node, 1), "max": get_optional_input(node, 2)}
            return [
                get_attribute(node, name, get_constant(value)) for name, value in bounds.items()
            ]
    return []


def _compare_operand(
    feature: Feature, node: ir.Node, index: int, bound: Any, relations: list[str]
) -> Iterator[Goal]:
    def is_met(relation: str, inputs: list[Any]) -> bool:
        return bool(_RELATIONS[relation](inputs[index], bound).any())

    if np.size(bound) and abs(constant := float(np.ravel(bound)[0])) < _MAX_BOUND:
        text = f"{constant:g}" if np.size(bound) == 1 else "its constants"
        for name in relations:
            yield Goal(feature, node, f"{name} {text}", partial(is_met, name), constant)


def _compare_inputs(relation: str, inputs: list[Any]) -> bool:
    return bool(_RELATIONS[relation](*inputs).any())


def _is_saturated(softmax: ir.Node, inputs: list[Any]) -> bool:
    return inputs[0].size and np.ptp(inputs[0], get_attribute(softmax, "axis", -1)).max() > _TAIL
