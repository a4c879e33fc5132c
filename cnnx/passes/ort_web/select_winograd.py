"""Select a Winograd tiling for each Conv by a cost model of the WebAssembly kernels.

The unit of cost is one multiply-add of a large matrix product, as measured in Chromium.
"""

import math

import onnx_ir as ir

from cnnx.passes.winograd.rewrite import count_geometries, rewrite_convs
from cnnx.passes.winograd.tiling import ConvGeometry, WinogradND, list_tilings

_COPY_COST = 3  # For each element that an op reads and writes.
_TRANSPOSE_COST = 7
_UNFOLD_COST = 4  # For each element of a direct Conv's patch matrix.
_ROW_BLOCK_SIZE, _COLUMN_BLOCK_SIZE = 4, 16
# Loading holds several copies of the transformed kernels, in an address space of 4 GiB.
_MAX_WEIGHT_ELEMENTS = 96 << 20


def _round_up(count: int, block_size: int) -> int:
    return -(-count // block_size) * block_size


def _estimate_product(rows: int, depth: int, columns: int, is_prepacked: bool = False) -> float:
    arithmetic = _round_up(rows, _ROW_BLOCK_SIZE) * depth * _round_up(columns, _COLUMN_BLOCK_SIZE)
    packing = depth * columns * (1 if is_prepacked else 2)
    return arithmetic + _COPY_COST * (packing + rows * columns)


def estimate_direct_cost(g: ConvGeometry) -> float:
    depth, pixels = g.channel_count * math.prod(g.kernel), math.prod(g.output_size)
    is_unfolded = max(*g.kernel, *g.strides) > 1
    return (
        _estimate_product(g.filter_count, depth, pixels)
        + is_unfolded * _UNFOLD_COST * depth * pixels
    )


def estimate_tiled_cost(tiling: WinogradND) -> float:
    g, tiles = tiling.geometry, tiling.tile_count
    products, outputs = math.prod(tiling.product_counts), math.prod(tiling.tile_shape)
    channels, filters = g.channel_count * math.prod(tiling.phase_counts), g.filter_count
    cost = products * _estimate_product(tiles, channels, filters, tiling.has_large_weights)
    cost += _COPY_COST * tiles * (products * channels + 2 * outputs * filters)
    cost += _COPY_COST * _COLUMN_BLOCK_SIZE * tiles * products * math.prod(tiling.phase_counts)
    cost += _TRANSPOSE_COST * math.prod(g.input_size) * g.channel_count
    cost += _TRANSPOSE_COST * math.prod(g.output_size) * filters
    if products == 1:
        return cost
    if tiling.has_large_weights:
        cost += _COPY_COST * tiles * products * (channels + filters)
    steps = [(products, outputs)]
    if tiling.is_separable:
        steps = list(zip(tiling.product_counts, tiling.tile_shape, strict=True))
    remaining = products
    for size, tile_size in steps:
        cost += products // size * _estimate_product(size, size, tiles * channels)
        cost += remaining // size * _estimate_product(tile_size, size, tiles * filters)
        remaining = remaining // size * tile_size
    return cost


def select_winograd(model: ir.Model) -> int:
    counts = count_geometries(model)
    tilings = [min(list_tilings(geometry), key=estimate_tiled_cost) for geometry in counts]
    plan, element_count = {}, 0
    # The layers with the most tiles gain the most per added weight.
    for tiling in sorted(tilings, key=lambda tiling: -tiling.tile_count):
        g = tiling.geometry
        size = counts[g] * math.prod((*tiling.product_counts, *tiling.phase_counts))
        size *= g.channel_count * g.filter_count
        is_faster = estimate_tiled_cost(tiling) < estimate_direct_cost(g)
        if is_faster and element_count + size <= _MAX_WEIGHT_ELEMENTS:
            plan[g], element_count = tiling, element_count + size
    return rewrite_convs(model, plan)
