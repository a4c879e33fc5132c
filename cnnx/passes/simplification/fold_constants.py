"""Evaluate the nodes that do not depend on the input, at export time."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from onnxscript import optimizer

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import detach_inputs, remove_dead_code, replace_value
from cnnx.graphs.op_traits import DATA_MOVEMENT_OPS
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.values import get_attribute, get_constant, get_integers, get_optional_input
from cnnx.graphs.weight_encoding import get_encoding, get_narrow_encoding, is_weight_shape
from cnnx.passes.weights.decoding import decode_weights

# A result with more elements is folded only if it is no larger than the constants that it replaces.
_MAX_GROWTH = 1 << 22
_BROADCASTS = ("Expand", "Tile", "ConstantOfShape")
_MAX_BROADCAST = 1 << 14
_COPYING_OPS = (DATA_MOVEMENT_OPS - {"Cast"}) | {"Shape", "Size"}


def fold_constants(model: ir.Model) -> int:
    nodes = [node for node in model.graph.all_nodes() if node.op_type != "Constant"]
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    decode_weights(model)
    _fold_nodes(model)
    while decode_weights(model) | _fold_splits(model):
        _fold_nodes(model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    remove_dead_code(model)
    for graph in model.graphs():
        for value in graph.initializers.values():
            assert value.const_value is not None
            refine_shape(value, tuple(value.const_value.shape.numpy()))
        for index, value in enumerate(graph.outputs):
            if value.is_initializer():  # Runtimes require a producer for every output.
                graph.outputs[index] = Builder(graph, []).Identity(value)
    return sum(node.graph is None for node in nodes)


def _fold_nodes(model: ir.Model) -> None:
    nested = [node for graph in model.graph.subgraphs() for node in graph]
    with np.errstate(all="ignore"):
        optimizer.fold_constants(
            model,
            input_size_limit=1 << 62,
            output_size_limit=_MAX_GROWTH,
            should_fold=_should_fold,
        )
    if nested:  # A branch that a constant condition eliminates would keep its inputs alive.
        detach_inputs(set(nested) - set(model.graph.all_nodes()))


def _fold_splits(model: ir.Model) -> bool:
    """Fold constant Splits, as of recurrent weights: onnxscript skips multi-output ops."""
    is_modified = False
    for node in list(model.graph.all_nodes()):
        array = get_constant(node.inputs[0]) if node.op_type == "Split" else None
        if array is None or node.graph is None or get_encoding(node.inputs[0]):
            continue
        axis = get_attribute(node, "axis", 0)
        sizes = get_integers(get_optional_input(node, 1))
        if sizes is None and get_optional_input(node, 1) is None:
            sizes = [math.ceil(array.shape[axis] / len(node.outputs))] * len(node.outputs)
        if sizes is not None:
            op = Builder(node.graph, [], before=node)
            parts = np.split(array, np.cumsum(sizes)[:-1], axis)
            for old, part in zip(node.outputs, parts, strict=True):
                replace_value(old, op.constant(part), op)
            node.graph.remove(node, safe=True)
            is_modified = True
    return is_modified


def _should_fold(node: ir.Node) -> bool | None:
    """Reject the nodes whose results enlarge the file. None selects onnxscript's default."""
    shape = node.outputs[0].shape
    if len(node.outputs) > 1 or any(x and x.dtype == ir.DataType.STRING for x in node.inputs):
        return False
    if node.op_type not in ("Shape", "Size") and any(map(get_encoding, node.inputs)):
        return False  # `decode_weights` folds the node, or else the runtime does.
    if node.op_type not in _COPYING_OPS and any(map(get_narrow_encoding, node.inputs)):
        return False
    if node.op_type == "Gather" and shape is not None and shape.is_static():
        # A Gather can repeat the scale or offset of each block of weights.
        table = get_constant(node.inputs[0])
        is_larger = table is not None and math.prod(shape.numpy()) > table.size
        return False if is_larger and is_weight_shape(shape.numpy()) else None
    if node.op_type in _BROADCASTS:
        return shape is None or not shape.is_static() or math.prod(shape.numpy()) <= _MAX_BROADCAST
    return None
