"""Find the guessed matches that may hold only on the sample, and so not on boundary inputs.

A Relu's output equals that of a Relu6 until some element exceeds 6.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.op_traits import REARRANGING_OPS, WEIGHTED_OPS
from cnnx.graphs.values import get_nonconstant_inputs
from cnnx.verification.coverage.subgraph_pairs import Execution, SubgraphPair
from cnnx.verification.layerwise.search import MAX_MATCH_ERROR

_AFFINE_OPS = {"Add", "Sub", "Mul", "Div", "BatchNormalization"}


def find_ambiguous_matches(pair: SubgraphPair, pairs: Collection[SubgraphPair]) -> set[ir.Value]:
    """Return the guesses at the ends of `pair` that another value of either graph also equals."""
    values = (*pair.inputs.values(), *pair.file.subgraph.outputs)
    guesses = (value for value in values if value in pair.matches and pair.matches[value].is_guess)
    return {value for value in guesses if _is_ambiguous(value, pairs)}


def _is_ambiguous(value: ir.Value, pairs: Collection[SubgraphPair]) -> bool:
    def find_equal_values(pair: SubgraphPair) -> list[set[ir.Value]]:
        y = pair.matches[value].activation.array
        return [_find_equal_values(execution, y) for execution in (pair.file, pair.original)]

    upstream = next((find_equal_values(p) for p in pairs if value in p.file.subgraph.outputs), [])
    if not upstream or any(len(values) != 1 for values in upstream):
        return True
    # The first of several equal values is the same tensor in both graphs, if like ops compute it.
    op_types = {node.op_type for (root,) in upstream if (node := root.producer())}
    if len(op_types) == 1 or op_types <= _AFFINE_OPS | WEIGHTED_OPS:
        return False
    downstream = (find_equal_values(p) for p in pairs if value in p.inputs.values())
    return any(len(values) > 1 for sides in downstream for values in sides)


def _find_equal_values(execution: Execution, y: np.ndarray) -> set[ir.Value]:
    """Return the values with the elements of `y`, counting those that are always equal once."""
    values: set[Any] = set()
    expected = np.sort(y, axis=None)
    tolerance = MAX_MATCH_ERROR * np.abs(y).max(initial=0)

    def record_value(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> Any:
        outputs = compute(inputs)
        for value, x in zip((*node.inputs, *node.outputs), (*inputs, *outputs), strict=False):
            is_comparable = (
                value is not None and getattr(x, "size", None) == y.size and x.dtype.kind == "f"
            )
            if is_comparable and np.allclose(np.sort(x, axis=None), expected, 0, tolerance):
                values.add(value)
        return outputs

    execution.run(hook=record_value)
    return {value for value in values if _get_linear_operand(value) not in values}


def _get_linear_operand(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    operands = get_nonconstant_inputs(node) if node else []
    is_linear = node and (
        node.op_type in REARRANGING_OPS or (node.op_type in _AFFINE_OPS and len(operands) == 1)
    )
    return operands[0] if is_linear and operands else None
