"""Enumerate the candidate Winograd algorithms for each Conv geometry."""

import onnx_ir as ir

from cnnx.passes.winograd.rewrite import ConvAlgorithm, count_geometries
from cnnx.passes.winograd.single_axis import select_1d_candidates
from cnnx.passes.winograd.tiling import ConvGeometry, select_nd_candidates

type SearchSpace = dict[ConvGeometry, list[ConvAlgorithm]]


def enumerate_algorithms(model: ir.Model, batch: int) -> SearchSpace:
    """Return the candidates by geometry, in descending order of total multiply-adds."""
    counts = count_geometries(model)
    space: SearchSpace = {}
    for g in sorted(counts, key=lambda g: -g.multiply_adds * counts[g]):
        space[g] = [*select_nd_candidates(g, batch), *select_1d_candidates(g, batch)]
    return {geometry: algorithms for geometry, algorithms in space.items() if algorithms}
