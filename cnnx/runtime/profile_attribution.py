"""Map the kernels in an onnxruntime profile to the layers of the source."""

import re

import onnx_ir as ir

from cnnx.graphs.cost_analysis import get_layer_name

LAYOUT_CHANGE_LABEL = "(onnxruntime's layout changes)"
_LAYOUT_OPS = ("ReorderInput", "ReorderOutput", "Transpose", "MemcpyFromHost", "MemcpyToHost")
# onnxruntime's rewrites append these suffixes to the name of the original node or value.
_SUFFIX = re.compile(r"(.*)(_token|_nchwc|_nhwc|_bn|_mul|_quant|_\d+|/[^/]*)")
_OP_PREFIX = re.compile(r"^(Fused|QLinear|Nhwc|Q(?=Gemm))+")
_MAX_FUSED_NODES = 6


class KernelLayerResolver:
    def __init__(self, model: ir.Model):
        nodes = list(model.graph.all_nodes())
        self._nodes = {value.name: node for node in nodes for value in node.outputs}
        self._nodes.update((node.name, node) for node in nodes)

    def find_layer(self, name: str, op: str) -> str:
        stem = name.removeprefix("fused ")
        while stem not in self._nodes and (match := _SUFFIX.fullmatch(stem)):
            stem = match[1]
        if not stem or stem not in self._nodes:
            return LAYOUT_CHANGE_LABEL if op in _LAYOUT_OPS else name
        node, base_op = self._nodes[stem], _OP_PREFIX.sub("", op)
        return get_layer_name(node if stem == name else _find_main_fused_node(node, base_op))


def _find_main_fused_node(last: ir.Node, op: str) -> ir.Node:
    """Find the `op` node of a fused kernel, which onnxruntime names after its `last` node."""
    nodes = [last]
    for _ in range(_MAX_FUSED_NODES):
        if main_node := next((node for node in nodes if node.op_type == op), None):
            return main_node
        nodes = [producer for node in nodes for producer in node.predecessors()]
    return last
