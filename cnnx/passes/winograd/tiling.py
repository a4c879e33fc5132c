"""The tiling of a Conv for N-D Winograd: input and output indices, weights and cost model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_dims, get_input
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.winograd.flat_tensor import OUT_OF_BOUNDS
from cnnx.passes.winograd.transforms import (
    MAX_PRODUCT_COUNT,
    compute_transforms,
    measure_rounding_error,
)

MAX_ROUNDING_ERROR = 4e-6  # A larger relative error could mask real defects in verification.
COPY_COST = 10  # The cost of copying one element, in multiply-adds.


@dataclass(frozen=True)
class ConvGeometry:
    """The parameters that determine a Conv's latency. Equal geometries are tuned together."""

    channel_count: int
    filter_count: int
    input_size: tuple[int, ...]
    output_size: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]

    @classmethod
    def from_conv(cls, conv: Conv) -> ConvGeometry | None:
        """Return the geometry of `conv`, or None if `conv` cannot be tiled."""
        input_size, output_size = (
            tuple(size for size in (get_dims(value) or ())[2:] if isinstance(size, int) and size)
            for value in (conv.x, conv.node.outputs[0])
        )
        if conv.group != 1 or not len(input_size) == len(output_size) == len(conv.kernel):
            return None
        if any(min(pair) > 1 for pair in zip(conv.strides, conv.dilations, strict=True)):
            return None
        filters, channels = conv.weights.shape[:2]
        attributes = (conv.kernel, conv.strides, conv.dilations, conv.pads)
        return cls(channels, filters, input_size, output_size, *attributes)

    @property
    def multiply_adds(self) -> int:
        return math.prod((self.channel_count, self.filter_count, *self.kernel, *self.output_size))


