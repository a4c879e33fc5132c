"""Keep small probabilities accurate where a later op depends on their relative error.

onnxruntime's Sigmoid has an absolute error of 1e-7, and is 0 below -18. A Softmax is 0 below -87,
where TensorFlow's graph optimizer has turned Log(Softmax(x)) into LogSoftmax(x).
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attributes, get_constant, get_producer, get_subgraphs, is_float
from cnnx.passes.guards.editing import find_nodes, replace_nodes

_ALWAYS_SENSITIVE = {"Log", "Reciprocal", "Sqrt", "Sign", "Ceil", "ArgMax", "ArgMin", "TopK"}
_ALWAYS_SENSITIVE |= {"NonZero", "Atanh"}
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_WEIGHTED_SUMS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
# For these ops, an absolute input error of 1e-7 is within the rounding error of the output.
_INSENSITIVE = {"Exp", "Sigmoid", "HardSigmoid", "Softmax", "LogSoftmax", "Softplus", "Cos"}
_INSENSITIVE |= {"LayerNormalization", "InstanceNormalization", "LSTM", "GRU", "RNN"}
_INSENSITIVE |= {"Shape", "Size", "QuantizeLinear", "Round", "IsNaN", "IsInf"}
_MIN_THRESHOLD = 1e-4  # A comparison with a constant nearer to 0 or 1 is sensitive.
_MAX_GAIN = 1e4


def guard_sigmoids(model: ir.Model) -> None:
    """Sigmoid(x) = 1 / (1 + Exp(-x))"""

    def rewrite_node(op: Builder, node: ir.Node) -> ir.Value:
        return op.Reciprocal(op.Add(op.Exp(op.Neg(node.inputs[0])), 1))

    parents = {graph: node for node in model.graph.all_nodes() for graph in get_subgraphs(node)}
    nodes = [node for node in find_nodes(model, "Sigmoid") if not _is_swish_factor(node)]
    replace_nodes([node for node in nodes if _has_sensitive_use(node, parents)], rewrite_node)


def fuse_log_softmax(model: ir.Model) -> None:
    def rewrite_node(op: Builder, node: ir.Node) -> ir.Value:
        softmax = get_producer(node.inputs[0], "Softmax")
        assert softmax is not None
        return op.LogSoftmax(softmax.inputs[0], **get_attributes(softmax))

    nodes = [node for node in find_nodes(model, "Log") if get_producer(node.inputs[0], "Softmax")]
    replace_nodes(nodes, rewrite_node)


def _is_swish_factor(sigmoid: ir.Node) -> bool:
    operands = {sigmoid.inputs[0], sigmoid.outputs[0]}
    return all(n.op_type == "Mul" and set(n.inputs) == operands for n in sigmoid.successors())


def _has_sensitive_use(sigmoid: ir.Node, parents: dict[ir.Graph, ir.Node]) -> bool:
    pending, visited = list(sigmoid.outputs), set(sigmoid.outputs)
    while pending:
        value = pending.pop()
        if any(_is_sensitive(node, index) for node, index in value.uses()):
            return True
        consumers = [node for node in value.consumers() if _can_pass_small_values(node)]
        if value.is_graph_output() and value.graph in parents:
            consumers.append(parents[value.graph])
        for node in consumers:
            body_inputs = (x for graph in get_subgraphs(node) for x in graph.inputs)
            floats = set(filter(is_float, (*node.outputs, *body_inputs)))
            pending += floats - visited
            visited |= floats
    return False


def _is_sensitive(node: ir.Node, index: int) -> bool:
    """Return whether `node` depends on the relative error of a small value at input `index`."""
    if node.op_type == "Cast":
        return node.outputs[0].dtype == ir.DataType.BOOL
    if node.op_type not in ("Mul", "Div", "Pow", *_COMPARISONS):
        return node.op_type in _ALWAYS_SENSITIVE
    other = get_constant(node.inputs[1 - index])
    if other is None:
        return node.op_type != "Mul"
    magnitude = np.abs(other)
    match node.op_type:
        case "Mul":
            return bool((magnitude > _MAX_GAIN).any())
        case "Div":
            return index == 1 or bool((magnitude < 1 / _MAX_GAIN).any())
        case "Pow":
            return index == 0 and bool((other < 1).any())
    return bool((np.minimum(magnitude, np.abs(magnitude - 1)) < _MIN_THRESHOLD).any())


def _can_pass_small_values(node: ir.Node) -> bool:
    if node.op_type in _WEIGHTED_SUMS:  # With weights of both signs, the terms cancel anyway.
        weights = map(get_constant, node.inputs[:2])
        return not any(w is not None and w.size and w.min() < 0 < w.max() for w in weights)
    return node.op_type not in _INSENSITIVE
