"""Find and order the accesses to the variables that a saved graph assigns at inference."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.graphdef.control_flow import ControlFlowAnalysis
from cnnx.sources.graphdef.graph import FORWARDING_OPS, Graph, GraphNode, TensorRef
from cnnx.sources.variables import BRANCH_OPS, LOOP_OPS, is_variable_write


def find_state_accesses(
    graph: Graph, roots: Sequence[str], fetched: Sequence[str], fed: Collection[TensorRef]
) -> list[str]:
    """Return, in execution order, the accesses to the assigned variables that `fetched` needs.

    Running `roots` runs the writes. A write to any other variable is training residue, and may
    depend on inputs such as labels.
    """
    order = _sort_executed_nodes(graph, [*roots, *fetched], fed)
    writes = {node.name: xs for node in order if (xs := _find_written_variables(graph, node))}
    if not writes:
        return []
    # The importer rejects a write in a TensorFlow 1 loop or branch, unless it never runs.
    get_context = ControlFlowAnalysis(graph).get_node_context
    writes = {name: xs for name, xs in writes.items() if not get_context(graph[name])}
    live: list[str] = []
    while True:
        needed = graph.find_ancestors([*fetched, *live], fed, follow_controls=False)
        if (extended := [name for name, written in writes.items() if written & needed]) == live:
            break
        live = extended
    variables = {variable for name in live for variable in writes[name]}
    accesses = [
        node for node in order if node.name in needed and _is_access(graph, node, variables)
    ]
    for node in accesses:
        if get_context(node):
            raise make_state_error(node)
    return [node.name for node in accesses]


def make_state_error(node: GraphNode) -> CnnxError:
    return CnnxError(
        f"Node {node.name!r} ({node.op}) accesses a variable that changes at inference. In a "
        "TensorFlow 1 graph, only assignments outside loops and branches can become state. "
        "No file was written.\n"
        f"If a flag enables training, set it to false with {format_option('set')}."
    )


def find_function_accesses(body: Graph, roots: Iterable[str]) -> list[str]:
    """Return, in execution order, all accesses to the arguments that a function assigns."""
    order = _sort_executed_nodes(body, roots, ())
    variables = {variable for node in order for variable in _find_written_variables(body, node)}
    return [node.name for node in order if _is_access(body, node, variables)]


def find_variable(graph: Graph, handle: TensorRef) -> str:
    return graph.find_origin(handle, FORWARDING_OPS).node


def _is_access(graph: Graph, node: GraphNode, variables: set[str]) -> bool:
    if node.op in ("IdentityN", *FORWARDING_OPS):
        return False
    return bool(variables) and any(find_variable(graph, t) in variables for t in node.inputs)


def _find_written_variables(graph: Graph, node: GraphNode) -> set[str]:
    """Return the variables, or the arguments of `graph`, that `node` or its functions assign."""
    handles = list(node.inputs[:1]) if is_variable_write(node.op) else []
    has_functions = node.op in (*BRANCH_OPS, *LOOP_OPS)
    if has_functions and any(map(is_variable_write, _iterate_op_types(graph, node))):
        for name in node.iterate_function_names():
            body, arguments, _ = Graph.from_function(name, graph.library, node.name)
            written = {
                variable for inner in body for variable in _find_written_variables(body, inner)
            }
            pairs = zip(arguments, node.inputs[node.op in BRANCH_OPS :], strict=True)
            handles += [handle for argument, handle in pairs if argument.node in written]
    return {find_variable(graph, handle) for handle in handles}


def _iterate_op_types(graph: Graph, caller: GraphNode) -> Iterator[str]:
    for name in graph.find_callees([caller.name]):
        yield from (node.op for node in graph.library[name].node_def)


def _sort_executed_nodes(
    graph: Graph, roots: Iterable[str], fed: Collection[TensorRef]
) -> list[GraphNode]:
    """Sort depth first, and visit control inputs first.

    An inlined call keeps its control inputs on its last node, yet they precede its whole body.
    """
    order, visited = [], set()
    pending = [(name, False) for name in reversed(list(roots))]
    while pending:
        name, is_expanded = pending.pop()
        node = graph[name]
        if is_expanded:
            order.append(node)
        elif name not in visited:
            visited.add(name)
            names = [*node.control_inputs, *(t.node for t in node.inputs if t not in fed)]
            pending += [(name, True), *((other, False) for other in reversed(names))]
    return order
