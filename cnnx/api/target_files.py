"""Convert between a model with intact layers and the form in which a target's file stores it."""

from collections.abc import Callable

import onnx_ir as ir

from cnnx.data.processing_record import ProcessingRecord
from cnnx.graphs.direct_graph import restore_direct_graph, store_direct_graph
from cnnx.metadata_keys import DIRECT_GRAPH_KEY
from cnnx.processing.assembly import add_processing, extract_network
from cnnx.targets import Target


def finalize_for_target(
    model: ir.Model, target: Target, finalize: Callable[[ir.Model], None]
) -> ir.Model:
    """Return the expansion of `model` after `finalize`, with `model` in its metadata."""
    finalize(expanded := target.expand_layers(model))
    if expanded is not model:
        finalize(model)
        store_direct_graph(expanded, model)
    return expanded


def undo_expansion(model: ir.Model) -> ir.Model:
    """Return a file's `model` with intact layers. Verify any result against `model` itself."""
    if DIRECT_GRAPH_KEY not in model.metadata_props:
        return model
    record = ProcessingRecord.from_metadata(model.metadata_props)
    return add_processing(restore_direct_graph(extract_network(model.clone(), record)), record)
