"""Assign the final, deterministic names of a model's nodes and values."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version

import onnx_ir as ir

from cnnx.graphs.equal_axes import unify_output_axes
from cnnx.graphs.origins import store_origins
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.shape_inference import is_anonymous_dim
from cnnx.graphs.values import get_dims, get_subgraphs
from cnnx.passes.weights.storage import store_weights

_BATCH = "batch"
_INFERRED_SYMBOL = re.compile(r"unk__\d+")  # ONNX's shape inference generates these.


class _NameAllocator:
    """Allocate unique names: `stem`, then `stem_1`, `stem_2`, ..."""

    def __init__(self, reserved: Sequence[str] = ()):
        self._used = set(reserved)
        self._counts: Counter[str] = Counter()

    def allocate_name(self, stem: str) -> str:
        name = stem
        while name in self._used:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._used.add(name)
        return name


def finalize_model(
    model: ir.Model, output_names: Sequence[str], metadata: Mapping[str, str]
) -> None:
    """Prepare `model` for serialization. Narrow and shared weights are then no longer constants."""
    unify_output_axes(model)
    store_weights(model)
    assign_names(model, output_names, metadata)


def assign_names(model: ir.Model, output_names: Sequence[str], metadata: Mapping[str, str]) -> None:
    """Name nodes `layer/Op`, and values after their nodes."""
    graph = model.graph
    model.producer_name, model.producer_version = "cnnx", version("cnnx")
    model.metadata_props.update(metadata)
    graph.name = "main"
    names = dict(zip(graph.outputs, output_names, strict=True))
    names.update((value, str(value.name)) for value in graph.inputs)
    nodes, values = _NameAllocator(), _NameAllocator(list(names.values()))
    for node in graph.all_nodes():
        layers = get_layers(node) or ["model"]
        node.name = nodes.allocate_name(f"{layers[0]}/{node.op_type}")
        node.doc_string = "layers: " + ", ".join(layers) if len(layers) > 1 else None
        for index, value in enumerate(node.inputs):
            if value is not None and value.is_initializer() and value not in names:
                names[value] = values.allocate_name(f"{node.name}/input{index}")
        body_inputs = (value for body in get_subgraphs(node) for value in body.inputs)
        for value in (*body_inputs, *node.outputs):
            if value not in names:
                names[value] = values.allocate_name(node.name)
    axis_names = _name_interface_axes(graph, names)
    for subgraph in model.graphs():
        weights = sorted(subgraph.initializers.values(), key=names.__getitem__)
        subgraph.initializers.clear()
        for value in (*subgraph.inputs, *weights, *(y for node in subgraph for y in node.outputs)):
            value.name = names[value]
            value.metadata_props.clear()
            _name_dimensions(value, axis_names, is_output=value in graph.outputs)
        for value in weights:
            subgraph.register_initializer(value)
    store_origins(model)


def _name_interface_axes(graph: ir.Graph, names: Mapping[ir.Value, str]) -> dict[str, str]:
    """Map each generated symbol of an output to a name, after the first axis that has it."""
    dims = {value: get_dims(value) or () for value in (*graph.inputs, *graph.outputs)}
    symbols = {dim for value in graph.outputs for dim in dims[value] if isinstance(dim, str)}
    allocator = _NameAllocator([str(dim) for shape in dims.values() for dim in shape])
    has_batch = any(_BATCH in shape for shape in dims.values())
    axis_names: dict[str, str] = {}
    for value, shape in dims.items():
        for axis, dim in enumerate(shape):
            if not isinstance(dim, str) or not dim or dim not in symbols or dim in axis_names:
                continue
            is_batch = not has_batch and axis == 0 and len(shape) > 1 and value.is_graph_input()
            if is_anonymous_dim(dim) or (is_batch and _INFERRED_SYMBOL.fullmatch(dim)):
                has_batch |= is_batch
                stem = _BATCH if is_batch else f"{names[value]}_dim{axis}"
                axis_names[dim] = allocator.allocate_name(stem)
    return axis_names


def _name_dimensions(value: ir.Value, axis_names: Mapping[str, str], is_output: bool) -> None:
    shape = get_dims(value) or ()
    dims: list[int | str | None] = [axis_names.get(str(dim), dim) for dim in shape]
    for axis, dim in enumerate(shape):
        if is_anonymous_dim(dim) and dim not in axis_names:
            dims[axis] = f"{value.name}_dim{axis}" if is_output else None
    if tuple(dims) != shape:
        value.shape = ir.Shape(dims)
