"""Add a case with padding: input steps that equal a constant of a comparison in either graph."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.graphs.data_flow import find_dependent_values, has_dependent_size
from cnnx.graphs.provenance import LAYER_OPS
from cnnx.graphs.values import get_attribute
from cnnx.verification.cases import CaseRunner, VerificationCase
from cnnx.verification.coverage.boundary_values import Domain
from cnnx.verification.coverage.goals import find_data_values, is_guard, list_goals
from cnnx.verification.reference_graph import GraphUnderTest
from cnnx.verification.report.results import Feature


def create_padded_case(
    cases: Sequence[VerificationCase],
    graphs: Sequence[GraphUnderTest],
    runner: CaseRunner,
    seed: int,
) -> VerificationCase | None:
    """A mask connects distant layers, so only a run of the whole model tests it."""
    base, rng = cases[min(1, len(cases) - 1)], np.random.default_rng(seed)
    feeds = {name: x for name, x in base.feeds.items() if name not in runner.state_feeds}
    names = [name for name, x in feeds.items() if x.size and x.dtype.kind in "fiu"]
    constants = {name: found for name in names if (found := _find_constants(graphs, name))}
    domains = {k: Domain.from_value(graphs[0].get_input(k), feeds[k]) for k in constants}
    for has_neighbors in (True, False) if constants else ():
        padded = {
            k: d.insert_constants(rng, constants[k], has_neighbors) for k, d in domains.items()
        }
        try:
            case = runner.run_case(feeds | padded)
        except CnnxError:
            continue
        if case.finite_fraction >= base.finite_fraction:
            return runner.accept_case(case)
    return None


def _find_constants(graphs: Sequence[GraphUnderTest], input_name: str) -> list[float]:
    """Return the constants that the input is compared to before any layer with weights."""
    constants: list[float | None] = []
    for graph in graphs:
        nodes, roots = graph.graph.schedule.node_indices, [graph.get_input(input_name)]
        data = find_dependent_values(nodes, roots, lambda n: is_guard(n) or n.op_type in LAYER_OPS)
        consumers = [node for node in nodes if not data.isdisjoint(node.inputs[:2])]
        constants += (
            g.constant for g in list_goals(consumers, data) if g.feature is Feature.COMPARISON
        )
        constants += (
            0
            for n in consumers
            if n.op_type == "Cast" and get_attribute(n, "to") == ir.DataType.BOOL
        )
        if constants and has_dependent_size(nodes, find_data_values(nodes, roots)):
            return []
    return [constant for constant in dict.fromkeys(constants) if constant is not None]
