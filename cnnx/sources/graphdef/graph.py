"""Represent a GraphDef as Python objects, and inline its calls so that every tensor has a name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from cnnx.errors import CnnxError
from cnnx.random_draws import DRAW_KEY

CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
PLACEHOLDER_OPS = ("Placeholder", "PlaceholderV2")
SWITCH_OPS = ("Switch", "RefSwitch")
ENTER_OPS = ("Enter", "RefEnter")
IDENTITY_OPS = ("Identity", "RefIdentity", "StopGradient", "Snapshot")
FORWARDING_OPS = (*IDENTITY_OPS, *ENTER_OPS, *SWITCH_OPS)
# Inlining nested calls can expand a small file exponentially.
MAX_NODES = 1_000_000
_MAX_CALL_DEPTH = 100


class TensorRef(NamedTuple):
    node: str
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> TensorRef:
        name, _, port = text.rpartition(":")
        return cls(name, int(port)) if name and port.isdecimal() else cls(text)

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else self.node

    @property
    def full_name(self) -> str:
        return f"{self.node}:{self.port}"


@dataclass(frozen=True)
class GraphNode:
    name: str
    op: str
    inputs: tuple[TensorRef, ...]
    control_inputs: tuple[str, ...]
    attr: Mapping[str, Any]

    @property
    def predecessors(self) -> list[str]:
        return [*(tensor.node for tensor in self.inputs), *self.control_inputs]

    def iterate_function_names(self) -> Iterator[str]:
        for value in self.attr.values():
            functions = [value.func] if value.HasField("func") else value.list.func
            yield from (function.name for function in functions)

    def to_proto(self) -> Any:
        inputs = [*map(str, self.inputs), *(f"^{name}" for name in self.control_inputs)]
        attributes = self.get_op_attributes()
        return tf.compat.v1.NodeDef(name=self.name, op=self.op, input=inputs, attr=attributes)

    def get_op_attributes(self) -> dict[str, Any]:
        """Return the attributes in the op's current definition, without cached shapes."""
        definition = op_def_registry.get(self.op)
        attribute_names = self.attr if definition is None else {a.name for a in definition.attr}
        attribute_names = {*attribute_names, DRAW_KEY}
        return {key: value for key, value in self.attr.items() if key in attribute_names}


class Graph:
    def __init__(self, nodes: Iterable[GraphNode], library: Mapping[str, Any]):
        self.nodes = {node.name: node for node in nodes}
        self.library = library
        for node in self.nodes.values():
            for name in node.predecessors:
                if name not in self.nodes:
                    raise ValueError(f"node {node.name!r} reads {name!r}, which does not exist")

    @classmethod
    def from_proto(cls, graph_def: Any) -> Graph:
        library = {function.signature.name: function for function in graph_def.library.function}
        return cls((_parse_node(proto, "", TensorRef.parse) for proto in graph_def.node), library)

    @classmethod
    def from_function(
        cls, name: str, library: Mapping[str, Any], scope: str
    ) -> tuple[Graph, list[TensorRef], list[TensorRef]]:
        """Return the inlined body of the function `name`, its arguments and its results."""
        count = len(library[name].signature.input_arg)
        arguments = [TensorRef(f"{scope}/argument_{i}") for i in range(count)]
        placeholders = [GraphNode(tensor.node, "Placeholder", (), (), {}) for tensor in arguments]
        body, results, _ = _expand_call(library[name], library, scope, arguments)
        return cls(placeholders + body, library).inline_calls(), arguments, results

    def __getitem__(self, key: str | TensorRef) -> GraphNode:
        return self.nodes[key if isinstance(key, str) else key.node]

    def __iter__(self) -> Iterator[GraphNode]:
        return iter(self.nodes.values())

    @cached_property
    def consumers(self) -> Mapping[str, list[GraphNode]]:
        """Map each node name to the nodes that consume its outputs, ignoring control edges."""
        consumers = defaultdict(list)
        for node in self:
            for name in dict.fromkeys(tensor.node for tensor in node.inputs):
                consumers[name].append(node)
        return consumers

    def replace_nodes(self, nodes: Iterable[GraphNode]) -> Graph:
        return Graph([*self, *nodes], self.library)

    def select_nodes(self, names: set[str]) -> Graph:
        return Graph((node for node in self if node.name in names), self.library)

    def remove_unfed_controls(self, fed: Iterable[TensorRef]) -> Graph:
        """Remove control edges from the nodes that need a placeholder outside `fed`."""
        stops = set(fed)

        def list_consumers(name: str) -> list[str]:
            consumers = self.consumers.get(name, ())
            return [n.name for n in consumers if any(t.node == name for t in set(n.inputs) - stops)]

        unfed = [n.name for n in self if n.op in PLACEHOLDER_OPS and TensorRef(n.name) not in stops]
        blocked = find_reachable(unfed, list_consumers)
        return self.replace_nodes(
            replace(node, control_inputs=tuple(n for n in node.control_inputs if n not in blocked))
            for node in self
            if not blocked.isdisjoint(node.control_inputs)
        )

    def find_ancestors(
        self, names: Iterable[str], fed: Iterable[TensorRef] = (), follow_controls: bool = True
    ) -> set[str]:
        """Return the nodes that run when `names` are fetched and the tensors `fed` are fed."""
        stops = set(fed)
        # Feeding a placeholder satisfies the control dependencies on it.
        satisfied = {tensor.node for tensor in stops if self[tensor].op in PLACEHOLDER_OPS}

        def list_predecessors(name: str) -> list[str]:
            node = self[name]
            controls = [n for n in node.control_inputs if follow_controls and n not in satisfied]
            return [tensor.node for tensor in node.inputs if tensor not in stops] + controls

        return find_reachable(names, list_predecessors)

    def find_descendants(
        self, names: Iterable[str], through: Callable[[GraphNode], bool] = lambda node: True
    ) -> set[str]:
        return find_reachable(names, lambda k: [n.name for n in self.consumers[k] if through(n)])

    def find_origin(self, tensor: TensorRef, through: Iterable[str] = IDENTITY_OPS) -> TensorRef:
        """Trace `tensor` back through IdentityN and the ops in `through`, by their first input."""
        for _ in self.nodes:
            node = self[tensor]
            if node.op not in through and node.op != "IdentityN":
                break
            tensor = node.inputs[tensor.port if node.op == "IdentityN" else 0]
        return tensor

    def get_constant(self, tensor: TensorRef) -> np.ndarray | None:
        node = self[self.find_origin(tensor)]
        return tf.make_ndarray(node.attr["value"].tensor) if node.op == "Const" else None

    def find_callees(self, names: Iterable[str]) -> set[str]:
        def list_callees(nodes: Iterable[GraphNode]) -> list[str]:
            candidates = (f for node in nodes for f in (node.op, *node.iterate_function_names()))
            return [name for name in candidates if name in self.library]

        roots = list_callees(self[name] for name in names)
        return find_reachable(roots, lambda name: list_callees(self.list_function_nodes(name)))

    def list_function_nodes(self, name: str) -> list[GraphNode]:
        return [GraphNode(p.name, p.op, (), (), p.attr) for p in self.library[name].node_def]

    def inline_calls(self) -> Graph:
        """Replace each call by its body, scoped under the call's name, and an IdentityN."""
        nodes: list[GraphNode] = []
        pending = [(node, 0) for node in reversed(self.nodes.values())]
        while pending:
            node, depth = pending.pop()
            name = node.attr["f"].func.name if node.op in CALL_OPS else node.op
            if name not in self.library:
                nodes.append(node)
                continue
            if depth > _MAX_CALL_DEPTH or len(nodes) > MAX_NODES:
                raise CnnxError(
                    f"Inlining the graph's calls exceeds {MAX_NODES:,} nodes or {_MAX_CALL_DEPTH} "
                    "levels. ONNX does not support recursive functions: use a loop."
                )
            function = self.library[name]
            body, results, effects = _expand_call(function, self.library, node.name, node.inputs)
            types = [argument.type for argument in function.signature.output_arg]
            attr = {"T": tf.compat.v1.AttrValue(list={"type": types})} if results else {}
            op = "IdentityN" if results else "NoOp"
            call = GraphNode(node.name, op, tuple(results), (*node.control_inputs, *effects), attr)
            pending += [(inner, depth + 1) for inner in reversed([*body, call])]
        return Graph(nodes, self.library)


