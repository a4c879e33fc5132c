"""Complete a TensorFlow 2 SavedModel's graph with what only its object graph describes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2
from tensorflow.python.saved_model import nested_structure_coder

from cnnx.errors import CnnxError, summarize_error
from cnnx.sources.graphdef.graph import Graph, TensorRef
from cnnx.sources.graphdef.io_resolution import GraphSignature
from cnnx.sources.io_names import deduplicate_names, flatten_with_names

CALL_KEY = "__call__"
_CALL_NODE = "StatefulPartitionedCall_1000"  # Names of this form are stripped from layer names.


def redirect_restored_copies(meta: Any) -> None:
    """Make the restore op assign the variables that the functions read.

    `tf.saved_model.save` gives the restore op of a Keras 3 model a copy of each variable instead.
    """
    nodes = {node.name: node for node in meta.graph_def.node}
    if (restore := nodes.get(TensorRef.parse(meta.saver_def.restore_op_name).node)) is None:
        return
    for node in nodes.values():
        read = nodes.get(node.input[1]) if node.op == "AssignVariableOp" else None
        if read is not None and read.op == "ReadVariableOp" and read.input[0] not in restore.input:
            restore.input[:] = [read.input[0] if x == node.input[0] else x for x in restore.input]


class SavedFunctions:
    """The inference traces of the root object and of its methods, keyed like signatures."""

    def __init__(self, meta: Any, checkpoint_prefix: Path | None):
        self._meta, self._objects, self._prefix = meta, meta.object_graph_def, checkpoint_prefix
        traces = list(self._iterate_traces())
        keys = deduplicate_names(key for key, _ in traces)
        self._names = dict(zip(keys, (name for _, name in traces), strict=True))

    def format_labels(self) -> dict[str, str]:
        return {
            key: ", ".join(f"{x.name} {x.shape}" for x in self._list_input_specs(name))
            for key, name in self._names.items()
        }

    def add_call(self, key: str) -> GraphSignature:
        """Add placeholders and a call of the function `key` to the graph."""
        name, graph_def = self._names[key], self._meta.graph_def
        inputs = {}
        for spec in self._list_input_specs(name):
            node = graph_def.node.add(name=f"{_CALL_NODE}_{spec.name}", op="Placeholder")
            node.attr["dtype"].type = spec.dtype.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(spec.shape.as_proto())
            inputs[spec.name] = TensorRef(node.name)
        arguments = [*map(str, inputs.values()), *self._list_captures(name)]
        definition = self._get_definition(name)
        call = graph_def.node.add(name=_CALL_NODE, op="StatefulPartitionedCall", input=arguments)
        call.attr["f"].func.name = name
        call.attr["Tin"].list.type.extend(x.type for x in definition.input_arg)
        call.attr["Tout"].list.type.extend(x.type for x in definition.output_arg)
        results = _decode_structure(self._objects.concrete_functions[name].output_signature)
        ports = {id(leaf): port for port, leaf in enumerate(_list_specs(results))}
        outputs = {
            output: TensorRef(_CALL_NODE, ports[id(leaf)])
            for output, leaf in flatten_with_names(results, "output")
            if id(leaf) in ports
        }
        return GraphSignature(inputs, outputs)

    def _iterate_traces(self) -> Iterator[tuple[str, str]]:
        root = self._objects.nodes[0]
        for key, index in [(CALL_KEY, 0), *((c.local_name, c.node_id) for c in root.children)]:
            node = self._objects.nodes[index]
            bare_name = node.bare_concrete_function.concrete_function_name
            names = filter(None, [bare_name, *node.function.concrete_functions])
            yield from ((key, name) for name in names if self._is_inference_trace(name, node))

    def _is_inference_trace(self, name: str, node: Any) -> bool:
        positional, keywords = self._get_arguments(name)
        spec = node.function.function_spec
        parameters = (
            _decode_structure(spec.fullargspec).args if spec.HasField("fullargspec") else []
        )
        arguments = dict(zip(parameters[spec.is_method :], positional, strict=False)) | keywords
        return arguments.get("training") is not True and bool(_list_specs([positional, keywords]))

    def _get_arguments(self, name: str) -> tuple[Any, dict[str, Any]]:
        trace = self._objects.concrete_functions[name]
        return _decode_structure(trace.canonicalized_input_signature)

    def _get_definition(self, name: str) -> Any:
        functions = self._meta.graph_def.library.function
        return {function.signature.name: function.signature for function in functions}[name]

    def _list_input_specs(self, name: str) -> list[tf.TensorSpec]:
        specs = _list_specs(self._get_arguments(name))
        pairs = zip(specs, self._get_definition(name).input_arg, strict=False)
        return [tf.TensorSpec(spec.shape, spec.dtype, formal.name) for spec, formal in pairs]

    def _list_captures(self, name: str) -> list[str]:
        indices = self._objects.concrete_functions[name].bound_inputs
        captures = {index: self._objects.nodes[index].constant.operation for index in indices}
        if self._prefix is not None and not all(captures.values()):
            captures |= _map_variable_nodes(self._meta, self._prefix)
        if not all(captures.values()):
            raise CnnxError(
                "The SavedModel has no signature, and its function reads a table or a variable "
                "that is not in its checkpoint. Save it with signatures=..., or export a Python "
                "file whose build() loads and returns the function."
            )
        return [captures[index] for index in indices]


def _decode_structure(proto: Any) -> Any:
    return nested_structure_coder.decode_proto(proto)


def _list_specs(structure: Any) -> list[tf.TensorSpec]:
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.TensorSpec)]


def _map_variable_nodes(meta: Any, prefix: Path) -> Mapping[int, str]:
    """Map object indices to variable nodes by checkpoint key, since names are not unique."""
    graph, nodes_by_key = Graph.from_proto(meta.graph_def).inline_calls(), {}
    for node in (node for node in graph if node.op == "AssignVariableOp"):
        variable, value = map(graph.find_origin, node.inputs)
        is_restored = graph[value].op == "RestoreV2"
        if is_restored and (keys := graph.get_constant(graph[value].inputs[1])) is not None:
            nodes_by_key[keys[value.port].decode()] = variable.node
    try:
        content = tf.train.load_variable(str(prefix), "_CHECKPOINTABLE_OBJECT_GRAPH")
    except (tf.errors.OpError, IndexError, RuntimeError) as error:
        raise CnnxError(
            f"Cannot read the checkpoint {prefix}: {summarize_error(error)}\n"
            "If its files are truncated, download them again."
        ) from error
    objects = trackable_object_graph_pb2.TrackableObjectGraph.FromString(content)
    return {
        index: nodes_by_key[attribute.checkpoint_key]
        for index, node in enumerate(objects.nodes)
        for attribute in node.attributes
        if attribute.checkpoint_key in nodes_by_key
    }
