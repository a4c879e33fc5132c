"""Reject graph nodes whose ops are not in the allow-list, before any op runs.

Only the nodes that cnnx runs are checked: the ancestors of the outputs and of the restore op.
"""

from collections.abc import Iterator

from tensorflow.python.framework import op_def_registry

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.allowed_ops import ALLOWED_OPS
from cnnx.sources.graphdef.graph import IDENTITY_OPS, Graph, GraphNode, TensorRef

_RESTORE_OPS = ("Restore", "RestoreV2", "RestoreSlice")


def reject_unknown_ops(graph: Graph, names: set[str]) -> None:
    for path, node in _iterate_nodes(graph, names):
        if op_def_registry.get(node.op) is None and node.op not in graph.library:
            raise CnnxError(
                f"Node {path!r} is a {node.op}, a custom or contrib op that TensorFlow does not "
                f"have. Exclude it with {format_option('inputs')} or {format_option('outputs')}."
            )


def reject_unsafe_ops(graph: Graph, names: set[str], path_tensor: TensorRef | None = None) -> None:
    """Check the nodes in `names`, and all nodes of the functions that they call.

    A restore op is allowed if its file name is `path_tensor`, which cnnx feeds.
    """
    for path, node in _iterate_nodes(graph, names):
        is_restore = node.op in _RESTORE_OPS and node.inputs
        if is_restore and path_tensor and _is_alias(graph, node.inputs[0], path_tensor):
            continue
        if not is_allowed(graph, node):
            raise CnnxError(
                f"The model was not loaded: its node {path!r} ({node.op}) may access files or "
                "call Python, and loading a model runs no code from it.\n"
                f"Exclude the node with {format_option('inputs')} or {format_option('outputs')}, "
                f"or pass {format_option('trust', True)} if you trust the model."
            )


def is_allowed(graph: Graph, node: GraphNode) -> bool:
    """Check `node` itself, but not the bodies of the functions that it calls."""
    # A function attribute could otherwise name a primitive op.
    if any(name not in graph.library for name in node.iterate_function_names()):
        return False
    if node.op == "PrintV2":
        stream = node.attr["output_stream"].s if "output_stream" in node.attr else b"stderr"
        return stream in (b"stderr", b"stdout")
    is_call = node.op in graph.library and op_def_registry.get(node.op) is None
    return node.op in ALLOWED_OPS or is_call


def is_allowed_with_callees(graph: Graph, name: str) -> bool:
    return all(is_allowed(graph, node) for _, node in _iterate_nodes(graph, {name}))


def _is_alias(graph: Graph, tensor: TensorRef, fed_tensor: TensorRef) -> bool:
    chain = graph.find_ancestors([tensor.node], [fed_tensor], follow_controls=False)
    chain.discard(fed_tensor.node)
    is_identity_chain = all(graph[name].op in (*IDENTITY_OPS, "IdentityN") for name in chain)
    has_same_origin = graph.find_origin(tensor) == graph.find_origin(fed_tensor)
    return tensor == fed_tensor or (is_identity_chain and has_same_origin)


def _iterate_nodes(graph: Graph, names: set[str]) -> Iterator[tuple[str, GraphNode]]:
    yield from ((name, graph[name]) for name in sorted(names))
    for function in sorted(graph.find_callees(names)):
        for node in graph.list_function_nodes(function):
            yield f"{function}/{node.name}", node
