"""Split(f(conv([u; v], x))) = f(conv(u, x)), f(conv(v, x)), for an activation f.

A Split copies its input, and makes onnxruntime convert from its blocked layout.
"""

import itertools

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import replace_value
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.values import get_attribute, get_constant, get_dims, get_input
from cnnx.passes.matchers.activation import ActivationMatch
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.weights.derivation import inherit_encoding


def split_conv_outputs(model: ir.Model, block_size: int) -> int:
    splits = [n for n in model.graph.all_nodes() if n.op_type == "Split" and not n.domain]
    return sum(_rewrite_split(split, block_size) for split in splits)


def _rewrite_split(split: ir.Node, block_size: int) -> bool:
    x = get_input(split, 0)
    if get_attribute(split, "axis") not in (1, -3) or x.is_graph_output() or len(x.uses()) > 1:
        return False
    activation = ActivationMatch.from_output(x)
    conv = activation and Conv.from_node(activation.x.producer())
    if not activation or not conv or conv.group != 1 or len(conv.kernel) != 2:
        return False
    sizes = (size for y in split.outputs for size in (get_dims(y) or ())[1:2])
    counts = [size for size in sizes if isinstance(size, int) and size]
    if len(counts) != len(split.outputs) or any(count % block_size for count in counts):
        return False
    if split.graph is None or conv.node.graph is not split.graph:
        return False
    layers = [name for node in (conv.node, *activation.nodes, split) for name in get_layers(node)]
    op, bias = Builder(split.graph, layers, before=split), get_constant(conv.bias)
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    for y, span in zip(split.outputs, itertools.starmap(slice, bounds), strict=True):
        part = conv.apply(op, conv.x, conv.weights[span], bias=None if bias is None else bias[span])
        inherit_encoding(get_input(op.nodes[-1], 1), conv.node.inputs[1])
        replace_value(y, activation.apply(op, part), op)
    return True
