"""Decide whether a failing subgraph is a mismatch, or the result of a false match.

A false match only resembles its activation, like a convolution before a BatchNorm with default
statistics. Substituting the activation there corrupts the following subgraphs, whereas it corrects
them after a real defect.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from cnnx.graphs.op_traits import REARRANGING_OPS, WEIGHTED_OPS
from cnnx.verification.layerwise.alignment import Alignment
from cnnx.verification.layerwise.search import iterate_candidates
from cnnx.verification.layerwise.subgraph_checks import SubgraphChecker
from cnnx.verification.tolerance.rounding_model import EPSILON

_MIN_IMPROVEMENT = 4
_MAX_FALSE_MATCH_DEPTH = 3
_MAX_NODES = 12  # A better value for an activation is among this many nodes after its match.


@dataclass(frozen=True)
class Verdict:
    alignment: Alignment  # Without the matches that proved false.
    failure: ir.Value | None  # The output of the first failing subgraph, if the file is wrong.


def decide_verdict(checker: SubgraphChecker, alignment: Alignment) -> Verdict:
    """Remove the false matches. A guess that is neither refuted nor confirmed fails nothing."""
    first_pass = None
    while True:
        alignment, suspects, is_confirmed = _scan_failures(checker, alignment)
        first_pass = first_pass or Verdict(alignment, next(iter(suspects), None))
        if is_confirmed:
            return first_pass if first_pass.failure else Verdict(alignment, suspects[0])
        if not suspects:
            return Verdict(alignment, None)
        alignment = alignment.replace_matches(
            {v for v in suspects if alignment.matches[v].is_guess}
        )


def _scan_failures(
    checker: SubgraphChecker, alignment: Alignment
) -> tuple[Alignment, list[ir.Value], bool]:
    """Return the corrected alignment, its unrefuted failures, and whether the last is confirmed."""
    suspects: list[ir.Value] = []
    while output := _find_failure(checker, alignment, suspects):
        if corrected := next(_iterate_corrections(checker, alignment, output, suspects), None):
            alignment = corrected
            suspects = [value for value in suspects if value in alignment.matches]
            continue
        inputs = alignment.subgraphs[output].inputs
        is_independent = not any(value in inputs for value in suspects)
        suspects.append(output)
        if is_independent and _is_confirmed(checker, alignment, output):
            return alignment, suspects, True
    return alignment, suspects, False


def _find_failure(
    checker: SubgraphChecker, alignment: Alignment, ignored: list[ir.Value]
) -> ir.Value | None:
    failures = (v for v in alignment.matches if not checker.check_subgraph(alignment, v).passed)
    return next((value for value in failures if value not in ignored), None)


def _iterate_corrections(
    checker: SubgraphChecker, alignment: Alignment, output: ir.Value, suspects: list[ir.Value]
) -> Iterator[Alignment]:
    """Yield the alignments that explain the failure of `output` by a false match."""
    if not output.is_graph_output():
        if alignment.matches[output].is_guess:
            yield from _move_match(checker, alignment, output)
        yield from _remove_match(alignment, output, 1 if suspects else _MAX_FALSE_MATCH_DEPTH)
    # An input may equal its activation within the tolerance, but lack an epsilon before a Log.
    for _ in range(0 if suspects else _MAX_FALSE_MATCH_DEPTH):
        inputs = [v for v in alignment.subgraphs[output].inputs if v in alignment.matches]
        removed = {value for value in inputs if not value.is_graph_output()}
        if not removed:
            return
        are_guesses = any(alignment.matches[value].is_guess for value in removed)
        alignment = alignment.replace_matches(removed)
        if checker.check_subgraph(alignment, output).passed:
            yield alignment
        if not are_guesses:
            return


def _move_match(
    checker: SubgraphChecker, alignment: Alignment, old: ir.Value
) -> Iterator[Alignment]:
    """Move the match of `old` to a nearby value that passes."""
    for dependent in alignment.find_dependents({old})[:1]:
        nodes = [
            *alignment.subgraphs[old].nodes,
            *alignment.subgraphs[dependent].nodes[:_MAX_NODES],
        ]
        values = alignment.run_nodes([n for n in nodes if dependent not in n.outputs])
        for new, match in iterate_candidates(values, [alignment.matches[old].activation]):
            error = _MIN_IMPROVEMENT * match.measure_error(values[new]).relative_error
            if error < alignment.errors[old].relative_error and new not in alignment.matches:
                moved = alignment.replace_matches({old}, {new: match})
                if checker.check_subgraph(moved, new).passed:
                    yield moved


def _remove_match(alignment: Alignment, value: ir.Value, depth: int) -> Iterator[Alignment]:
    """Remove the match of `value` if the following subgraphs are much more accurate without it."""
    removed = {value}
    for _ in range(depth):
        outputs = alignment.find_dependents(removed)
        if (error := _get_max_error(alignment, outputs)) > _MIN_IMPROVEMENT * EPSILON:
            merged = alignment.replace_matches(removed)
            if _MIN_IMPROVEMENT * _get_max_error(merged, outputs) < error:
                yield merged
        # A passing subgraph, such as a ReLU, may only have propagated the false match.
        removed |= {output for output in outputs if not output.is_graph_output()}


def _is_confirmed(checker: SubgraphChecker, alignment: Alignment, value: ir.Value) -> bool:
    """Return whether the file's following nodes expect the activation of `value`."""
    if not alignment.matches[value].is_guess:
        return True
    dependents = alignment.find_dependents({value})
    if not (passing := [v for v in dependents if checker.check_subgraph(alignment, v).passed]):
        return False
    merged = alignment.replace_matches({value})
    if any(not checker.check_subgraph(merged, output).passed for output in passing):
        return True
    # The next op may suppress the difference, as a Softmax does with an offset.
    origin = checker.get_baseline_value(alignment, value)
    is_same_op = origin is None or _list_consumer_ops(origin) & _list_consumer_ops(value)
    return passing == dependents and bool(is_same_op)


def _get_max_error(alignment: Alignment, outputs: list[ir.Value]) -> float:
    return max((alignment.errors[value].relative_error for value in outputs), default=0)


def _list_consumer_ops(value: ir.Value) -> set[str]:
    op_types = set()
    for node in value.consumers():
        if node.op_type in REARRANGING_OPS:
            op_types |= _list_consumer_ops(node.outputs[0])
        elif node.op_type != "Shape":
            op_types |= WEIGHTED_OPS if node.op_type in WEIGHTED_OPS else {node.op_type}
    return op_types
