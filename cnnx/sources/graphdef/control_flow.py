"""Determine the TensorFlow 1 loops and conditional branches that enclose each node."""

from collections import defaultdict
from typing import NamedTuple

from cnnx.sources.graphdef.graph import ENTER_OPS, SWITCH_OPS, Graph, GraphNode, TensorRef

MERGE_OPS = ("Merge", "RefMerge")
EXIT_OPS = ("Exit", "RefExit")
BACK_EDGE_OPS = ("NextIteration", "RefNextIteration")


class CondBranch(NamedTuple):
    predicate: TensorRef
    taken: bool


# Ordered from outermost to innermost. A loop is represented by its frame name.
type FlowContext = tuple[CondBranch | str, ...]


class ControlFlowAnalysis:
    def __init__(self, graph: Graph):
        self._graph = graph
        self._contexts: dict[str, FlowContext] = {}
        self.nodes_by_context: dict[FlowContext, list[GraphNode]] = defaultdict(list)
        has_control_flow = any(node.op in MERGE_OPS for node in graph)
        for node in self._sort_topologically():
            self._contexts[node.name] = self._compute_context(node) if has_control_flow else ()
            self.nodes_by_context[self._contexts[node.name]].append(node)

    def get_node_context(self, node: GraphNode) -> FlowContext:
        return self._contexts[node.name]

    def get_context(self, tensor: TensorRef) -> FlowContext:
        node = self._graph[tensor]
        if node.op not in SWITCH_OPS or self._graph[node.inputs[1]].op == "LoopCond":
            return self.get_node_context(node)
        branch = CondBranch(self._graph.find_origin(node.inputs[1]), bool(tensor.port))
        return (*self.get_node_context(node), branch)

    def is_loop_variable(self, node: GraphNode) -> bool:
        return node.op in MERGE_OPS and any(self._graph[t].op in BACK_EDGE_OPS for t in node.inputs)

    def _compute_context(self, node: GraphNode) -> FlowContext:
        inputs = [t for t in node.inputs if self._graph[t].op not in BACK_EDGE_OPS]
        control_contexts = [self._contexts[name] for name in node.control_inputs]
        context = max([*map(self.get_context, inputs), *control_contexts], key=len, default=())
        if node.op in ENTER_OPS:
            return (*context, node.attr["frame_name"].s.decode())
        if node.op in EXIT_OPS:
            return context[:-1]
        if node.op in MERGE_OPS and not self.is_loop_variable(node):
            prefix, *others = map(self.get_context, inputs)
            while any(other[: len(prefix)] != prefix for other in others):
                prefix = prefix[:-1]
            return prefix
        return context

    def _sort_topologically(self) -> list[GraphNode]:
        graph = self._graph
        in_degrees, successors = {}, defaultdict(list)
        for node in graph:
            predecessors = {n for n in node.predecessors if graph[n].op not in BACK_EDGE_OPS}
            in_degrees[node.name] = len(predecessors)
            for name in predecessors:
                successors[name].append(node)
        order = [node for node in graph if not in_degrees[node.name]]
        for node in order:
            for successor in successors[node.name]:
                in_degrees[successor.name] -= 1
                if not in_degrees[successor.name]:
                    order.append(successor)
        if len(order) < len(in_degrees):
            raise ValueError("its nodes form a cycle")
        return order
