"""Use an ONNX graph as the source model of a verification."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.provenance import get_node_layer
from cnnx.graphs.subgraph import to_declared_dtype
from cnnx.source_protocol import LayerActivation
from cnnx.tensor_spec import Arrays
from cnnx.verification.io_matching import get_io_specs
from cnnx.verification.reference_graph import Hook, ReferenceGraph

type _Feeds = Mapping[str, np.ndarray]


class GraphSource:
    """Runs `graph` in float64 in the reference executor, and casts results to declared dtypes."""

    def __init__(self, graph: ReferenceGraph):
        self._graph = graph
        self.inputs, self.outputs = get_io_specs(graph.model)
        self.tensors = {str(v.name): v for node in graph.model.graph for v in node.outputs}

    def run(self, feeds: _Feeds, hook: Hook | None = None) -> Arrays:
        results = self._graph.run(dict(feeds), hook=hook)
        return {spec.name: results[spec.name].astype(spec.dtype) for spec in self.outputs}

    def capture_activations(self, feeds: _Feeds) -> tuple[Arrays, list[LayerActivation]]:
        graph, dependencies, activations = (
            self._graph.model.graph,
            self._graph.schedule.dependencies,
            [],
        )
        non_constants = {value for value in graph.inputs if not value.is_initializer()}

        def record_outputs(
            node: ir.Node, inputs: list[Any], compute: Callable[..., Any]
        ) -> list[Any]:
            outputs = compute(inputs)
            if node.graph is graph and non_constants.intersection(dependencies[node]):
                non_constants.update(node.outputs)
                for value, y in zip(node.outputs, outputs, strict=False):
                    if value.name and isinstance(y, np.ndarray) and y.dtype.kind == "f":
                        stored = to_declared_dtype(value, y)
                        array = stored if stored.itemsize >= 4 else y.astype("float32")
                        activations.append(LayerActivation(get_node_layer(node), value.name, array))
            return outputs

        return self.run(feeds, record_outputs), activations
