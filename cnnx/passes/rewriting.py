"""The two kinds of pass: local rules applied in one traversal, and model-level functions."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import remove_dead_code, remove_dead_nodes, replace_value
from cnnx.graphs.provenance import get_layers, set_layers
from cnnx.graphs.shape_inference import infer_outputs, is_anonymous_dim
from cnnx.graphs.values import get_dims
from cnnx.passes.weights.derivation import inherit_encodings

type Rewriter = Callable[[Builder, ir.Node], ir.Value | None]

MATCH_COUNTS = "cnnx.match_counts"  # In `Model.meta`: a Counter, by the name of a rule or pass.
_logger = logging.getLogger("cnnx.passes")


@dataclass(frozen=True)
class Rule:
    """`rewrite` returns a replacement for the output of a node of one of `op_types`, or None."""

    op_types: tuple[str, ...]
    rewrite: Rewriter

    @property
    def name(self) -> str:
        return getattr(self.rewrite, "func", self.rewrite).__name__.lstrip("_")


def create_builder(node: ir.Node) -> Builder:
    """Return a Builder that inserts before `node` and assigns the layers of `node`."""
    assert node.graph is not None
    return Builder(node.graph, get_layers(node), before=node)


def record_matches(model: ir.Model, counts: Counter[str]) -> ir.passes.PassResult:
    for name, count in (+counts).items():
        _logger.info("Matches of %s: %d", name, count)
    model.meta.setdefault(MATCH_COUNTS, Counter()).update(+counts)
    return ir.passes.PassResult(model, counts.total() > 0)


class ModelPass(ir.passes.InPlacePass):
    """Call `function(model, *arguments)`, which edits `model` and returns its match count."""

    def __init__(self, function: Callable[..., int], *arguments: Any):
        super().__init__()
        self._function, self._arguments = function, arguments

    def __repr__(self) -> str:
        return self._function.__name__

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if match_count := self._function(model, *self._arguments):
            remove_dead_code(model)
        return record_matches(model, Counter({repr(self): match_count}))


class RewritePass(ir.passes.InPlacePass):
    """Visit nodes in topological order, so that each rule sees its node's inputs rewritten.

    onnxscript's rewriter tries every rule on every node; this class indexes rules by op type.
    """

    def __init__(self, rules: Sequence[Rule]):
        super().__init__()
        self.rules = rules
        self._rules_by_op: dict[str, list[Rule]] = defaultdict(list)
        for rule in rules:
            for op_type in rule.op_types:
                self._rules_by_op[op_type].append(rule)

    def __repr__(self) -> str:
        return ", ".join(rule.name for rule in self.rules)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        counts: Counter[str] = Counter()
        for node in list(model.graph.all_nodes()):
            self._visit_node(node, counts)
        remove_dead_code(model)
        return record_matches(model, counts)

    def _visit_node(self, node: ir.Node, counts: Counter[str], creator: Rule | None = None) -> None:
        if node.graph is None or node.domain:
            return
        shapes = map(get_dims, node.outputs)
        if any(shape is None or any(map(is_anonymous_dim, shape)) for shape in shapes):
            infer_outputs(node)  # An earlier rewrite may have refined the shapes of its inputs.
        for rule in self._rules_by_op.get(node.op_type, ()) if len(node.outputs) == 1 else ():
            op = create_builder(node)
            if rule is creator or (result := rule.rewrite(op, node)) is None:
                continue
            if not inherit_encodings(node, op.nodes):
                remove_dead_nodes(op.nodes)
                continue
            counts[rule.name] += 1
            replace_value(node.outputs[0], result, op)
            _inherit_layers(op.nodes, remove_dead_nodes([node]))
            for new_node in op.nodes:
                if new_node.op_type != "Identity":
                    self._visit_node(new_node, counts, rule)
            return


def _inherit_layers(new_nodes: list[ir.Node], replaced: list[ir.Node]) -> None:
    """Assign the layers of `replaced` to `new_nodes`, starting with those of the same op type."""
    layers = [layer for node in reversed(replaced) for layer in get_layers(node)]
    for new in new_nodes:
        op_types = ("MatMul", "Gemm") if new.op_type == "Gemm" else (new.op_type,)
        main = next((node for node in replaced if node.op_type in op_types), new)
        set_layers(new, [*get_layers(main), *layers])
