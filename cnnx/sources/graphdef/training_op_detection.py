"""Detect dropout and training flags, which an inference graph does not need."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

from cnnx.sources.graphdef.control_flow import CondBranch, ControlFlowAnalysis
from cnnx.sources.graphdef.graph import (
    FORWARDING_OPS,
    IDENTITY_OPS,
    PLACEHOLDER_OPS,
    VARIABLE_OPS,
    Graph,
    GraphNode,
    TensorRef,
)
from cnnx.sources.variables import is_variable_write

_FEEDABLE = (*PLACEHOLDER_OPS, "PlaceholderWithDefault")
_PASS_THROUGH_OPS = (*FORWARDING_OPS, "Cast", "Squeeze")
_ADDS = ("Add", "AddV2")
_TRAINING_NAME = re.compile(r"train|learning_?phase|^phase", re.IGNORECASE)
_INFERENCE_NAME = re.compile(r"(^|_)(test(ing)?|inference|eval)($|_)", re.IGNORECASE)
type _Feed = tuple[TensorRef, float]


@dataclass(frozen=True)
class DropoutMatch:
    node: GraphNode
    input: TensorRef
    # The placeholder that sets the rate, and the value that disables the dropout.
    rate_feed: _Feed | None

    def to_identity(self) -> GraphNode:
        return GraphNode(self.node.name, "Identity", (self.input,), (), {"T": self.node.attr["T"]})


def find_dropouts(graph: Graph) -> Iterator[DropoutMatch]:
    """Match every version of `tf.nn.dropout`: a scaled input combined with a random mask."""
    for node in graph:
        if node.op not in ("Mul", "Select", "SelectV2"):
            continue
        for mask, scaled in (node.inputs[:2], node.inputs[1::-1]):
            rate, scaling = _match_mask(graph, mask), graph[scaled]
            if rate is not None and scaling.op in ("Mul", "RealDiv", "Div"):
                yield DropoutMatch(node, scaling.inputs[0], _find_rate_feed(graph, *rate))
                break


def _match_mask(graph: Graph, mask: TensorRef) -> _Feed | None:
    """Return the rate or keep probability of `mask`, and the value that disables dropout."""
    node = graph[graph.find_origin(mask, (*IDENTITY_OPS, "Cast"))]
    if node.op == "GreaterEqual" and _is_uniform(graph, node.inputs[0]):
        return node.inputs[1], 0.0
    if node.op == "Floor" and (total := graph[node.inputs[0]]).op in _ADDS:
        for keep_probability, noise in (total.inputs, total.inputs[::-1]):
            if _is_uniform(graph, noise):
                return keep_probability, 1.0
    return None


def _is_uniform(graph: Graph, tensor: TensorRef) -> bool:
    return "RandomUniform" in graph[graph.find_origin(tensor, (*IDENTITY_OPS, *_ADDS, "Mul"))].op


def _find_rate_feed(graph: Graph, tensor: TensorRef, value: float) -> _Feed | None:
    """Trace `tensor` to a placeholder, and complement `value` at each `1 - x` on the path."""
    while (node := graph[graph.find_origin(tensor, _PASS_THROUGH_OPS)]).op == "Sub":
        one = graph.get_constant(node.inputs[0])
        if one is None or one.size != 1 or one != 1:
            return None
        tensor, value = node.inputs[1], 1 - value
    return (TensorRef(node.name), value) if node.op in _FEEDABLE else None


def find_training_flags(graph: Graph) -> dict[TensorRef, bool]:
    """Return each boolean flag that selects training or inference, with its inference value."""
    flags = {}
    for node in graph:
        if node.op in (*_FEEDABLE, *VARIABLE_OPS) and _is_flag(node):
            basename = node.name.rpartition("/")[2]
            if _TRAINING_NAME.search(basename) or _INFERENCE_NAME.search(basename):
                flags[TensorRef(node.name)] = not _TRAINING_NAME.search(basename)
    # A flag with any name is a training flag if exactly one of its branches has training ops.
    training: dict[TensorRef, set[bool]] = {}
    for context, nodes in ControlFlowAnalysis(graph).nodes_by_context.items():
        if any(map(_is_training_op, nodes)):
            for branch in (step for step in context if isinstance(step, CondBranch)):
                flag = graph.find_origin(branch.predicate, _PASS_THROUGH_OPS)
                training.setdefault(flag, set()).add(branch.taken)
    for node in graph:
        for attribute, taken in (("then_branch", True), ("else_branch", False)):
            name = node.attr[attribute].func.name if attribute in node.attr else ""
            if name in graph.library and any(map(_is_training_op, graph.list_function_nodes(name))):
                flag = graph.find_origin(node.inputs[0], _PASS_THROUGH_OPS)
                training.setdefault(flag, set()).add(taken)
    for flag, branches in training.items():
        if len(branches) == 1 and graph[flag].op in _FEEDABLE and _is_flag(graph[flag]):
            flags.setdefault(flag, not branches.pop())
    return flags


def _is_flag(node: GraphNode) -> bool:
    is_scalar = "shape" not in node.attr or not node.attr["shape"].shape.dim
    return is_scalar and node.attr["dtype"].type == tf.bool.as_datatype_enum


def _is_training_op(node: GraphNode) -> bool:
    if node.op.startswith("FusedBatchNorm"):
        return "is_training" not in node.attr or node.attr["is_training"].b
    return "Random" in node.op or is_variable_write(node.op) or "moments/" in node.name
