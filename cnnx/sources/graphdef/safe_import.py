"""Import graph nodes into TensorFlow, without running an op that was not checked.

Importing can execute ops: shape inference runs the stateless ops that compute a constant shape.
"""

from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from cnnx.sources.graphdef.graph import Graph, GraphNode, TensorRef, make_placeholder
from cnnx.sources.graphdef.safety import is_allowed_with_callees
from cnnx.sources.kernel_substitution import Substitutions, substitute_kernels


def import_nodes(
    graph: Graph,
    names: Iterable[str],
    versions: Any,
    checked_names: Collection[str] = (),
    substitutions: Substitutions | None = None,
) -> tf.Graph:
    """Import `names` and their ancestors.

    A node outside `checked_names` that the import could run, and whose op is not allowed, is
    replaced by placeholders of its output types. If `substitutions` is a set, faulty kernels are
    substituted, and recorded in it.
    """
    names = list(names)
    unchecked_names = graph.find_ancestors(names).difference(checked_names)
    unsafe_nodes = [graph[name] for name in sorted(unchecked_names) if _needs_stub(graph, name)]
    if unsafe_nodes:
        stubs = (stub for node in unsafe_nodes for stub in _create_stub(graph, node))
        graph = graph.replace_nodes(stubs)
    imported_names = graph.find_ancestors(names)
    functions = sorted(graph.find_callees(imported_names))
    proto = tf.compat.v1.GraphDef(versions=versions)
    proto.node.extend(node.to_proto() for node in graph if node.name in imported_names)
    proto.library.function.extend(graph.library[name] for name in functions)
    for function in proto.library.function:
        for node in function.node_def:
            node.device = ""
    if substitutions is not None:
        substitutions |= substitute_kernels(proto.node, proto.library)
    with tf.Graph().as_default() as result:
        tf.graph_util.import_graph_def(proto, name="")
    return result


def get_saved_shape(node: GraphNode, port: int) -> tf.TensorShape:
    shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else []
    return tf.TensorShape(shapes[port] if port < len(shapes) else None)


def _needs_stub(graph: Graph, name: str) -> bool:
    """Exempt stateful ops: shape inference never runs them, and needs queue and iterator shapes."""
    definition = op_def_registry.get(graph[name].op)
    is_exempt = definition and definition.is_stateful and not graph.find_callees([name])
    return not is_exempt and not is_allowed_with_callees(graph, name)


def _create_stub(graph: Graph, node: GraphNode) -> list[GraphNode]:
    dtypes = _get_output_dtypes(graph, node)
    if not dtypes:
        return [GraphNode(node.name, "NoOp", (), (), {})]
    specs = [tf.TensorSpec(get_saved_shape(node, port), dtype) for port, dtype in enumerate(dtypes)]
    placeholders = [make_placeholder(f"{node.name}/cnnx_stub_{i}", s) for i, s in enumerate(specs)]
    inputs = tuple(TensorRef(stub.name) for stub in placeholders)
    attributes = {"T": tf.compat.v1.AttrValue(list={"type": dtypes})}
    return [*placeholders, GraphNode(node.name, "IdentityN", inputs, (), attributes)]


def _get_output_dtypes(graph: Graph, node: GraphNode) -> list[int]:
    definition = op_def_registry.get(node.op)
    if definition is None and node.op not in graph.library:
        raise ValueError(f"node {node.name!r} is a {node.op}, which TensorFlow does not have")
    definition = definition or graph.library[node.op].signature
    attributes = {formal.name: formal.default_value for formal in definition.attr} | {**node.attr}
    dtypes: list[int] = []
    for output in definition.output_arg:
        if output.type_list_attr:
            dtypes += attributes[output.type_list_attr].list.type
        else:
            count = attributes[output.number_attr].i if output.number_attr else 1
            dtypes += [output.type or attributes[output.type_attr].type] * count
    return dtypes
