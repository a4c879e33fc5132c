"""A float32 Conv with constant weights and explicit padding, with its defaults filled in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attribute, get_constant, get_dims, get_input, sole_producer


@dataclass(frozen=True, eq=False)
class Conv:
    node: ir.Node
    weights: np.ndarray
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    group: int

    @classmethod
    def from_node(cls, node: ir.Node | None) -> Conv | None:
        if node is None or node.op_type != "Conv" or node.domain:
            return None
        weights = get_constant(node.inputs[1])
        if weights is None or get_attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            return None
        has_dynamic_bias = any(node.inputs[2:]) and get_constant(node.inputs[2]) is None
        if has_dynamic_bias or node.outputs[0].dtype != ir.DataType.FLOAT:
            return None
        ones = (1,) * (weights.ndim - 2)
        strides, dilations = (tuple(get_attribute(node, a, ones)) for a in ("strides", "dilations"))
        pads = tuple(get_attribute(node, "pads", (0,) * 2 * len(ones)))
        return cls(node, weights, strides, dilations, pads, get_attribute(node, "group", 1))

    @property
    def x(self) -> ir.Value:
        return get_input(self.node, 0)

    @property
    def bias(self) -> ir.Value | None:
        return next(iter(self.node.inputs[2:]), None)

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weights.shape[2:]

    @property
    def is_unpadded_1x1(self) -> bool:
        return max(self.kernel) == 1 and not any(self.pads)

    @property
    def is_pointwise(self) -> bool:
        return self.is_unpadded_1x1 and max(self.strides) == 1

    def split_inputs(self) -> list[tuple[ir.Value, np.ndarray]]:
        """Return (input, weights) for each operand of an unshared channel Concat, or for `x`."""
        concat = sole_producer(self.x, "Concat")
        if concat and self.group == 1 and get_attribute(concat, "axis") % self.weights.ndim == 1:
            parts = [x for x in concat.inputs if x]
            counts = [n for x in parts for n in (get_dims(x) or ())[1:2] if isinstance(n, int)]
            if len(counts) == len(parts):
                weights = np.split(self.weights, np.cumsum(counts)[:-1], axis=1)
                return list(zip(parts, weights, strict=True))
        return [(self.x, self.weights)]

    def apply(self, op: Builder, x: ir.Value, weights: Any = None, **overrides: Any) -> ir.Value:
        """Build this Conv on `x`. `weights` and `overrides` replace weights, bias or attributes."""
        defaults = {name: getattr(self, name) for name in ("strides", "dilations", "pads", "group")}
        shape = self.kernel if weights is None else tuple(weights.shape)[2:]
        bias = overrides.pop("bias", self.bias)
        weights = self.node.inputs[1] if weights is None else weights
        return op.Conv(x, weights, bias, kernel_shape=shape, **defaults | overrides)
