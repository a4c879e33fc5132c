"""Match an activation that consists of elementwise nodes, and apply it to another value."""

from dataclasses import dataclass

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import clone_node
from cnnx.graphs.op_traits import ELEMENTWISE_OPS
from cnnx.graphs.values import get_constant, get_optional_input, get_rank, get_scalar

_MAX_DEPTH = 8


def get_clip_bounds(clip: ir.Node) -> tuple[float | None, float | None]:
    return get_scalar(get_optional_input(clip, 1)), get_scalar(get_optional_input(clip, 2))


@dataclass(frozen=True)
class ActivationMatch:
    """`nodes`, which can be empty, compute `y` from only `x` and scalar constants."""

    x: ir.Value
    y: ir.Value
    nodes: tuple[ir.Node, ...]

    @classmethod
    def from_output(cls, y: ir.Value) -> ActivationMatch | None:
        """Match the activation that produces `y`, if only `y` has consumers outside of it."""
        nodes: dict[ir.Node, None] = {}  # In topological order.
        sources: set[ir.Value] = set()

        def visit_value(value: ir.Value, depth: int) -> None:
            node = value.producer()
            if node is None or node.domain or node.op_type not in ELEMENTWISE_OPS or not depth:
                sources.add(value)
            elif node not in nodes:
                for x in node.inputs:
                    if x is not None and (get_scalar(x) is None or get_rank(x)):
                        visit_value(x, depth - 1)
                nodes[node] = None

        visit_value(y, _MAX_DEPTH)
        inner = {*sources, *(node.outputs[0] for node in nodes)} - {y}
        if any(x.is_graph_output() or not nodes.keys() >= {*x.consumers()} for x in inner):
            return None
        if len(sources) != 1 or get_constant(x := sources.pop()) is not None:
            return None
        return cls(x, y, tuple(nodes))

    def apply(self, op: Builder, x: ir.Value) -> ir.Value:
        values = {self.x: x}
        for node in self.nodes:
            values[node.outputs[0]] = clone_node(op, node, values)
        return values[self.y]