def find_reachable(start: Iterable[str], get_neighbors: Callable[[str], Iterable[str]]) -> set[str]:
    visited, pending = set(), list(start)
    while pending:
        if (name := pending.pop()) not in visited:
            visited.add(name)
            pending += get_neighbors(name)
    return visited


def make_placeholder(name: str, spec: tf.TensorSpec) -> GraphNode:
    dtype = tf.compat.v1.AttrValue(type=spec.dtype.as_datatype_enum)
    shape = tf.compat.v1.AttrValue(shape=spec.shape.as_proto())
    return GraphNode(name, "Placeholder", (), (), {"dtype": dtype, "shape": shape})


def _parse_node(proto: Any, prefix: str, parse_tensor: Callable[[str], TensorRef]) -> GraphNode:
    inputs = tuple(parse_tensor(text) for text in proto.input if not text.startswith("^"))
    controls = tuple(parse_tensor(text[1:]).node for text in proto.input if text.startswith("^"))
    return GraphNode(prefix + proto.name, proto.op, inputs, controls, proto.attr)


def _expand_call(
    function: Any, library: Mapping[str, Any], scope: str, arguments: Iterable[TensorRef]
) -> tuple[list[GraphNode], list[TensorRef], list[str]]:
    """Return the nodes, results and control outputs of `function`, named under `scope`."""
    prefix, parameters = f"{scope}/", (argument.name for argument in function.signature.input_arg)
    bindings = dict(zip(parameters, arguments, strict=True))
    protos = {proto.name: proto for proto in function.node_def}

    def parse_tensor(text: str) -> TensorRef:
        name, *suffix = text.split(":")
        if len(suffix) < 2:
            return bindings.get(name) or TensorRef(prefix + name)
        port = _get_first_port(protos[name], suffix[0], library) + int(suffix[1])
        return TensorRef(prefix + name, port)

    nodes = [_parse_node(proto, prefix, parse_tensor) for proto in function.node_def]
    results = [parse_tensor(function.ret[output.name]) for output in function.signature.output_arg]
    return nodes, results, sorted(prefix + name for name in function.control_ret.values())


def _get_first_port(proto: Any, output: str, library: Mapping[str, Any]) -> int:
    """Return the port of the first tensor of `output`, a named output that may be a list."""
    op_def = library[proto.op].signature if proto.op in library else op_def_registry.get(proto.op)
    port = 0
    for argument in op_def.output_arg if op_def else ():
        if argument.name == output:
            break
        if argument.type_list_attr:
            port += len(proto.attr[argument.type_list_attr].list.type)
        else:
            port += proto.attr[argument.number_attr].i if argument.number_attr else 1
    return port
