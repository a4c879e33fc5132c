"""Distinguish a graph's predictions from its optimizer, loss, accuracy, savers and summaries."""

import re
from dataclasses import dataclass

from cnnx.sources.graphdef.control_flow import EXIT_OPS, MERGE_OPS, ControlFlowAnalysis
from cnnx.sources.graphdef.graph import IDENTITY_OPS, PLACEHOLDER_OPS, Graph, GraphNode, TensorRef
from cnnx.sources.graphdef.input_pipelines import find_pipeline_outputs, is_input_pipeline
from cnnx.sources.variables import is_variable_write

_LAYER = re.compile(r"Conv|MatMul|Einsum|LSTM|GRU|RNN|ResourceGather")
_LOSS = re.compile(r"CrossEntropyWithLogits|CTCLoss|InTopK")
_EFFECT = re.compile(r"Summary|^Save|^Restore|^NoOp$|^Assert$|^Print|Initialized|^QueueEnqueue")
_GRADIENT_SCOPE = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_METRIC_SCOPE = re.compile(
    r"(loss|cross_entropy|xent|accuracy|metrics|summar|zero_fraction)[^/]*/", re.IGNORECASE
)
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_CONTROL_FLOW = ("If", "StatelessIf", "While", "StatelessWhile")
_REDUCTIONS = ("Mean", "Sum", "Max", "Min", "L2Loss")
# Ops between a prediction and a loss or metric that is built from primitive ops.
_METRIC_OPS = {"Log", "LogSoftmax", "Neg", "Abs", "Square", "SquaredDifference", "Sqrt", "Pow"}
_METRIC_OPS |= {"ArgMax", "Equal", "Cast", "Round", "Greater", "Maximum", "Minimum", "ClipByValue"}
_METRIC_OPS |= {"Sub", "Sum", "L2Loss"}
_HEADS = (*IDENTITY_OPS, "Softmax", "Sigmoid", "LogSoftmax", "ArgMax", "TopKV2", "Cast")
type _Names = set[str]


@dataclass(frozen=True)
class OutputCandidates:
    outputs: list[TensorRef]
    is_unambiguous: bool


def find_feeds(graph: Graph, names: set[str]) -> list[TensorRef]:
    """Return the placeholder and input pipeline tensors that `names` consume, in graph order."""
    consumed = {tensor for name in names for tensor in graph[name].inputs}
    consumed |= {TensorRef(name) for name in names if graph[name].op in PLACEHOLDER_OPS}
    order = {name: index for index, name in enumerate(graph.nodes)}
    feeds = (
        t for t in consumed if graph[t].op in PLACEHOLDER_OPS or is_input_pipeline(graph, graph[t])
    )
    return sorted(feeds, key=lambda tensor: (order[tensor.node], tensor.port))


def find_outputs(graph: Graph, inputs: list[TensorRef], fixed: set[TensorRef]) -> OutputCandidates:
    """Find the last non-training tensors that depend on `inputs`, or by default on any feed."""
    feeds = [t for t in find_feeds(graph, set(graph.nodes)) if t not in fixed]
    gradients = {node.name for node in graph if _GRADIENT_SCOPE.search(node.name)}
    updates = {node.name for node in graph if "Apply" in node.op}
    losses = {node.name for node in graph if _LOSS.search(node.op) or _is_accuracy(graph, node)}
    is_training = bool(updates or losses)
    effects = {node.name for node in graph if _EFFECT.search(node.op) or is_variable_write(node.op)}
    effects |= updates | losses | (gradients if is_training else set())
    effects -= {node.name for node in graph if node.op == "Print" and not is_training}
    # The output of a Print or an update may be the input of a layer.
    layers = [n.name for n in graph if _LAYER.search(n.op) and n.name not in gradients]
    backbone = graph.find_ancestors(layers, find_pipeline_outputs(graph), follow_controls=False)
    excluded = graph.find_descendants(effects - backbone)
    objectives = set(losses)
    if is_training:
        metrics = {node.name for node in graph if _is_batch_reduction(graph, node)} - backbone
        excluded |= graph.find_descendants(metrics)
        labels = [t for t in feeds if t not in inputs and _is_label(graph, t, backbone, excluded)]
        excluded |= graph.find_descendants(_find_consumers(graph, labels))
        feeds = [tensor for tensor in feeds if tensor not in labels]
        objectives = {*losses, *metrics} - graph.find_descendants(gradients)
    roots = [n for n in _find_consumers(graph, inputs or feeds) if graph[n].op not in _SHAPE_OPS]
    live = graph.find_descendants(roots, lambda node: node.op not in _SHAPE_OPS) - excluded
    live = _prune_updates(graph, live, objectives, backbone) or live
    live -= _find_metric_nodes(graph, live, excluded, backbone)
    live |= _find_detection_counts(graph, live) - excluded
    control_flow = ControlFlowAnalysis(graph)
    top_level = {node.name for node in graph if not control_flow.get_context(TensorRef(node.name))}
    live -= _find_dead_control_flow(graph, top_level)
    sinks = [
        TensorRef(node.name)
        for node in graph
        if node.name in live and node.name in top_level
        if not any(consumer.name in live for consumer in graph.consumers[node.name])
    ]
    if is_training and (predictions := graph.find_descendants(layers)) & {t.node for t in sinks}:
        sinks = [tensor for tensor in sinks if tensor.node in predictions]
    # A pipeline's labels may be kept as an output, although nothing computes them.
    pipeline_outputs = set(find_pipeline_outputs(graph))
    sinks = [t for t in sinks if graph.find_origin(t) not in pipeline_outputs] or sinks
    # A graph without training ops is assumed to be already pruned to its outputs.
    origins = {graph.find_origin(tensor, _HEADS) for tensor in sinks}
    return OutputCandidates(sinks, is_unambiguous=not is_training or len(origins) == 1)


