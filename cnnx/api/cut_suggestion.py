"""Complete an `UnsupportedOpsError` with a command that is known to translate."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from cnnx.errors import CnnxError, UnsupportedOpsError
from cnnx.sources.load_options import LoadOptions

if TYPE_CHECKING:
    from cnnx.sources.traced_source import TracedSource


def add_cut_suggestion(
    error: UnsupportedOpsError, options: LoadOptions, load: Callable[[LoadOptions], TracedSource]
) -> UnsupportedOpsError:
    """Suggest the first of `error.candidates` that loads, translates and keeps all weights."""
    from cnnx.translate import translate_source  # It imports TensorFlow.
    from cnnx.translate.subgraph_suggestion import count_weighted_nodes

    for cut, weighted_node_count in error.candidates:
        shapes = options.overrides.shapes
        shapes = {name: shapes[name] for name in shapes if name in cut.get("inputs", shapes)}
        cut_options = options.replace_overrides(shapes=shapes, **cut)
        try:
            graph = translate_source(load(cut_options)).model.graph
        except CnnxError:
            continue
        if count_weighted_nodes(graph) == weighted_node_count:
            command = cut_options.format_command()
            return UnsupportedOpsError(error.layers_by_op, error.reasons, cut, command)
    return error
