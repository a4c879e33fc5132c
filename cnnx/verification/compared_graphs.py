"""Prepare the file, its baseline and its source for a comparison."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from cnnx.source_protocol import TENSOR_MAP_KEY, Source
from cnnx.tensor_spec import TensorSpec
from cnnx.verification.io_matching import get_io_specs, match_specs
from cnnx.verification.onnx_source import GraphSource
from cnnx.verification.reference_graph import GraphUnderTest, ReferenceGraph
from cnnx.verification.request import Request
from cnnx.verification.tolerance.baseline import Baseline, create_noise_model


@dataclass(frozen=True)
class ComparedGraphs:
    """Inputs and outputs have the source's names and order."""

    source: Source | None
    file: GraphUnderTest
    original: GraphUnderTest  # The graph of `baseline`, which is `file` if there is no other.
    baseline: Baseline
    inputs: tuple[TensorSpec, ...]  # The shapes that both the source and the file admit.

    @classmethod
    def from_request(cls, model: ir.Model, request: Request) -> ComparedGraphs:
        mode, source, tensors = request.mode, request.source, {}
        file = graph = _create_reference(model, has_stale_shapes=not mode.is_cnnx_output)
        if request.baseline is not None:
            graph = _create_reference(request.baseline, has_stale_shapes=mode.has_onnx_source)
            tensors = request.baseline.graph.meta.get(TENSOR_MAP_KEY, {})
        if mode.has_onnx_source:
            source = GraphSource(graph)
            tensors = source.tensors
        baseline = Baseline(graph, tensors, create_noise_model(model, graph.model), request.seed)
        file_inputs, file_outputs = get_io_specs(model)
        source_inputs = source.inputs if source else file_inputs
        inputs = match_specs(source_inputs, file_inputs, "input")
        outputs = match_specs(source.outputs if source else file_outputs, file_outputs, "output")
        tested = original = GraphUnderTest(file, inputs, outputs)
        if graph is not file:
            original = GraphUnderTest(graph, {k: k for k in inputs}, {k: k for k in outputs})
        by_name = {spec.name: spec for spec in file_inputs}
        specs = intersect_specs([(spec, by_name[inputs[spec.name]]) for spec in source_inputs])
        return cls(source, tested, original, baseline, specs)

    @property
    def has_baseline(self) -> bool:
        return self.original is not self.file

    @property
    def graphs(self) -> list[GraphUnderTest]:
        return [self.original, self.file] if self.has_baseline else [self.file]


def intersect_specs(pairs: list[tuple[TensorSpec, TensorSpec]]) -> tuple[TensorSpec, ...]:
    """Give one name to the axes that either side names equally, or one size if either has it."""
    axes = [
        (index, axis, dims)
        for index, (spec, other) in enumerate(pairs)
        for axis, dims in enumerate(
            zip(spec.shape or (), other.shape or spec.shape or (), strict=False)
        )
    ]
    labels: dict[tuple[int, int], int | str] = {}
    for index, axis, dims in axes:
        default = dims[0] if dims[0] != "?" else f"{pairs[index][0].name}_dim{axis}"
        labels[index, axis] = next((dim for dim in dims if isinstance(dim, int)), default)
    for side in (0, 1):
        first_axes: dict[str, tuple[int, int]] = {}
        for index, axis, dims in axes:
            if isinstance(name := dims[side], str) and name != "?":
                pair = labels[first_axes.setdefault(name, (index, axis))], labels[index, axis]
                kept, merged = sorted(pair, key=lambda label: isinstance(label, str))
                if isinstance(merged, str):
                    labels = {key: kept if x == merged else x for key, x in labels.items()}
    return tuple(
        replace(
            spec, shape=spec.shape and tuple(labels[index, axis] for axis in range(len(spec.shape)))
        )
        for index, (spec, _) in enumerate(pairs)
    )


def _create_reference(model: ir.Model, has_stale_shapes: bool) -> ReferenceGraph:
    """Clear the intermediate shapes of other exporters: stale ones would reject subgraph feeds."""
    for node in model.graph if has_stale_shapes else ():
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    return ReferenceGraph(model)
