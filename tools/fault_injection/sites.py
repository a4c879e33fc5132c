"""Locate a fault in a file, and attribute it to a source layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from cnnx.graphs.values import get_constant

KERNEL_OP_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class FaultSite:
    """`inject` edits the copy of `node`. `layer` is the faulty layer, if it is known."""

    node: ir.Node
    layer: str | None
    inject: Callable[[ir.Node], None]
    has_certain_effect: bool = False  # It counts even if no held-out sample shows its effect.


class NodeLayerMap:
    """Maps each node of a correct file to its source layer, independently of the verifier."""

    def __init__(self, model: ir.Model, shapes: dict, dtypes: dict, keras_model=None):
        self.nodes, self.shapes, self.dtypes = list(model.graph), shapes, dtypes
        self.layers = list(keras_model._flatten_layers())[1:] if keras_model else []
        self._names = {layer.name for layer in self.layers}

    def create_site(self, node: ir.Node, inject: Callable[[ir.Node], None]) -> FaultSite:
        return FaultSite(node, self.find_layer(node), inject)

    def find_layer(self, node: ir.Node) -> str | None:
        if node.op_type in KERNEL_OP_TYPES and (kernel := get_constant(node.inputs[1])) is not None:
            owners = self._owners.get(_compute_fingerprint(kernel), [])
            if len(owners) == 1:
                return owners[0]
        if node.op_type == "Transpose" or "__" in (node.name or ""):  # tf2onnx generated the name.
            return None
        return next((part for part in reversed(node.name.split("/")) if part in self._names), None)

    @cached_property
    def _owners(self) -> dict[tuple[int, int], list[str]]:
        owners = {}
        for layer in self.layers:
            for weight in layer.weights[:1] if len(list(layer._flatten_layers())) == 1 else ():
                owners.setdefault(_compute_fingerprint(np.asarray(weight)), []).append(layer.name)
        return owners


def _compute_fingerprint(kernel: np.ndarray) -> tuple[int, int]:
    """Return a key that is invariant under transposition and under positive scaling."""
    return kernel.size, int((kernel > 0).sum())


def set_input(node: ir.Node, index: int, array: np.ndarray) -> None:
    name = f"{node.name}/injected{len(node.graph.initializers)}"
    value = ir.Value(name=name, const_value=ir.tensor(np.asarray(array, order="C"), name=name))
    node.graph.register_initializer(value)
    node.replace_input_with(index, value)


def create_input_editor(
    index: int, change: Callable[[np.ndarray], np.ndarray]
) -> Callable[[ir.Node], None]:
    def inject(node: ir.Node) -> None:
        array = get_constant(node.inputs[index])
        set_input(node, index, change(array.copy()).astype(array.dtype))

    return inject
