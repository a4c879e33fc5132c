"""Decompose the fused ops of a TensorFlow.js graph into ops that TensorFlow has."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from cnnx.errors import CnnxError

_AttrValue = tf.compat.v1.AttrValue
_CONTRACTIONS = {
    "_FusedConv2D": "Conv2D",
    "_FusedMatMul": "MatMul",
    "FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "DepthwiseConv2d": "DepthwiseConv2dNative",
}
_CONTRACTION_ATTRIBUTES = """strides padding explicit_paddings data_format dilations transpose_a
    transpose_b""".split()  # noqa: SIM905
_ACTIVATIONS = ("Relu", "Relu6", "Elu", "Sigmoid", "Tanh")
_DEFAULT_LEAKY_RELU_ALPHA = 0.2


def decompose_fused_ops(nodes: Any) -> set[str]:
    """Edit the repeated field `nodes`, and return the names of the new and the replaced nodes."""
    names = set()
    for node in list(nodes):
        if node.op in _CONTRACTIONS or node.op == "Prelu":
            *inner_nodes, last_node = _Decomposition(node).create_nodes()
            last_node.name = node.name
            node.CopyFrom(last_node)
            nodes.extend(inner_nodes)
            names |= {item.name for item in (node, *inner_nodes)}
    return names


class _Decomposition:
    def __init__(self, node: Any):
        self._node = node
        self._nodes: list[Any] = []

    def create_nodes(self) -> list[Any]:
        node = self._node
        inputs = iter([name for name in node.input if not name.startswith("^")])
        x, steps = next(inputs), [node.op]
        if node.op in _CONTRACTIONS:
            attributes = self._get_attributes(*_CONTRACTION_ATTRIBUTES)
            x = self._add_node(_CONTRACTIONS[node.op], x, next(inputs), **attributes)
            steps = [name.decode() for name in node.attr["fused_ops"].list.s if name != b"NoOp"]
        for step in steps:
            x = self._add_step(step, x, inputs)
        self._nodes[0].input.extend(name for name in node.input if name.startswith("^"))
        return self._nodes

    def _add_step(self, step: str, x: str, arguments: Iterator[str]) -> str:
        if step in _ACTIVATIONS:
            return self._add_node(step, x)
        if step == "BiasAdd":
            attributes = self._get_attributes("data_format")
            if attributes and attributes["data_format"].s == b"NCHW":
                return self._add_node(step, x, next(arguments), **attributes)
            # The converter also fuses the addition of a tensor of any rank as a BiasAdd.
            return self._add_node("AddV2", x, next(arguments))
        if step == "LeakyRelu":
            default = _AttrValue(f=_DEFAULT_LEAKY_RELU_ALPHA)
            return self._add_node(step, x, alpha=self._node.attr.get("leakyrelu_alpha", default))
        if step == "Prelu":
            negative_part = self._add_node("Relu", self._add_node("Neg", x))
            scaled_part = self._add_node("Mul", next(arguments), negative_part)
            return self._add_node("Sub", self._add_node("Relu", x), scaled_part)
        raise CnnxError(
            f"Node {self._node.name!r} is a {self._node.op} with the fused op {step}, which "
            "TensorFlow.js does not implement either. Export the model that it was converted from."
        )

    def _get_attributes(self, *names: str) -> dict[str, Any]:
        return {name: self._node.attr[name] for name in names if name in self._node.attr}

    def _add_node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._node.name}/unfused_{len(self._nodes)}/{op}"
        attributes |= {"T": _AttrValue(type=tf.float32.as_datatype_enum)} | self._get_attributes(
            "T"
        )
        self._nodes.append(tf.compat.v1.NodeDef(name=name, op=op, input=inputs, attr=attributes))
        return name
