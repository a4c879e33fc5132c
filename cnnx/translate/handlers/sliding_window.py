"""Layout conversion and TensorFlow's padding rules, shared by convolutions and pooling."""

from dataclasses import dataclass
from typing import Any, Self

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import move_channels_first, move_channels_last
from cnnx.graphs.shape_inference import refine_shape
from cnnx.translate.handlers.shapes import emit_vector
from cnnx.translate.registry import TfNode, require_dims


@dataclass(frozen=True)
class SlidingWindow:
    """The attributes of a sliding window. Each list has one entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    padding: str
    explicit_pads: list[int]  # All begin pads, followed by all end pads.
    channels_last: bool

    @classmethod
    def from_node(cls, node: TfNode, kernel: list[int], strides: list[int] | None = None) -> Self:
        ones = [1] * (len(kernel) + 2)
        explicit = node.attr("explicit_paddings") or [0] * 2 * len(ones)
        return cls(
            kernel,
            select_spatial(node, strides or node.attr("strides")),
            select_spatial(node, node.attr("dilations") or node.attr("rates") or ones),
            node.attr("padding"),
            select_spatial(node, explicit[::2]) + select_spatial(node, explicit[1::2]),
            _is_channels_last(node),
        )

    @property
    def extents(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def to_onnx_layout(self, op: Builder, x: ir.Value) -> ir.Value:
        if not self.channels_last:
            return x
        require_dims(x)
        return move_channels_first(op, x)

    def to_source_layout(self, op: Builder, y: ir.Value) -> ir.Value:
        return move_channels_last(op, y) if self.channels_last else y

    def compute_static_pads(self, sizes: tuple[Any, ...]) -> list[int] | None:
        """Return the pads for the spatial `sizes`, or None if they depend on a dynamic size."""
        if self.padding != "SAME":
            return self.explicit_pads
        totals = []
        for size, extent, stride in zip(sizes, self.extents, self.strides, strict=True):
            if not isinstance(size, int) and stride > 1 and extent > 1:
                return None
            remainder = (size - 1) % stride if isinstance(size, int) else 0
            totals.append(max(extent - 1 - remainder, 0))
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]

    def get_attributes(self, x: ir.Value) -> dict[str, Any] | None:
        """Return ONNX attributes for channels-first `x`, or None if the padding needs a Pad."""
        common = {"kernel_shape": self.kernel, "strides": self.strides}
        if (pads := self.compute_static_pads(require_dims(x)[2:])) is not None:
            return common | {"pads": pads} | self.unpadded_attributes
        # onnxruntime's SAME padding becomes negative if a stride exceeds the kernel size.
        has_gaps = any(s > k for s, k in zip(self.strides, self.kernel, strict=True))
        if has_gaps or max(self.dilations) > 1:
            return None
        return common | {"auto_pad": "SAME_UPPER"}

    @property
    def unpadded_attributes(self) -> dict[str, Any]:
        dilations = self.dilations if max(self.dilations) > 1 else None
        return {"kernel_shape": self.kernel, "strides": self.strides, "dilations": dilations}

    def emit_same_pad_totals(self, op: Builder, sizes: ir.Value) -> ir.Value:
        """Return the total SAME padding of each axis, from the vector of spatial `sizes`."""
        remainder = op.Mod(op.Sub(sizes, 1), self.strides)
        return op.Max(op.Sub([extent - 1 for extent in self.extents], remainder), 0)

    def pad_input(self, op: Builder, x: ir.Value, value: float | None = None) -> ir.Value:
        """Pad the channels-first `x` explicitly with `value`."""
        rank = len(self.kernel)
        if (pads := self.compute_static_pads(require_dims(x)[2:])) is not None:
            before, after = pads[:rank], pads[rank:]
            return op.Pad(x, [0, 0, *before, 0, 0, *after], value) if any(pads) else x
        totals = self.emit_same_pad_totals(op, op.Shape(x, start=2))
        half = op.Div(totals, 2)
        padded = op.Pad(x, emit_vector(op, 0, 0, half, 0, 0, op.Sub(totals, half)), value)
        refine_shape(padded, (*require_dims(x)[:2], *[None] * rank))
        return padded


def _is_channels_last(node: TfNode) -> bool:
    return node.attr("data_format", "NHWC") in ("NHWC", "NDHWC", "CHANNELS_LAST")


def select_spatial(node: TfNode, per_axis: list[int]) -> list[int]:
    """Return the spatial entries of `per_axis`, which has one entry for each axis."""
    return list(per_axis[1:-1] if _is_channels_last(node) else per_axis[2:])
