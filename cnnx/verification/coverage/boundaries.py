"""Test each subgraph on inputs that meet its goals, without a run of the whole model."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.graphs.data_flow import has_dependent_size
from cnnx.graphs.provenance import get_node_layer
from cnnx.graphs.subgraph import serialize_subgraph, to_declared_dtype
from cnnx.graphs.values import get_attribute, get_constant
from cnnx.options import Provider
from cnnx.runtime import Session
from cnnx.source_protocol import Source, TensorSource
from cnnx.verification.coverage.boundary_values import Domain, iterate_boundary_arrays
from cnnx.verification.coverage.counter import CoverageCounter
from cnnx.verification.coverage.goals import Goal, find_data_values, list_goals
from cnnx.verification.coverage.subgraph_pairs import Execution, SubgraphPair
from cnnx.verification.diagnostics.layer_fault import LayerFault
from cnnx.verification.report.results import Feature, Stage

# The search for one subgraph's inputs stops after this many elements. A node adds an overhead.
_MAX_SEARCH_COST, _NODE_COST = 100_000_000, 20_000


class BoundaryTester:
    def __init__(self, source: Source, provider: Provider, counter: CoverageCounter):
        self._source, self._provider, self._counter = source, provider, counter

    def find_fault(self, pairs: Iterable[SubgraphPair]) -> LayerFault | None:
        """Test the smallest of the subgraphs that differ only in their weights and sizes."""
        groups: dict[Hashable, list[tuple[SubgraphPair, list[Goal]]]] = defaultdict(list)
        for pair in pairs:
            goals = _list_goals(pair.original, pair.inputs)
            if goals := goals + _list_goals(pair.file, pair.inputs.values()):
                groups[_compute_signature(pair, goals)].append((pair, goals))
        for members in groups.values():
            pair, goals = min(members, key=lambda member: _count_elements(member[0]))
            fault, unmet = self._test_pair(pair, goals)
            if fault is not None:
                return fault
            for _, member_goals in members:
                self._count_goals(member_goals, [goal not in unmet for goal in goals])
        return None

    def _count_goals(self, goals: list[Goal], results: list[bool]) -> None:
        layers: dict[tuple[Feature, str], str] = {}  # The file repeats the baseline's goals.
        for goal, is_met in zip(goals, results, strict=True):
            layer = layers.setdefault((goal.feature, goal.label), get_node_layer(goal.node))
            if is_met or goal.is_met is not None:  # The source has no finite result for 0 / 0.
                self._counter.add(goal.feature, f"{layer} ({goal.label})", is_met)

    def _test_pair(
        self, pair: SubgraphPair, goals: list[Goal]
    ) -> tuple[LayerFault | None, set[Goal]]:
        """Return the first fault, and the goals that no input met."""
        monitor = _GoalMonitor(goals)
        unmet = set(goals) - monitor.observe(pair)
        arrays = {v: x for v, x in pair.input_arrays.items() if x.size and x.dtype.kind in "fiu"}
        if not unmet or not arrays or _has_dependent_size(pair):
            return None, unmet
        domains = [Domain.from_value(value, x) for value, x in arrays.items()]
        constants = [g.constant for g in goals if g in unmet and g.constant is not None]
        rng = np.random.default_rng(pair.baseline.seed)
        for inputs, has_zeros in iterate_boundary_arrays(domains, [*dict.fromkeys(constants)], rng):
            if not unmet or monitor.cost > _MAX_SEARCH_COST:
                break
            candidate = pair.replace_inputs(dict(zip(arrays, inputs, strict=True)))
            met = monitor.observe(candidate, has_zeros) & unmet
            if not met or (expected := self._compute_expected(candidate)) is None:
                continue
            if fault := self._check_candidate(candidate, expected, [g for g in goals if g in met]):
                return fault, unmet
            unmet -= met
        return None, unmet

    def _compute_expected(self, pair: SubgraphPair) -> np.ndarray | None:
        """Return the source's result, or else the baseline's, or None if it is not finite."""
        original, tensors, y = pair.original, pair.baseline.tensors, None
        try:
            if isinstance(self._source, TensorSource):
                feeds = {v: original.feeds[str(v.name)] for v in original.subgraph.inputs}
                names = [name for name, v in tensors.items() if v in original.subgraph.outputs]
                arrays = {name: feeds[value] for name, value in tensors.items() if value in feeds}
                y = self._source.compute_tensor(names[-1], arrays) if names else None
            y = original.run() if y is None else y
        except CnnxError:
            return None
        return y if y.dtype.kind != "f" or np.isfinite(y).all() else None

    def _check_candidate(
        self, pair: SubgraphPair, expected: np.ndarray, goals: list[Goal]
    ) -> LayerFault | None:
        conditions = ", ".join(dict.fromkeys(f"{g.node.op_type}: {g.label}" for g in goals))
        note = f"The mismatch was found with boundary values fed at that layer ({conditions})."
        noise_model = replace(pair.baseline.noise_model, is_sigmoid_approximated=False)
        exact = replace(pair, baseline=replace(pair.baseline, noise_model=noise_model))
        fault = exact.find_fault(pair.file.run(), expected, note)
        if fault is None and any(goal.feature is Feature.TAIL for goal in goals):
            # A runtime approximates these ops, so their tails differ from the reference's.
            file = pair.file
            feeds = {
                str(v.name): to_declared_dtype(v, file.feeds[str(v.name)])
                for v in file.subgraph.inputs
            }
            content = serialize_subgraph(file.graph.model, file.subgraph, feeds, {})
            (actual,) = Session(content, self._provider).run(feeds).values()
            return pair.find_fault(actual, expected, note, Stage.RUNTIME)
        return fault


class _GoalMonitor:
    def __init__(self, goals: Sequence[Goal]):
        self.cost = 0
        self._goals: dict[ir.Node, list[Goal]] = defaultdict(list)
        for goal in goals:
            self._goals[goal.node].append(goal)

    def observe(self, pair: SubgraphPair, has_zeros: bool = False) -> set[Goal]:
        """Return the goals that the inputs of `pair` meet, or none if the inputs are invalid."""
        met: set[Goal] = set()

        def observe_node(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> Any:
            if node.op_type == "Cast":
                _check_cast(inputs[0], ir.DataType(get_attribute(node, "to")))
            for goal in self._goals.get(node, ()):
                if goal not in met and (goal.is_met(inputs) if goal.is_met else has_zeros):
                    met.add(goal)
            outputs = compute(inputs)
            self.cost += _NODE_COST + sum(getattr(x, "size", 0) for x in (*inputs, *outputs))
            return outputs

        try:
            pair.original.run(np.float32, observe_node)
            pair.file.run(np.float32, observe_node)
        except CnnxError:
            return set()
        return met


def _check_cast(x: np.ndarray, dtype: ir.DataType) -> None:
    if (
        x.dtype.kind == "f"
        and dtype.is_integer()
        and not ((x > dtype.min - 1) & (x < dtype.max + 1)).all()
    ):
        raise CnnxError("The result of a cast is undefined outside of its dtype's range.")


def _list_goals(execution: Execution, inputs: Iterable[ir.Value]) -> list[Goal]:
    return list_goals(execution.list_nodes(), find_data_values(execution.subgraph.nodes, inputs))


def _has_dependent_size(pair: SubgraphPair) -> bool:
    return any(
        has_dependent_size(
            execution.list_nodes(), find_data_values(execution.subgraph.nodes, inputs)
        )
        for execution, inputs in ((pair.original, pair.inputs), (pair.file, pair.inputs.values()))
    )


def _count_elements(pair: SubgraphPair) -> int:
    return sum(x.size for x in pair.input_arrays.values())


def _compute_signature(pair: SubgraphPair, goals: list[Goal]) -> Hashable:
    """Describe the ops, edges and scalars of both subgraphs, and all constants of their goals."""
    nodes = pair.original.list_nodes() + pair.file.list_nodes()
    values = [*pair.inputs, *pair.inputs.values(), *(y for node in nodes for y in node.outputs)]
    indices: dict[ir.Value | None, int] = {value: index for index, value in enumerate(values)}
    goal_nodes = {goal.node for goal in goals}

    def describe_operand(node: ir.Node, value: ir.Value | None) -> Hashable:
        if (array := get_constant(value)) is None:
            return indices.get(value)
        return array.tobytes() if array.size == 1 or node in goal_nodes else None

    floats = (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS)
    operations = (
        (
            node.op_type,
            *(str(a.value) for a in node.attributes.values() if a.type in floats),
            *(describe_operand(node, value) for value in node.inputs),
        )
        for node in nodes
    )
    return *operations, *(goal.label for goal in goals)
