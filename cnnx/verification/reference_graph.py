"""Run a graph in the reference executor, with onnxruntime as the fallback for unsupported ops."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.subgraph import Subgraph, serialize_subgraph, to_declared_dtype
from cnnx.graphs.values import get_subgraphs
from cnnx.reference import Executor, UnsupportedOpError
from cnnx.reference.schedule import Schedule
from cnnx.runtime import Session
from cnnx.tensor_spec import Arrays

# Takes a node, its inputs and the function that computes its outputs, and returns the outputs.
type Hook = Callable[[ir.Node, list[Any], Callable[[list[Any]], list[Any]]], list[Any]]


class ReferenceGraph:
    """A graph or subgraph that runs in float32 or float64."""

    def __init__(self, model: ir.Model):
        self.model = model
        self.fallback_ops: set[str] = set()  # The op types that onnxruntime computed.
        self._executors = {dtype: Executor(model, dtype) for dtype in (np.float32, np.float64)}
        self.schedule = Schedule(model.graph)
        self.outputs = list(model.graph.outputs)
        self._subgraph: Subgraph | None = None

    def find_subgraph(self, outputs: Sequence[ir.Value], known: Collection[ir.Value]) -> Subgraph:
        """Return the subgraph that computes `outputs` from `known` values and graph inputs."""
        schedule = self.schedule
        last = dict.fromkeys(node for v in outputs if (node := v.producer()) is not None)
        operands = [value for node in last for value in schedule.dependencies[node]]
        plan = schedule.create_plan(operands + [v for v in outputs if v.producer() is None], known)
        nodes = sorted({*last, *(n for n, _ in plan.steps)}, key=schedule.node_indices.__getitem__)
        weights = [value for value in plan.sources if value.is_initializer()]
        inputs = [value for value in plan.sources if not value.is_initializer()]
        return Subgraph(inputs, nodes, list(outputs), weights)

    def select_subgraph(self, subgraph: Subgraph) -> ReferenceGraph:
        """Return a view that computes `subgraph.outputs` from `subgraph.inputs`."""
        view = copy.copy(self)
        view.outputs, view._subgraph = subgraph.outputs, subgraph
        return view

    def iterate_nodes(self) -> Iterator[ir.Node]:
        for node in self._subgraph.nodes if self._subgraph else self.model.graph:
            yield node
            yield from (inner for graph in get_subgraphs(node) for inner in graph.all_nodes())

    def run(self, feeds: Arrays, dtype: Any = np.float64, hook: Hook | None = None) -> Arrays:
        def run_node(node: ir.Node, inputs: list[Any], compute: Callable[..., Any]) -> list[Any]:
            def compute_outputs(arrays: list[Any]) -> list[Any]:
                try:
                    return compute(arrays)
                except UnsupportedOpError:
                    self.fallback_ops.add(node.op_type)
                    results = self._run_fallback(node, arrays)
                    return [y.astype(dtype) if y.dtype.kind == "f" else y for y in results]

            return compute_outputs(inputs) if hook is None else hook(node, inputs, compute_outputs)

        names = [str(value.name) for value in self.outputs] if self._subgraph else None
        return self._executors[dtype].run(feeds, names, run_node)

    def _run_fallback(self, node: ir.Node, arrays: list[Any]) -> list[np.ndarray]:
        pairs = zip(node.inputs, arrays, strict=True)
        feeds = {str(v.name): to_declared_dtype(v, array) for v, array in pairs if v is not None}
        subgraph = Subgraph([], [node], [value for value in node.outputs if value.name])
        session = Session(serialize_subgraph(self.model, subgraph, feeds, {}), threads=1)
        return list(session.run(feeds).values())


@dataclass(frozen=True)
class GraphUnderTest:
    """A graph to check, with its name for each input and output of the source."""

    graph: ReferenceGraph
    input_names: Mapping[str, str]
    output_names: Mapping[str, str]

    def get_feeds(self, source_feeds: Arrays) -> Arrays:
        return {self.input_names[name]: x for name, x in source_feeds.items()}

    def get_input(self, source_name: str) -> ir.Value:
        return next(
            v for v in self.graph.model.graph.inputs if v.name == self.input_names[source_name]
        )
