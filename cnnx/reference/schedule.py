"""Schedule a graph's nodes, and compute when each value can be freed."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.reference.errors import describe_node


@dataclass(frozen=True)
class ExecutionPlan:
    steps: list[tuple[ir.Node, list[ir.Value]]]  # each node, and the values to free after it
    sources: list[ir.Value]  # used but not computed: inputs, initializers and outer-scope values


class Schedule:
    """A graph's nodes in topological order, and the values that each node depends on."""

    def __init__(self, graph: ir.Graph):
        self.dependencies = {node: list(dict.fromkeys(_iterate_uses(node))) for node in graph}
        self.node_indices: dict[ir.Node, int] = {}
        for node in graph:
            self._assign_index(node)

    def create_plan(
        self, outputs: Sequence[ir.Value], fed_values: Collection[ir.Value] = ()
    ) -> ExecutionPlan:
        required_nodes: set[ir.Node] = set()
        sources: dict[ir.Value, None] = {}
        pending = list(outputs)
        while pending:
            value = pending.pop()
            producer = value.producer()
            if value in fed_values or producer is None or producer not in self.dependencies:
                sources[value] = None
            elif producer not in required_nodes:
                required_nodes.add(producer)
                pending += self.dependencies[producer]

        steps = []
        live_values = set(outputs)
        for node in sorted(required_nodes, key=self.node_indices.__getitem__, reverse=True):
            values = (*self.dependencies[node], *node.outputs)
            dead_values = [value for value in values if value not in live_values]
            live_values.update(dead_values)
            steps.append((node, dead_values))
        return ExecutionPlan(steps[::-1], list(sources))

    def _assign_index(self, node: ir.Node) -> None:
        """Assign topological indices to `node` and its unindexed ancestors, depth first."""
        path = [node]
        while path:
            for value in self.dependencies[path[-1]]:
                producer = value.producer()
                if producer in self.dependencies and producer not in self.node_indices:
                    if producer in path:
                        raise CnnxError(f"The graph has a cycle through {describe_node(producer)}.")
                    path.append(producer)
                    break
            else:
                self.node_indices.setdefault(path.pop(), len(self.node_indices))


def get_subgraphs_by_name(node: ir.Node) -> dict[str, ir.Graph]:
    attributes = {name: a for name, a in node.attributes.items() if not a.is_ref()}
    return {name: a.value for name, a in attributes.items() if a.type == ir.AttributeType.GRAPH}


def _iterate_uses(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the inputs of `node` and the outer-scope values that its subgraphs capture."""
    yield from (value for value in node.inputs if value is not None)
    for graph in get_subgraphs_by_name(node).values():
        local = set(iterate_defined_values(graph))
        used = [*graph.outputs, *(value for inner in graph for value in _iterate_uses(inner))]
        yield from (value for value in used if value not in local)


def iterate_defined_values(graph: ir.Graph) -> Iterable[ir.Value]:
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph:
        yield from node.outputs
