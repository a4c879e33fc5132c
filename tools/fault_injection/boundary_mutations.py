"""Faults that change the result only on inputs at a boundary, which random samples rarely reach."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from cnnx.graphs.data_flow import find_dependent_values
from cnnx.graphs.values import get_attribute, get_constant, get_optional_input, get_subgraphs
from cnnx.verification.coverage.goals import find_data_values
from tools.fault_injection.sites import FaultSite, NodeLayerMap, create_input_editor, set_input

_UNUSED_ID = -12345
_COPY_OPS = ("Identity", "Cast", "Reshape")
_MAX_BOUND = 10_000


def _create_site(layer_map: NodeLayerMap, node: ir.Node, inject) -> FaultSite:
    return FaultSite(node, layer_map.find_layer(node), inject, has_certain_effect=True)


def _list_data_nodes(layer_map: NodeLayerMap, *op_types: str) -> Iterator[tuple[ir.Node, int]]:
    """Yield each node of `op_types` with its first input that depends on the input elements."""
    data = find_data_values(layer_map.nodes, layer_map.nodes[0].graph.inputs)
    for node in layer_map.nodes:
        if node.op_type in op_types and (
            indices := [i for i, x in enumerate(node.inputs) if x in data]
        ):
            yield node, indices[0]


def find_mask_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    """Compare a model input with a value that is not its padding."""
    inputs = layer_map.nodes[0].graph.inputs
    copies = find_dependent_values(layer_map.nodes, inputs, lambda n: n.op_type not in _COPY_OPS)
    for node, index in _list_data_nodes(layer_map, "Equal"):
        if node.inputs[index] in copies and get_constant(node.inputs[1 - index]) is not None:
            yield _create_site(
                layer_map, node, create_input_editor(1 - index, lambda c: c + _UNUSED_ID)
            )


def find_saturation_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    """Remove an upper bound, as Relu in place of Relu6 does."""
    for node, _ in _list_data_nodes(layer_map, "Clip", "Min"):
        index = 2 if node.op_type == "Clip" else 1
        bound = get_constant(get_optional_input(node, index))
        if bound is not None and bound.dtype.kind == "f" and abs(bound).max() < _MAX_BOUND:
            yield _create_site(layer_map, node, create_input_editor(index, lambda c: c + 1e30))


def find_table_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    def scale_row(table: np.ndarray) -> np.ndarray:
        table[len(table) * 3 // 7] *= 1.01
        return table

    for node, index in _list_data_nodes(layer_map, "Gather"):
        if index == 1 and (table := get_constant(node.inputs[0])) is not None and table.ndim == 2:
            yield _create_site(layer_map, node, create_input_editor(0, scale_row))


def find_branch_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    """Scale the result of the true branch, which the networks take only for outliers."""

    def scale_value(value: ir.Value) -> ir.Node:
        mul = ir.node("Mul", [value, None], name=f"{value.name}/injected")
        mul.outputs[0].name, mul.outputs[0].type = mul.name, value.type
        return mul

    def inject(node: ir.Node) -> None:
        if node.op_type == "If":
            branch = get_attribute(node, "then_branch")
            branch.append(mul := scale_value(branch.outputs[0]))
            branch.outputs[0] = mul.outputs[0]
        else:
            node.prepend(mul := scale_value(node.inputs[1]))
            node.replace_input_with(1, mul.outputs[0])
        set_input(mul, 1, np.float32(1.01))

    for node, index in _list_data_nodes(layer_map, "If", "Where"):
        operands = node.inputs[1:] if not get_subgraphs(node) else node.outputs
        is_float = all(layer_map.dtypes.get(value) == np.float32 for value in operands)
        if index == 0 and is_float and get_constant(operands[0]) is None:
            yield _create_site(layer_map, node, inject)


def find_size_sites(layer_map: NodeLayerMap) -> Iterator[FaultSite]:
    """Read another input's length, or drop the bound of a Slice on a dynamic axis."""

    def read_input(index: int, node: ir.Node) -> None:
        node.replace_input_with(0, node.graph.inputs[index])

    for node in layer_map.nodes:
        if node.op_type == "Shape" and node.inputs[0].is_graph_input():
            for index, other in enumerate(node.graph.inputs):
                if other is not node.inputs[0] and len(other.shape) == len(node.inputs[0].shape):
                    yield layer_map.create_site(node, partial(read_input, index))
    for node, index in _list_data_nodes(layer_map, "Slice"):
        ends = get_constant(get_optional_input(node, 2))
        if (
            index == 0
            and ends is not None
            and _MAX_BOUND > ends[ends < 2**31 - 1].max(initial=0) > 64
        ):
            yield layer_map.create_site(
                node, create_input_editor(2, lambda e: np.where(e > 64, 2**30, e))
            )


BOUNDARY_FAULTS = {
    "dropped mask": find_mask_sites,
    "dropped saturation bound": find_saturation_sites,
    "table row off by 1%": find_table_sites,
    "rare branch off by 1%": find_branch_sites,
    "dynamic size": find_size_sites,
}