def _find_detection_counts(graph: Graph, live: _Names) -> _Names:
    """Return the named results of suppression, whose output shape depends on the data."""
    names = graph.find_descendants(n for n in live if "NonMaxSuppression" in graph[n].op)
    used = {name for node in graph for name in node.predecessors}
    return {name for name in names - used if graph[name].op == "Identity"}


def _find_consumers(graph: Graph, tensors: list[TensorRef]) -> set[str]:
    return {node.name for t in tensors for node in graph.consumers[t.node] if t in node.inputs}


def _prune_updates(graph: Graph, live: _Names, objectives: _Names, backbone: _Names) -> _Names:
    """Return `live` without nodes that only feed an update, such as a moving average."""
    used = backbone | graph.find_ancestors(objectives, follow_controls=False)
    merged = {name.rpartition("/")[0] for name in used if graph[name].op in MERGE_OPS}

    def is_unused_result(name: str) -> bool:
        """Return whether `name` is an unused result of a conditional or loop that is used."""
        producer = graph[source := graph.find_origin(TensorRef(name))]
        if producer.op in MERGE_OPS:
            return producer.name not in used and producer.name.rpartition("/")[0] in merged
        is_used_control_flow = producer.op in _CONTROL_FLOW and producer.name in used
        return is_used_control_flow and not _find_consumers(graph, [source]) & used

    heads = [name for name in live if not graph.consumers[name] and not is_unused_result(name)]
    return live & graph.find_ancestors([*heads, *objectives], follow_controls=False)


def _find_dead_control_flow(graph: Graph, top_level: set[str]) -> set[str]:
    """Return the nodes of a `tf.cond` or `tf.while_loop` that no node in `top_level` uses."""
    unused_exits = {n.name for n in graph if n.op in EXIT_OPS and not graph.consumers[n.name]}
    return set(graph.nodes) - graph.find_ancestors(top_level - unused_exits, follow_controls=False)


def _is_accuracy(graph: Graph, node: GraphNode) -> bool:
    if node.op != "Mean" or graph[node.inputs[0]].op != "Cast":
        return False
    return graph[graph.find_origin(node.inputs[0], ("Cast",))].op == "Equal"


def _is_batch_reduction(graph: Graph, node: GraphNode) -> bool:
    if node.op not in _REDUCTIONS or "moments/" in node.name:
        return False
    axes = graph.get_constant(node.inputs[1]) if node.op != "L2Loss" else None
    return axes is None or 0 in axes


def _is_label(graph: Graph, feed: TensorRef, backbone: set[str], excluded: set[str]) -> bool:
    """Return whether `feed` reaches no layer, and only contributes to metrics and updates."""
    roots = _find_consumers(graph, [feed])
    descendants = graph.find_descendants(roots, lambda node: node.name not in excluded) - excluded
    sinks = [n for n in descendants if not graph.consumers[n] and graph[n].op not in _SHAPE_OPS]
    sinks = [name for name in sinks if not _METRIC_SCOPE.search(name) and graph[name].op != "Equal"]
    return not sinks and not descendants & backbone


def _find_metric_nodes(graph: Graph, live: _Names, excluded: _Names, backbone: _Names) -> _Names:
    """Return the nodes between a prediction and its loss or metric that have no other use."""
    pruned: set[str] = set()

    def prune_node(name: str) -> list[str]:
        node, consumers = graph[name], {consumer.name for consumer in graph.consumers[name]}
        # The addition in log(x + 1e-10) is part of the loss.
        is_epsilon = node.op in ("Add", "AddV2") and any(graph[c].op == "Log" for c in consumers)
        is_metric_op = node.op in _METRIC_OPS or is_epsilon or _METRIC_SCOPE.search(name)
        is_used = (consumers & live) - pruned
        metrics = [c for c in consumers & excluded if not _GRADIENT_SCOPE.search(c)]
        feeds_metric = metrics or consumers & pruned
        if name in pruned or name in backbone or is_used or not feeds_metric or not is_metric_op:
            return []
        pruned.add(name)
        return [tensor.node for tensor in node.inputs if tensor.node in live]

    pending = list(live)
    while pending:
        pending += prune_node(pending.pop())
    # The descendants of a pruned node, such as a Shape of it, are not outputs either.
    return graph.find_descendants(pruned)
