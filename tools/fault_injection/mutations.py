"""The faults. Each is one edit of a file, which remains valid ONNX."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from cnnx.graphs.values import get_attribute, get_constant, get_producer
from tools.fault_injection.boundary_mutations import BOUNDARY_FAULTS
from tools.fault_injection.sites import (
    KERNEL_OP_TYPES,
    FaultSite,
    NodeLayerMap,
    create_input_editor,
)

_REARRANGING_OPS = ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze")


def _create_attribute_setter(name: str, value) -> Callable[[ir.Node], None]:
    return lambda node: node.attributes.add(ir.convenience.convert_attribute(name, value))


def _list_kernel_nodes(layer_map: NodeLayerMap) -> list[ir.Node]:
    return [
        n
        for n in layer_map.nodes
        if n.op_type in KERNEL_OP_TYPES and get_constant(n.inputs[1]) is not None
    ]


def _list_kernel_sites(
    change: Callable[[np.ndarray], np.ndarray], layer_map: NodeLayerMap
) -> list[FaultSite]:
    return [
        layer_map.create_site(node, create_input_editor(1, change))
        for node in _list_kernel_nodes(layer_map)
    ]


def _scale_largest_weight(kernel: np.ndarray) -> np.ndarray:
    kernel.flat[abs(kernel).argmax()] *= 1.01
    return kernel


def find_filter_swap_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    def swap_filters(kernel: np.ndarray, axis: int) -> np.ndarray:
        filters = np.moveaxis(kernel, axis, 0)
        pair = np.argsort(abs(filters).reshape(len(filters), -1).sum(1))[-2:]
        filters[pair] = filters[pair[::-1]]
        return kernel

    for node in _list_kernel_nodes(layer_map):
        axis = 0 if node.op_type == "Conv" or get_attribute(node, "transB") else 1
        if get_constant(node.inputs[1]).shape[axis] > 1:
            yield layer_map.create_site(
                node, create_input_editor(1, partial(swap_filters, axis=axis))
            )


def _find_computing_node(value: ir.Value) -> ir.Node | None:
    while node := get_producer(value, *_REARRANGING_OPS):
        value = node.inputs[0]
    return value.producer()


def _find_bias(node: ir.Node | None) -> tuple[int, ir.Node] | None:
    """Return the index of the bias input of `node`, and the node that holds its kernel."""
    if node is None or len(node.inputs) < 2 or get_constant(node.inputs[-1]) is None:
        return None
    if node.op_type in KERNEL_OP_TYPES and len(node.inputs) == 3:
        return 2, node
    producer = _find_computing_node(node.inputs[0]) if node.op_type == "Add" else None
    is_bias = (
        producer is not None and producer.op_type in KERNEL_OP_TYPES and len(producer.inputs) == 2
    )
    return (1, producer) if is_bias and "batchnorm" not in node.name else None


def find_bias_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    for node in layer_map.nodes:
        if (bias := _find_bias(node)) and get_constant(node.inputs[bias[0]]).any():
            yield FaultSite(
                node, layer_map.find_layer(bias[1]), create_input_editor(bias[0], np.zeros_like)
            )


def find_logit_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    for softmax in (node for node in layer_map.nodes if node.op_type == "Softmax"):
        if bias := _find_bias(node := _find_computing_node(softmax.inputs[0])):
            yield FaultSite(
                node,
                layer_map.find_layer(bias[1]),
                create_input_editor(bias[0], lambda b: b + 0.5),
            )


def _swap_epsilon(epsilon: float) -> float:
    """Return PyTorch's default epsilon for Keras's, and the reverse."""
    return 1e-5 if epsilon > 1e-4 else 1e-3


def find_epsilon_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    """Most files hold a folded BatchNorm, so refold its constants with the other epsilon."""
    kernels = {
        layer_map.find_layer(node): node
        for node in _list_kernel_nodes(layer_map)
        if node.op_type == "Conv"
    }
    unfused = {
        layer_map.find_layer(n): n
        for n in layer_map.nodes
        if n.op_type == "Add" and not _find_bias(n)
    }
    native = [node for node in layer_map.nodes if node.op_type == "BatchNormalization"]
    for node in native:
        epsilon = _swap_epsilon(get_attribute(node, "epsilon", 1e-5))
        yield layer_map.create_site(node, _create_attribute_setter("epsilon", epsilon))
    for norm in (layer for layer in layer_map.layers if hasattr(layer, "moving_variance")):
        variance = np.asarray(norm.moving_variance, "float64")
        factors = np.sqrt((variance + norm.epsilon) / (variance + _swap_epsilon(norm.epsilon)))
        shifts = (1 - factors) * (0 if norm.beta is None else np.asarray(norm.beta))
        conv = kernels.get(norm.input._keras_history[0].name)
        if norm.name in map(layer_map.find_layer, native):
            continue
        if (add := unfused.get(norm.name)) is not None:
            if (mul := get_producer(add.inputs[0], "Mul")) and get_constant(
                mul.inputs[1]
            ) is not None:
                yield FaultSite(add, norm.name, partial(_refold_mul_add, factors, shifts))
        elif conv and len(conv.inputs) == 3 and len(get_constant(conv.inputs[1])) == len(factors):
            yield FaultSite(conv, norm.name, partial(_refold_conv, factors, shifts))


def _refold_conv(factors: np.ndarray, shifts: np.ndarray, conv: ir.Node) -> None:
    create_input_editor(1, lambda kernel: (kernel.T * factors).T)(conv)
    create_input_editor(2, lambda bias: bias * factors + shifts)(conv)


def _refold_mul_add(factors: np.ndarray, shifts: np.ndarray, add: ir.Node) -> None:
    create_input_editor(1, lambda a: a * factors.reshape(a.shape))(add.inputs[0].producer())
    create_input_editor(1, lambda a: (a.ravel() * factors + shifts).reshape(a.shape))(add)


def _compute_window_pads(node: ir.Node, layer_map: NodeLayerMap) -> list[int]:
    if get_attribute(node, "auto_pad", "NOTSET") != "SAME_UPPER":
        return list(get_attribute(node, "pads", []))
    kernel = get_attribute(node, "kernel_shape") or get_constant(node.inputs[1]).shape[2:]
    sizes = zip(
        layer_map.shapes[node.inputs[0]][2:],
        layer_map.shapes[node.outputs[0]][2:],
        get_attribute(node, "strides", [1] * len(kernel)),
        np.multiply(np.subtract(kernel, 1), get_attribute(node, "dilations", 1)) + 1,
        strict=True,
    )
    totals = [int(max((out - 1) * step + extent - size, 0)) for size, out, step, extent in sizes]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _shift_pads(pads) -> np.ndarray:
    """Move one element of padding from the end of each padded axis to its start."""
    before, after = np.split(np.array(pads), 2)
    return np.concatenate([before + (after > 0), after - (after > 0)])


def find_padding_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    def inject(pads: list[int], node: ir.Node) -> None:
        node.attributes.pop("auto_pad", None)
        _create_attribute_setter("pads", pads)(node)

    for node in layer_map.nodes:
        if node.op_type == "Conv" and any(
            (pads := _compute_window_pads(node, layer_map))[len(pads) // 2 :]
        ):
            yield layer_map.create_site(node, partial(inject, _shift_pads(pads).tolist()))


def find_average_pool_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    for node in layer_map.nodes:
        if node.op_type == "AveragePool" and any(_compute_window_pads(node, layer_map)):
            flipped = 1 - get_attribute(node, "count_include_pad", 0)
            yield layer_map.create_site(
                node, _create_attribute_setter("count_include_pad", flipped)
            )


def _insert_transpose(node: ir.Node) -> None:
    transpose = ir.node("Transpose", node.inputs[:1], {"perm": [0, 3, 1, 2]}, name="injected")
    transpose.outputs[0].name = "injected"
    node.prepend(transpose)
    node.replace_input_with(0, transpose.outputs[0])


def find_flatten_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    """Flatten in channels-first order: by a wrong Transpose, or by unpermuted kernel rows."""

    def undo_permutation(shape: tuple[int, ...], kernel: np.ndarray) -> np.ndarray:
        return kernel.reshape(*shape[1:], -1).transpose(1, 2, 0, 3).reshape(kernel.shape)

    for node in (n for n in layer_map.nodes if n.op_type in ("Reshape", "Flatten")):
        before, after = (layer_map.shapes[v] for v in (node.inputs[0], node.outputs[0]))
        if (len(before), len(after)) != (4, 2) or min(before[1:]) == 1:
            continue
        layer, (consumer, *_) = layer_map.find_layer(node), node.successors()
        if transpose := get_producer(node.inputs[0], "Transpose"):
            yield FaultSite(transpose, layer, _create_attribute_setter("perm", [0, 1, 2, 3]))
        elif any(y.name == layer and y.input.shape[1:] == before[1:] for y in layer_map.layers):
            yield FaultSite(node, layer, _insert_transpose)
        elif consumer in _list_kernel_nodes(layer_map) and not get_attribute(consumer, "transB"):
            owner = layer or node.name.split("/")[-2]  # Without Keras, the op is the layer.
            yield FaultSite(
                consumer, owner, create_input_editor(1, partial(undo_permutation, before))
            )


def find_slope_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    def make_leaky(node: ir.Node) -> None:
        node.op_type = "LeakyRelu"

    for node in layer_map.nodes:
        if node.op_type == "Relu":
            yield layer_map.create_site(node, make_leaky)
        elif node.op_type in ("LeakyRelu", "HardSigmoid"):
            alpha = get_attribute(node, "alpha", 0.01 if node.op_type == "LeakyRelu" else 0.2)
            yield layer_map.create_site(node, _create_attribute_setter("alpha", 1.2 * alpha))
        elif node.op_type == "PRelu" and get_constant(node.inputs[1]) is not None:
            yield layer_map.create_site(node, create_input_editor(1, lambda slopes: 1.2 * slopes))


FAULTS = {
    "largest weight off by 1%": partial(_list_kernel_sites, _scale_largest_weight),
    "kernel rounded to fp16": partial(_list_kernel_sites, lambda kernel: kernel.astype("float16")),
    "kernel scaled by 1.0005": partial(_list_kernel_sites, lambda kernel: kernel * 1.0005),
    "swapped filters": find_filter_swap_sites,
    "dropped bias": find_bias_sites,
    "BatchNorm epsilon": find_epsilon_sites,
    "shifted padding": find_padding_sites,
    "count_include_pad": find_average_pool_sites,
    "flatten order": find_flatten_sites,
    "activation's slope": find_slope_sites,
    "logit offset": find_logit_sites,
    **BOUNDARY_FAULTS,
}


def select_fault_sites(fault: str, layer_map: NodeLayerMap) -> list[FaultSite]:
    """Return the first, the middle and the last site of `fault`."""
    sites = sorted(FAULTS[fault](layer_map), key=lambda site: layer_map.nodes.index(site.node))
    return [sites[i] for i in sorted({0, len(sites) // 2, len(sites) - 1})] if sites else []


def inject_fault(model: ir.Model, site: FaultSite) -> ir.Model:
    """Return a copy of `model` with the fault at `site`."""
    copy = model.clone()
    site.inject(list(copy.graph)[list(model.graph).index(site.node)])
    return copy
