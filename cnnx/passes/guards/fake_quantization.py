"""Guards for the QuantizeLinear and DequantizeLinear nodes that translate fake quantization."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_traits import DATA_MOVEMENT_OPS
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.trained_quantization import find_trained_nodes, is_trained
from cnnx.graphs.values import get_dims, get_input, get_producer, is_float32
from cnnx.passes.guards.editing import find_nodes, find_tainted_values, rebuild_node, replace_nodes
from cnnx.passes.guards.nan_propagation import build_nan_flags, select_nan_consumers
from cnnx.passes.rewriting import create_builder

# After a DequantizeLinear, onnxruntime would quantize the float weights of the first four ops,
# approximate Softmax, and merge two quantizers into one that has another scale.
_REQUANTIZED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Softmax", "QuantizeLinear")


def guard_requantization(model: ir.Model) -> None:
    """Insert a Sum of one operand, which stops onnxruntime's inexact fusions."""

    def insert_barrier(op: Builder, node: ir.Node) -> list[ir.Value]:
        return rebuild_node(op, node, [op.Sum(node.inputs[0]), *node.inputs[1:]])

    replace_nodes(filter(_needs_barrier, find_nodes(model, *_REQUANTIZED_OPS)), insert_barrier)
    # onnxruntime would fuse a MatMul and an Add into a Gemm, and round its bias.
    products = [
        node
        for node in find_nodes(model, "MatMul")
        if _is_dequantized(get_input(node, 0))
        and any(n.op_type == "Add" for n in node.successors())
    ]
    replace_nodes(products, lambda op, node: op.Sum(*rebuild_node(op, node)))


def _needs_barrier(node: ir.Node) -> bool:
    return _is_dequantized(get_input(node, 0)) and not _has_integer_weights(node)


def _is_dequantized(x: ir.Value) -> bool:
    while producer := get_producer(x, *DATA_MOVEMENT_OPS, "MaxPool", "Relu", "Clip"):
        x = get_input(producer, 0)
    source = get_producer(x, "DequantizeLinear")
    return source is not None and is_trained(source)


def _has_integer_weights(node: ir.Node) -> bool:
    weights = get_producer(node.inputs[1], "DequantizeLinear") if node.inputs[1:] else None
    return weights is not None and get_input(weights, 0).is_initializer()


def guard_nan_quantizers(model: ir.Model) -> None:
    """Propagate NaN, which no integer represents, with the flags of `nan_propagation`.

    A flag after each quantizer would prevent integer kernels. If the model has any, the flags are
    summed for each sample, and added to the outputs.
    """
    if any(map(_has_integer_weights, find_nodes(model, "Conv", "Gemm", "MatMul"))):
        for node in select_nan_consumers(model, find_trained_nodes(model, "QuantizeLinear")):
            if node.graph is model.graph:
                _flag_outputs(model, node)
        return

    def add_flags(op: Builder, node: ir.Node) -> ir.Value:
        quantizer = get_producer(node.inputs[0], "QuantizeLinear")
        (y,) = rebuild_node(op, node)
        return y if quantizer is None else op.Add(y, build_nan_flags(op, quantizer.inputs[0]))

    if select_nan_consumers(model, find_trained_nodes(model, "QuantizeLinear")):
        replace_nodes(find_trained_nodes(model, "DequantizeLinear"), add_flags)


def _flag_outputs(model: ir.Model, quantizer: ir.Node) -> None:
    x, op = get_input(quantizer, 0), create_builder(quantizer)
    dependents = find_tainted_values(model, quantizer.outputs.__contains__, lambda _: True)
    shape, flags = get_dims(x) or (), build_nan_flags(op, x)
    for index, y in enumerate(model.graph.outputs):
        if y not in dependents or not is_float32(y) or (producer := y.producer()) is None:
            continue
        output_shape = get_dims(y) or ()
        if len(shape) > 1 and shape[:1] == output_shape[:1]:
            sums = op.ReduceSum(flags, list(range(1, len(shape))), keepdims=0)
            sums = op.Reshape(sums, [-1] + [1] * (len(output_shape) - 1))
        else:
            sums = op.ReduceSum(flags, keepdims=0)
        flagged = Builder(model.graph, get_layers(producer)).Add(y, sums)
        flagged.shape, model.graph.outputs[index] = y.shape, flagged
