"""Match 1-D sequences, which have shape (N, C, 1, L), and the nodes that are independent of L."""

import onnx_ir as ir

from cnnx.graphs.op_traits import ELEMENTWISE_OPS
from cnnx.graphs.values import get_attribute, get_constant, get_dims


def get_sequence_length(value: ir.Value) -> int | None:
    shape = get_dims(value) or ()
    return shape[3] if len(shape) == 4 and shape[2] == 1 and isinstance(shape[3], int) else None


def is_position_invariant(node: ir.Node) -> bool:
    """Return whether `node` applies the same function to each time step independently."""
    constants = [array for array in map(get_constant, node.inputs) if array is not None]
    if node.op_type == "Concat":
        return get_attribute(node, "axis") == 1 and not constants
    is_uniform = all(array.shape[-1:] in ((), (1,)) for array in constants)
    return (node.op_type in ELEMENTWISE_OPS and is_uniform) or node.op_type == "BatchNormalization"
