"""Select a TFLite file's subgraph, inputs and outputs."""

from dataclasses import dataclass
from typing import Any

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.io_names import deduplicate_names
from cnnx.sources.load_options import LoadOptions, make_unknown_name_error, select_signature
from cnnx.sources.tflite.flatbuffer_model import TfliteModel


@dataclass(frozen=True)
class TfliteSignature:
    subgraph_index: int
    inputs: dict[str, int]
    outputs: dict[str, int]
    notes: list[str]


def resolve_signature(model: TfliteModel, options: LoadOptions) -> TfliteSignature:
    signatures = {_decode_name(s.signatureKey): s for s in model.raw.signatureDefs or ()}
    summaries = {
        key: f"{_format_names(entry.inputs)} -> {_format_names(entry.outputs)}"
        for key, entry in signatures.items()
        if entry.inputs and entry.outputs
    }
    key, notes = select_signature(summaries, options)
    signature = signatures[key] if key is not None else None
    index = signature.subgraphIndex if signature else 0
    graph, overrides = model.subgraphs[index], options.overrides
    entries = [*signature.inputs, *signature.outputs] if signature else []
    keys = {entry.tensorIndex: _decode_name(entry.name) for entry in entries}
    labels = [tensor.name.removesuffix(":0") for tensor in graph.tensors]
    indices = {label: i for i, label in enumerate(labels) if not graph.tensors[i].is_constant}
    indices |= {name: i for i, name in keys.items()}

    def assign_names(tensors: list[int]) -> dict[str, int]:
        names = deduplicate_names(keys.get(i, labels[i].replace(":", "_")) for i in tensors)
        return dict(zip(names, tensors, strict=True))

    outputs = {name: _find_tensor(name, indices) for name in overrides.outputs}
    outputs = outputs or assign_names(graph.outputs)
    inputs = {name: _find_tensor(name, indices) for name in overrides.inputs}
    operators = graph.find_operators(inputs.values(), outputs.values(), omits_unread_writes=True)
    used = {*outputs.values(), *(i for operator in operators for i in operator.inputs)}
    if unused := [name for name, i in inputs.items() if i not in used]:
        raise CnnxError(
            f"The outputs do not depend on {', '.join(unused)}. "
            f"Check {format_option('inputs')} and {format_option('outputs')}."
        )
    required = used if overrides.inputs or overrides.outputs else graph.inputs
    retained = [i for i in graph.inputs if i in required and i not in inputs.values()]
    return TfliteSignature(index, inputs | assign_names(retained), outputs, notes)


def _find_tensor(name: str, indices: dict[str, int]) -> int:
    """Return the index of the tensor `name`, or else of the last tensor of the layer `name`."""
    layer_indices = [index for label, index in indices.items() if f"/{name}/" in f"/{label}/"]
    if not layer_indices:
        raise make_unknown_name_error(name, indices, "tensor")
    return indices.get(name, max(layer_indices))


def _format_names(entries: list[Any]) -> str:
    return ", ".join(_decode_name(entry.name) for entry in entries)


def _decode_name(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")
