"""Record the source layers of each node.

In memory they are node metadata. IR version 8 has none, so a file stores the main layer in the
node name, `layer/Op`, and all layers of a fused node in its doc string.
"""

from collections.abc import Iterable

import onnx_ir as ir

from cnnx.graphs.op_traits import REARRANGING_OPS, WEIGHTED_OPS
from cnnx.graphs.values import get_input, get_producer

_KEY = "cnnx.layers"
LAYER_OPS = WEIGHTED_OPS | {"Loop"}  # A fused node is named after the layer of such an op.
LAYOUT_OPS = REARRANGING_OPS | {"Pad"}


def get_layers(node: ir.Node) -> list[str]:
    """Return the source layers of `node`, with the main layer first."""
    recorded = node.metadata_props.get(_KEY)
    return recorded.split("\n") if recorded else []


def set_layers(node: ir.Node, layers: Iterable[str]) -> None:
    node.metadata_props[_KEY] = "\n".join(dict.fromkeys(layers))


def get_node_name(node: ir.Node) -> str:
    return node.name or str(node.outputs[0].name)


def get_node_layer(node: ir.Node) -> str:
    """Return the main layer of `node` from its metadata, or else from its name, `layer/Op`."""
    return next(iter(get_layers(node)), None) or parse_layer_name(get_node_name(node))


def parse_layer_name(node_name: str) -> str:
    return node_name.strip("/").rsplit("/", 1)[0]


def get_value_layer(value: ir.Value) -> str:
    while (node := get_producer(value, "Identity", "Cast")) and get_input(node, 0).producer():
        value = get_input(node, 0)
    node = value.producer()
    return str(value.name) if node is None else get_node_layer(node)


def find_main_node(nodes: list[ir.Node]) -> ir.Node:
    """Return the first of `nodes` with weights, or else the first that is not a layout op."""
    return min(nodes, key=lambda node: (node.op_type not in LAYER_OPS, node.op_type in LAYOUT_OPS))
