"""The error that the reference executor raises for an unsupported node."""

import onnx_ir as ir

from cnnx.errors import CnnxError


class UnsupportedOpError(CnnxError):
    """The node may be valid ONNX, but its op, attribute or dtype is not implemented."""

    def __init__(self, node: ir.Node, reason: str):
        self.node = node
        self.reason = reason
        super().__init__(f"The reference executor cannot run {describe_node(node)}: {reason}.")


def describe_node(node: ir.Node) -> str:
    op_type = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    if node.name or not node.outputs:
        return f"{op_type} node {node.name!r}"
    return f"the {op_type} node that computes {node.outputs[0].name!r}"
