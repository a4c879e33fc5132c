"""The graph on which the rounding error is measured."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from cnnx.graphs.provenance import get_node_layer
from cnnx.graphs.rewrite_error import load_rewrite_error
from cnnx.graphs.subgraph import Subgraph
from cnnx.tensor_spec import Arrays
from cnnx.verification.reference_graph import ReferenceGraph
from cnnx.verification.tolerance.comparator import Comparator
from cnnx.verification.tolerance.rounding_model import NoiseModel

_MAX_REWRITE_NOISE = 1e-5
# The declared error is a bound, and `MAX_ERROR_RATIO` multiplies it again.
_DECLARED_ERROR_FRACTION = 1 / 4


@dataclass(frozen=True)
class Baseline:
    """The source's unoptimized translation or, if there is none, the file itself."""

    graph: ReferenceGraph
    tensors: Mapping[str, ir.Value]  # The value in `graph` for each tensor name of the source.
    noise_model: NoiseModel
    seed: int

    def create_comparator(self, feeds: list[Arrays], subgraph: Subgraph) -> Comparator:
        graph = self.graph.select_subgraph(subgraph)
        return Comparator(graph, feeds, self.seed, self.noise_model)


def create_noise_model(file: ir.Model, baseline: ir.Model) -> NoiseModel:
    """Allow an extra relative error at each `baseline` node whose layer `file` has rewritten.

    A file must not set its own tolerance, so its declared error is capped, and limited to Convs.
    """
    layers, declared = load_rewrite_error(file)
    noise = _DECLARED_ERROR_FRACTION * min(declared, _MAX_REWRITE_NOISE)
    nodes = (n for n in baseline.graph if n.op_type == "Conv" and get_node_layer(n) in layers)
    return NoiseModel(dict.fromkeys(nodes, noise))