@dataclass(frozen=True)
class WinogradND:
    """Tiles of `tile_size` outputs along each axis. A size of 1 is im2col with one MatMul.

    A strided Conv becomes an unstrided Conv with fewer taps and one set of channels per phase.
    """

    geometry: ConvGeometry
    tile_size: int
    is_separable: bool = False  # Transform one axis at a time: less arithmetic, but more passes.

    @cached_property
    def phase_counts(self) -> tuple[int, ...]:
        kernel, strides = self.geometry.kernel, self.geometry.strides
        return kernel if self.tile_size == 1 else tuple(map(min, strides, kernel, strict=True))

    @cached_property
    def tap_counts(self) -> tuple[int, ...]:
        axes = zip(self.geometry.kernel, self.phase_counts, strict=True)
        return tuple(-(-size // phase_count) for size, phase_count in axes)

    @cached_property
    def tile_shape(self) -> tuple[int, ...]:
        return tuple(self.tile_size if taps > 1 else 1 for taps in self.tap_counts)

    @cached_property
    def product_counts(self) -> tuple[int, ...]:
        return tuple(m + r - 1 for m, r in zip(self.tile_shape, self.tap_counts, strict=True))

    @property
    def rounding_error(self) -> float:
        return measure_rounding_error(self.tile_shape, self.tap_counts)

    @property
    def tile_count(self) -> int:
        return math.prod(map(len, self._tile_starts))

    @property
    def has_large_weights(self) -> bool:
        """Whether each product's weight matrix is larger than its input and output together."""
        filters = self.geometry.filter_count
        channels = self.geometry.channel_count * math.prod(self.phase_counts)
        return channels * filters > self.tile_count * (channels + filters)

    def estimate_cost(self, batch: int) -> float:
        """Estimate the multiply-adds per sample. The estimate only prunes the search space."""
        products, outputs = math.prod(self.product_counts), math.prod(self.tile_shape)
        filters = self.geometry.filter_count
        channels = self.geometry.channel_count * math.prod(self.phase_counts)
        arithmetic = products * (products * channels + channels * filters + outputs * filters)
        copies = 2 * products * channels + (products + 2 * outputs) * filters
        weights = products * channels * filters / batch
        return self.tile_count * (arithmetic + COPY_COST * copies) + COPY_COST * weights

    @cached_property
    def _tile_starts(self) -> list[np.ndarray]:
        """The first output index of each tile, per axis. The tiles of a dilated Conv interleave."""
        g, starts = self.geometry, []
        for size, tile, dilation in zip(g.output_size, self.tile_shape, g.dilations, strict=True):
            starts.append(np.flatnonzero(np.arange(size) // dilation % tile == 0))
        return starts

    def compute_input_indices(self) -> np.ndarray:
        """Return the flat input index of each (*product, *tile, *phase), or `OUT_OF_BOUNDS`."""
        g, per_axis = self.geometry, []
        for axis, starts in enumerate(self._tile_starts):
            product_count, phase_count = self.product_counts[axis], self.phase_counts[axis]
            step, start, phase = np.ix_(np.arange(product_count), starts, np.arange(phase_count))
            stride, dilation = g.strides[axis], g.dilations[axis]
            per_axis.append((start + step * dilation) * stride + phase * dilation - g.pads[axis])
        shape = (*self.product_counts, *map(len, self._tile_starts), *self.phase_counts)
        return _ravel_indices(per_axis, g.input_size).reshape(shape)

    def compute_output_indices(self) -> np.ndarray:
        """Return the flat output index of each (offset in tile, tile), or `OUT_OF_BOUNDS`."""
        axes = zip(self.tile_shape, self._tile_starts, self.geometry.dilations, strict=True)
        per_axis = [np.arange(tile)[:, None] * step + starts for tile, starts, step in axes]
        return _ravel_indices(per_axis, self.geometry.output_size)

    def build_weights(self, op: Builder, conv: Conv) -> ir.Value:
        """Return the transformed kernel, of shape (phases * channels, products, filters).

        The runtime folds these nodes at load, so the file stores only the smaller, original kernel.
        """
        taps, phases, rank = self.tap_counts, self.phase_counts, len(self.tap_counts)
        weights, (filters, channels) = get_input(conv.node, 1), conv.weights.shape[:2]
        if (padding := np.multiply(taps, phases) - conv.kernel).any():
            weights = op.Pad(weights, [0] * (rank + 4) + padding.tolist())
        # The filters move last in a 2-D Transpose, after which the second one copies entire rows.
        weights = op.Transpose(op.Reshape(weights, [filters, -1]), perm=[1, 0])
        if max(phases) > 1:
            weights = op.Reshape(
                weights, [channels, *np.ravel([taps, phases], "F").tolist(), filters]
            )
            order = [*range(2, 1 + 2 * rank, 2), 0, *range(1, 1 + 2 * rank, 2), 1 + 2 * rank]
            weights = op.Transpose(weights, perm=order)
        weights = op.Reshape(weights, [-1, math.prod(taps), filters])
        matrix = compute_transforms(self.tile_shape, taps).kernel
        return op.MatMul(matrix, weights) if len(matrix) > 1 else weights


def _ravel_indices(per_axis: list[np.ndarray], sizes: tuple[int, ...]) -> np.ndarray:
    """Combine per-axis coordinates into flat indices, with the shape of their Kronecker product."""
    flat, is_valid = np.zeros((1,) * per_axis[0].ndim, int), np.ones((1,) * per_axis[0].ndim, bool)
    for coordinates, size in zip(per_axis, sizes, strict=True):
        ones = np.ones_like(coordinates)
        flat = np.kron(flat * size, ones) + np.kron(np.ones_like(flat), coordinates)
        is_valid = np.kron(is_valid, (coordinates >= 0) & (coordinates < size))
    return np.where(is_valid, flat, OUT_OF_BOUNDS)


def list_tilings(geometry: ConvGeometry) -> list[WinogradND]:
    """Return im2col, and each tile size whose rounding error is within the limit."""
    tilings = [WinogradND(geometry, 1)]
    for tile_size in range(2, MAX_PRODUCT_COUNT):
        tiling = WinogradND(geometry, tile_size)
        if max(tiling.tap_counts) == 1 or max(tiling.product_counts) > MAX_PRODUCT_COUNT:
            break
        if tiling.rounding_error <= MAX_ROUNDING_ERROR:
            tilings.append(tiling)
            if len(geometry.kernel) > 1 and min(tiling.product_counts) > 1:
                tilings.append(replace(tiling, is_separable=True))
    return tilings


def select_nd_candidates(geometry: ConvGeometry, batch: int = 1) -> list[WinogradND]:
    """Return the two cheapest tile sizes, plus separable and im2col variants if they apply."""
    im2col, *tilings = list_tilings(geometry)
    candidates = [
        tiling
        for tiling in tilings
        if not tiling.is_separable and tiling.estimate_cost(batch) < 1.15 * geometry.multiply_adds
    ]
    candidates = sorted(candidates, key=lambda tiling: tiling.estimate_cost(batch))[:2]
    if candidates and (separable := replace(candidates[0], is_separable=True)) in tilings:
        candidates.append(separable)
    # onnxruntime parallelizes a Conv over rows, and a 1-D Conv has only one row.
    is_one_row = math.prod(geometry.output_size[:-1]) == 1 and geometry.output_size[-1] > 1
    return candidates + [im2col] * is_one_row
