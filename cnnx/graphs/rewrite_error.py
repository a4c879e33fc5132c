"""Record the layers in which a rewrite adds rounding error, and how much."""

import json
import math
from collections.abc import Iterable

import onnx_ir as ir

from cnnx.graphs.provenance import get_node_layer
from cnnx.metadata_keys import REWRITE_NOISE_KEY, REWRITTEN_LAYERS_KEY


def record_rewrite_error(model: ir.Model, layers: Iterable[str], error: float) -> None:
    """Add `layers`, whose relative error is at most `error`, to those that `model` lists."""
    known_layers, known_error = load_rewrite_error(model)
    if all_layers := sorted({*known_layers, *layers}):
        model.metadata_props[REWRITTEN_LAYERS_KEY] = json.dumps(all_layers)
        model.metadata_props[REWRITE_NOISE_KEY] = f"{max(error, known_error):.2e}"


def load_rewrite_error(model: ir.Model) -> tuple[set[str], float]:
    """Return the layers and their relative error. Invalid metadata declares no error."""
    metadata = model.metadata_props
    try:
        if not 0 < (error := float(metadata.get(REWRITE_NOISE_KEY, 0))) < math.inf:
            return set(), 0
        if REWRITTEN_LAYERS_KEY in metadata:
            return set(json.loads(metadata[REWRITTEN_LAYERS_KEY])), error
    except ValueError, TypeError:
        return set(), 0
    # Format version 1 lists no layers. Its only such rewrite turned a Conv into a MatMul.
    return {get_node_layer(n) for n in model.graph.all_nodes() if n.op_type == "MatMul"}, error
