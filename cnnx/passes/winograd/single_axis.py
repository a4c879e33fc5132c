"""Winograd convolution along one axis, built mostly from Convs, which have the fastest kernels.

Each row of B is a strided depthwise Conv, each product is a Conv with one tap along that axis,
and A is one MatMul, which also orders the outputs. Compared with N-D Winograd, it saves less
arithmetic but copies less and has smaller weights, which suits small and isolated layers.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_depthwise_conv, move_channels_last
from cnnx.graphs.values import get_constant
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.winograd.tiling import COPY_COST, MAX_ROUNDING_ERROR, ConvGeometry
from cnnx.passes.winograd.transforms import (
    MAX_PRODUCT_COUNT,
    compute_transforms,
    measure_rounding_error,
)


@dataclass(frozen=True)
class Winograd1D:
    """Tiles of `tile_size` outputs along `axis`, which must have stride 1 and dilation 1."""

    geometry: ConvGeometry
    axis: int
    tile_size: int

    @property
    def tap_count(self) -> int:
        return self.geometry.kernel[self.axis]

    @property
    def rounding_error(self) -> float:
        return measure_rounding_error((self.tile_size,), (self.tap_count,))

    @property
    def tile_count(self) -> int:
        return -(-self.geometry.output_size[self.axis] // self.tile_size)

    def estimate_cost(self, batch: int) -> float:
        """Estimate the multiply-adds per sample. The estimate only prunes the search space."""
        g, size, products = self.geometry, self.tile_size, self.tile_size + self.tap_count - 1
        total_tiles = self.tile_count * math.prod(g.output_size) // g.output_size[self.axis]
        product_cost = g.channel_count * g.filter_count * math.prod(g.kernel) / self.tap_count
        passes = 3 + bool(g.output_size[self.axis] % size)  # A partial last tile needs a crop.
        copies = products**2 / 4 * g.channel_count + (3 * products + passes * size) * g.filter_count
        weight_cost = COPY_COST * ((products - self.tap_count) * product_cost / batch) / 2
        return total_tiles * (products * product_cost + COPY_COST * copies) + weight_cost


def select_1d_candidates(geometry: ConvGeometry, batch: int = 1) -> list[Winograd1D]:
    """Return the two cheapest tile sizes on the first eligible axis, which keeps rows longest."""
    g = geometry
    axes = (i for i, taps in enumerate(g.kernel) if g.strides[i] == g.dilations[i] == 1 < taps)
    if (axis := next(axes, None)) is None:
        return []
    tilings = [Winograd1D(g, axis, n) for n in range(2, MAX_PRODUCT_COUNT - g.kernel[axis] + 2)]
    tilings = [tiling for tiling in tilings if tiling.estimate_cost(batch) < g.multiply_adds]
    tilings = [tiling for tiling in tilings if tiling.rounding_error <= MAX_ROUNDING_ERROR]
    return sorted(tilings, key=lambda tiling: tiling.estimate_cost(batch))[:2]


def build_winograd_1d(op: Builder, conv: Conv, tiling: Winograd1D) -> tuple[ir.Value, np.ndarray]:
    """Return the output as (batch, rows, filters), padded to full tiles, and each pixel's row."""
    g, axis = tiling.geometry, tiling.axis
    transforms = compute_transforms((tiling.tile_size,), (tiling.tap_count,))
    order = [*(i for i in range(conv.weights.ndim) if i != 2 + axis), 2 + axis]
    taps = op.Reshape(op.Transpose(conv.node.inputs[1], perm=order), [-1, tiling.tap_count])
    shape = np.where(np.arange(conv.weights.ndim) == 2 + axis, 1, conv.weights.shape)
    pads = np.ravel(np.reshape(conv.pads, (2, -1)) * (np.arange(len(g.kernel)) != axis))
    # Each product adds a fraction of the bias, chosen so that A @ fractions = 1.
    fractions = np.linalg.lstsq(transforms.outputs, np.ones(tiling.tile_size))[0]
    outer_shape, inner_shape = g.output_size[:axis], g.output_size[axis + 1 :]
    count = math.prod(outer_shape) * tiling.tile_count
    width = math.prod(inner_shape) * g.filter_count
    products, bias = [], get_constant(conv.bias)
    for row, kernel, fraction in zip(transforms.inputs, transforms.kernel, fractions, strict=True):
        x = _apply_transform_row(op, conv.x, row, tiling)
        weights = op.Reshape(op.MatMul(taps, kernel[:, None]), shape)  # It is folded at load.
        y = conv.apply(op, x, weights, pads=pads, bias=None if bias is None else fraction * bias)
        products.append(op.Reshape(move_channels_last(op, y), [0, count, 1, width]))
    y = op.MatMul(transforms.outputs, op.Concat(*products, axis=2))
    padded_shape = (*outer_shape, tiling.tile_count * tiling.tile_size, *inner_shape)
    rows = np.arange(math.prod(padded_shape)).reshape(padded_shape)
    return op.Reshape(y, [0, rows.size, g.filter_count]), rows[*map(slice, g.output_size)]


def _apply_transform_row(op: Builder, x: ir.Value, row: np.ndarray, tiling: Winograd1D) -> ir.Value:
    """Apply one `row` of B to each tile, replacing its zero taps by padding and dilation."""
    g, axis, nonzero = tiling.geometry, tiling.axis, np.flatnonzero(row)
    skipped = min(nonzero[0], g.pads[axis])
    before = g.pads[axis] - skipped
    remainder = before + g.input_size[axis] - tiling.tile_count * tiling.tile_size
    # The kernel must be longer than `remainder`, or the Conv would output an extra tile.
    taps = row[skipped:][: max(nonzero[-1] - skipped, remainder) + 1]
    after = max(len(taps) - tiling.tile_size - remainder, 0)
    dilation = math.gcd(len(taps) - 1, *(nonzero - skipped)) or 1
    is_axis = np.arange(len(g.kernel)) == axis
    kernel = taps[::dilation].reshape(np.where(is_axis, -1, 1))
    strides, dilations = np.where(is_axis, tiling.tile_size, 1), np.where(is_axis, dilation, 1)
    pads = np.outer([before, after], is_axis).ravel()
    return build_depthwise_conv(op, x, kernel, strides=strides, dilations=dilations, pads=pads)
