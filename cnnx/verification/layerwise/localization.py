"""Find a wrong value inside a subgraph, whose error is too large for matching by value."""

from collections.abc import Iterable

import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.graphs.provenance import LAYER_OPS
from cnnx.source_protocol import LayerActivation
from cnnx.verification.layerwise.alignment import Alignment, TensorMatches
from cnnx.verification.layerwise.search import (
    MAX_MATCH_ERROR,
    ActivationIndex,
    SearchHook,
    iterate_candidates,
)
from cnnx.verification.layerwise.subgraph_checks import SubgraphChecker
from cnnx.verification.layerwise.verdict import Verdict
from cnnx.verification.tolerance.error_metrics import is_degenerate

_MAX_NODES, _MAX_LAYERS, _MAX_CANDIDATES, _LOOKAHEAD = 12, 8, 24, 12


def guess_wrong_value(
    checker: SubgraphChecker, verdict: Verdict, index: ActivationIndex, outputs: Iterable[ir.Value]
) -> TensorMatches:
    """Return at most one new match in the subgraphs of `outputs`. It is a guess like any other."""
    alignment = verdict.alignment
    matched = {match.activation for match in alignment.matches.values()}
    unmatched = [layer for layer in checker.case.activations or () if layer not in matched]
    by_value = {checker.baseline_values.get(layer): layer for layer in unmatched}
    for output in outputs:
        if (baseline := checker.find_baseline(alignment, output)) is None:
            layers = unmatched if output is verdict.failure else []
        else:
            layers = [by_value[v] for n in baseline.nodes for v in n.outputs if v in by_value]
        layers = layers[:_MAX_LAYERS]
        if output is verdict.failure:
            return _find_correcting_match(alignment, output, layers, index)
        if masked := _find_masked_value(alignment, output, layers):
            return _find_correcting_match(alignment, output, layers, index) or masked
    return {}


def _find_masked_value(
    alignment: Alignment, output: ir.Value, layers: list[LayerActivation]
) -> TensorMatches:
    """Find a wrong value inside a passing subgraph that has no effect on `output`.

    An untrained network's output can be independent of its weights, so a pass is inconclusive.
    """
    nodes = alignment.subgraphs[output].nodes
    first = next((node for node in nodes if node.op_type in LAYER_OPS), None)
    if first is None or first is output.producer() or not layers:
        return {}
    values = alignment.run_nodes(nodes[nodes.index(first) :][:_MAX_NODES])
    pairs = list(iterate_candidates(values, layers))
    if any(m.measure_error(values[v]).relative_error <= MAX_MATCH_ERROR for v, m in pairs):
        return {}
    for value, match in pairs:
        if value.producer() is first and not is_degenerate(match.activation.array):
            added = {value: match, output: alignment.matches[output]}
            if (
                alignment.replace_matches((), added).errors[output].relative_error
                <= MAX_MATCH_ERROR
            ):
                return {value: match}
    return {}


def _find_correcting_match(
    alignment: Alignment, output: ir.Value, layers: list[LayerActivation], index: ActivationIndex
) -> TensorMatches:
    """Find the first value of a subgraph whose substitution corrects a later value."""
    nodes, graph = alignment.subgraphs[output].nodes, alignment.file.model.graph
    matched = {m.activation for value, m in alignment.matches.items() if value is not output}
    active = [layer for layer in layers if not is_degenerate(layer.array)]
    values = alignment.run_nodes(nodes[:_MAX_NODES]) if active else {}
    values.pop(output, None)
    # Relu is idempotent, so its input would also pass as its layer's output. Try that last.
    pairs = list(iterate_candidates(values, active))
    pairs.sort(key=lambda pair: values[pair[0]].min() < 0 <= pair[1].activation.array.min())
    for value, match in pairs[:_MAX_CANDIDATES]:
        window = nodes[: nodes.index(value.producer()) + _LOOKAHEAD]  # type: ignore[arg-type]
        hook, substituted = (
            SearchHook(graph, {value: match}, index, matched),
            match.activation.array,
        )
        try:
            alignment.run_nodes(window, hook)
        except CnnxError:  # A wrong candidate may be an invalid input of the next node.
            continue
        corrected = (m.activation.array for v, m in hook.matches.items() if v is not value)
        if any(array.tobytes() != substituted.tobytes() for array in corrected):
            return {value: match}
    return {}
