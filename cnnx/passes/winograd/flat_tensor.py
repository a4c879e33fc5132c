"""A channels-last feature map with one row per pixel, in any order of the rows."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import move_channels_first, move_channels_last
from cnnx.graphs.values import get_dims
from cnnx.passes.winograd.row_indices import build_row_indices

OUT_OF_BOUNDS = -1


@dataclass(frozen=True)
class FlatTensor:
    value: ir.Value  # The shape is (batch, rows, channels).
    row_indices: np.ndarray  # The row index of each pixel, in the spatial shape.
    zero_row: int | None = None  # The index of an all-zero row, which serves as padding.

    @classmethod
    def from_feature_map(cls, op: Builder, x: ir.Value) -> FlatTensor:
        _, channels, *sizes = get_dims(x) or ()
        spatial_shape = tuple(map(int, sizes))
        rows = np.arange(np.prod(spatial_shape)).reshape(spatial_shape)
        shape = [0, rows.size, channels if isinstance(channels, int) else -1]
        return cls(op.Reshape(move_channels_last(op, x), shape), rows)

    @property
    def row_count(self) -> int:
        return int((get_dims(self.value) or ())[1])

    def to_feature_map(self, op: Builder) -> ir.Value:
        y = self.gather_rows(op, self.row_indices)
        shape = [0, *self.row_indices.shape, (get_dims(y) or ())[2]]
        return move_channels_first(op, op.Reshape(y, shape))

    def gather_rows(self, op: Builder, rows: np.ndarray) -> ir.Value:
        """Return the shape (batch, rows.size, channels)."""
        if np.array_equal(rows.ravel(), range(self.row_count)):
            return self.value
        zero_row = self.row_count if self.zero_row is None else self.zero_row
        indices = build_row_indices(op, rows, self.row_indices.ndim, zero_row)
        return op.Gather(self.value, indices, axis=1)

    def gather_pixels(self, op: Builder, pixels: np.ndarray) -> ir.Value:
        is_padding, x = pixels == OUT_OF_BOUNDS, self
        if self.zero_row is None and is_padding.any():
            x = FlatTensor(op.Pad(self.value, [0, 0, 0, 0, 1, 0]), self.row_indices, self.row_count)
        return x.gather_rows(op, np.where(is_padding, x.zero_row or 0, x.row_indices.flat[pixels]))
