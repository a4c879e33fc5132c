"""Fold the casts, scales, offsets and layout ops that follow a narrow weight into its encoding."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import remove_dead_nodes, replace_value
from cnnx.graphs.op_traits import RESHAPE_OPS
from cnnx.graphs.shape_inference import infer_outputs
from cnnx.graphs.values import get_attribute, get_constant, get_dims, get_input
from cnnx.graphs.weight_encoding import ARITHMETIC, Step, get_narrow_encoding, set_encoding


def decode_weights(model: ir.Model) -> bool:
    """Return whether a node was folded."""
    is_modified = False
    for node in list(model.graph.all_nodes()):
        if node.domain or node.graph is None or not any(map(get_narrow_encoding, node.inputs)):
            continue
        for index in (0, 1) if node.op_type in ("Add", "Mul") else (0,):
            encoding = get_narrow_encoding(node.inputs[index])
            array = get_constant(node.inputs[index])
            if encoding is None or array is None or node.outputs[0].is_graph_output():
                continue
            if (step := _match_step(node, index, array)) is not None:
                op = Builder(node.graph, [], before=node)
                result = set_encoding(op.constant(step.apply(array)), encoding.append_steps(step))
                replace_value(node.outputs[0], result, op)
                remove_dead_nodes([node])
                is_modified = True
                break
    return is_modified


def _match_step(node: ir.Node, index: int, array: np.ndarray) -> Step | None:
    """Match `node` as a step on `array`, which is its input `index`."""
    if node.op_type == "Cast":
        dtype = ir.DataType(get_attribute(node, "to")).numpy()
        return Step("Cast", dtype) if dtype.kind in "fiu" else None
    if node.op_type == "Transpose":
        return Step("Transpose", tuple(get_attribute(node, "perm", range(array.ndim)[::-1])))
    if node.op_type in RESHAPE_OPS:
        infer_outputs(node)  # Its target shape may have become constant.
        shape = get_dims(node.outputs[0])
        is_static = shape is not None and all(isinstance(size, int) for size in shape)
        return Step("Reshape", shape) if is_static else None
    if node.op_type not in ARITHMETIC or (node.op_type == "Div" and array.dtype.kind != "f"):
        return None
    operand = get_constant(get_input(node, 1 - index))
    if operand is None or operand.size == array.size:  # That is a weight, not a scale or offset.
        return None
    is_broadcast = np.broadcast_shapes(array.shape, operand.shape) == array.shape
    return Step(node.op_type, operand) if is_broadcast else None
