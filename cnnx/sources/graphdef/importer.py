"""Import a graph's ops into the function that is being traced.

Only the ancestors of the outputs and of the state updates are imported. Switch, Merge and frames
become `tf.cond` and `tf.while_loop`. If a predicate is constant, only the taken branch is imported.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import smart_cond

from cnnx.errors import CnnxError, summarize_error
from cnnx.messages import format_option
from cnnx.sources.graphdef.control_flow import (
    BACK_EDGE_OPS,
    EXIT_OPS,
    MERGE_OPS,
    CondBranch,
    ControlFlowAnalysis,
)
from cnnx.sources.graphdef.graph import (
    ENTER_OPS,
    IDENTITY_OPS,
    SWITCH_OPS,
    VARIABLE_OPS,
    Graph,
    GraphNode,
    TensorRef,
    find_reachable,
)
from cnnx.sources.graphdef.legacy_ops import LEGACY_OP_IMPORTERS
from cnnx.sources.graphdef.tables import TABLE_OPS
from cnnx.sources.graphdef.variable_accesses import (
    find_function_accesses,
    find_variable,
    make_state_error,
)
from cnnx.sources.variables import is_variable_write
from cnnx.sources.while_loop import build_while_loop

# Ops that are imported as their first input.
_ALIAS_OPS = {*SWITCH_OPS, *ENTER_OPS, *BACK_EDGE_OPS}
_ALIAS_OPS |= {"LoopCond", "RefIdentity", "PlaceholderWithDefault", "Print", "GuaranteeConst"}
_CALL_SCOPES = re.compile(r"^((Stateful)?PartitionedCall(_\d+)?/)+")  # Stripped from node names.
_ASSIGN_METHODS = {"Assign": "assign", "AssignAdd": "assign_add", "AssignSub": "assign_sub"}
_MAX_COPY_SIZE = 16  # In elements.
type _Values = Mapping[TensorRef, Any]


class GraphImporter:
    def __init__(self, graph: Graph, get_variable: Callable[[GraphNode], tf.Variable]):
        self.graph, self.get_variable = graph, get_variable
        self.control_flow = ControlFlowAnalysis(graph)
        self.imported_names: set[str] = set()

    def import_graph(
        self, feeds: _Values, outputs: Sequence[TensorRef], accesses: Sequence[str]
    ) -> list[Any]:
        """Import the variable `accesses` in their order, and then `outputs`."""
        scope = _ImportScope(self, None, 0, feeds)
        for name in accesses:
            scope.import_access(self.graph[name])
        return list(map(scope.get_value, outputs))

    def import_function(self, name: str, caller: GraphNode, arguments: Sequence[Any]) -> list[Any]:
        body, inputs, outputs = Graph.from_function(name, self.graph.library, caller.name)
        feeds = dict(zip(inputs, arguments, strict=True))
        effects = sorted(self.graph.library[name].control_ret.values())
        roots = [*(f"{caller.name}/{effect}" for effect in effects), *(t.node for t in outputs)]
        accesses = find_function_accesses(body, roots)
        return GraphImporter(body, self.get_variable).import_graph(feeds, outputs, accesses)

    def reject_state_updates(self) -> None:
        """Reject a write that was not imported, if the outputs read its variable."""
        graph = self.graph
        roots = [name for owner in self.imported_names for name in graph[owner].control_inputs]
        ops = ("NoOp", "IdentityN", *IDENTITY_OPS)
        names = find_reachable(roots, lambda n: graph[n].predecessors if graph[n].op in ops else [])
        for node in (graph[name] for name in sorted(names - self.imported_names)):
            is_write = is_variable_write(node.op)
            if is_write and find_variable(graph, node.inputs[0]) in self.imported_names:
                raise make_state_error(node)


class _ImportScope:
    """The imported values of one function graph: the model, a branch or a loop body."""

    def __init__(
        self, importer: GraphImporter, parent: _ImportScope | None, depth: int, values: _Values
    ):
        self._importer, self._graph, self._flow = importer, importer.graph, importer.control_flow
        self._parent, self._depth = parent, depth
        self._values = dict(values)
        self._tf_graph = tf.compat.v1.get_default_graph()

    def get_value(self, target: TensorRef) -> Any:
        pending = [target]  # An explicit stack, because deep networks exceed the recursion limit.
        while pending:
            tensor = pending[-1]
            node = self._graph[tensor]
            if tensor in self._values:
                pending.pop()
            elif self._parent is not None and len(self._flow.get_context(tensor)) < self._depth:
                self._values[tensor] = self._capture_value(self._parent.get_value(tensor))
            elif missing := [t for t in self._list_inputs(node, tensor) if t not in self._values]:
                pending += reversed(missing)
            else:
                with self._tf_graph.as_default(), self._tf_graph.name_scope(None):
                    self._import_node(node, tensor)
                if tensor not in self._values:
                    raise CnnxError(f"Node {node.name!r} has no output {tensor.port}.")
        return self._values[target]

    def import_access(self, node: GraphNode) -> None:
        """Import `node`, which accesses a variable and may have no outputs."""
        for tensor in node.inputs:
            self.get_value(tensor)
        with self._tf_graph.name_scope(None):
            self._import_node(node, TensorRef(node.name))

    def _capture_value(self, value: Any) -> Any:
        """Copy a small constant into this scope, so that axes, sizes and predicates stay static."""
        if value is None or value.op.type != "Const" or value.shape.num_elements() > _MAX_COPY_SIZE:
            return value
        with self._tf_graph.as_default():
            return tf.constant(tf.get_static_value(value), value.dtype)

    def _list_inputs(self, node: GraphNode, tensor: TensorRef) -> Sequence[TensorRef]:
        if node.op in EXIT_OPS:
            return []
        if node.op in MERGE_OPS:
            predicate, branch_inputs = self._split_merge(node)
            if predicate not in self._values:
                return [predicate]
            constant = _evaluate_predicate(self._values[predicate])
            return [] if constant is None else [branch_inputs[constant]]
        if node.op == "IdentityN":
            return [node.inputs[tensor.port]]
        return node.inputs[:1] if node.op in _ALIAS_OPS else node.inputs

    def _import_node(self, node: GraphNode, tensor: TensorRef) -> None:
        self._importer.imported_names.add(node.name)
        inputs = [self._values[t] for t in self._list_inputs(node, tensor)]
        is_identity = node.op == "Identity" and len(inputs) == 1
        if node.op in EXIT_OPS:
            self._import_frame(node)
        elif node.op in MERGE_OPS and not inputs:
            self._import_merge(node)
        elif node.op in (*_ALIAS_OPS, *MERGE_OPS, "IdentityN") or is_identity:
            self._values[tensor] = inputs[0]  # Aliasing preserves resource handles and constants.
        else:
            for port, value in enumerate(self._import_op(node, inputs)):
                self._values.setdefault(TensorRef(node.name, port), value)

    def _import_op(self, node: GraphNode, inputs: list[Any]) -> Sequence[Any]:
        if node.op in VARIABLE_OPS:
            with tf.init_scope():
                variable = self._importer.get_variable(node)
            value = variable.read_value()
            return [self._tf_graph.capture(variable.handle) if node.op == "VarHandleOp" else value]
        if is_variable_write(node.op) and (self._depth or inputs[0].dtype != tf.resource):
            return [self._import_reference_write(node, *inputs[1:])]
        if node.op in ("Case", "StatelessCase"):
            names = node.iterate_function_names()
            branches = [partial(self._importer.import_function, f, node, inputs[1:]) for f in names]
            return tf.nest.flatten(tf.switch_case(inputs[0], branches))
        if node.op in TABLE_OPS:
            with tf.init_scope():
                table = self._importer.get_variable(node)
            return [self._tf_graph.capture(table.resource_handle)]
        if node.op in ("If", "StatelessIf"):
            return self._import_if(node, *inputs)
        if node.op in ("While", "StatelessWhile"):
            condition, body = self._bind_function(node, "cond"), self._bind_function(node, "body")
            return build_while_loop(condition, body, inputs, node.name)
        try:
            if node.op in LEGACY_OP_IMPORTERS:
                with self._tf_graph.name_scope(f"{node.name}/"):
                    return LEGACY_OP_IMPORTERS[node.op](self._graph, node, *inputs)
            name, attrs = _CALL_SCOPES.sub("", node.name), node.get_op_attributes()
            op = self._tf_graph._create_op_internal(node.op, inputs, name=name, attrs=attrs)
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise CnnxError(
                f"Node {node.name!r} ({node.op}) has invalid inputs: {summarize_error(error)}\n"
                f"Check {', '.join(map(format_option, ('inputs', 'shape', 'set')))}."
            ) from error
        if "_output_shapes" in node.attr:  # A shape override may change sizes, but not ranks.
            for value, saved in zip(
                op.outputs, node.attr["_output_shapes"].list.shape, strict=False
            ):
                if value.shape.rank is None and not saved.unknown_rank:
                    value.set_shape([None] * len(saved.dim))
        return op.outputs

    def _import_reference_write(self, node: GraphNode, *operands: Any) -> Any:
        """Import a write to a TensorFlow 1 reference variable, and return the new value."""
        origin = self._graph[find_variable(self._graph, node.inputs[0])]
        if self._depth or node.op not in _ASSIGN_METHODS or origin.op not in VARIABLE_OPS:
            raise make_state_error(node)
        variable = self._importer.get_variable(origin)
        return getattr(variable, _ASSIGN_METHODS[node.op])(*operands).read_value()

    def _split_merge(self, merge: GraphNode) -> tuple[TensorRef, dict[bool, TensorRef]]:
        """Return the predicate of `merge`, and its input for each value of the predicate."""
        depth = len(self._flow.get_node_context(merge))
        inputs = {self._flow.get_context(t)[depth : depth + 1]: t for t in merge.inputs}
        branches = {b: t for key, t in inputs.items() for b in key if isinstance(b, CondBranch)}
        predicates = {branch.predicate for branch in branches}
        if len(merge.inputs) != 2 or len(branches) != 2 or len(predicates) != 1:
            raise CnnxError(
                f"Node {merge.name!r} is a Merge that does not belong to a single tf.cond, or a "
                "selected tensor is inside a loop. Select tensors outside it with "
                f"{format_option('inputs')} and {format_option('outputs')}."
            )
        return predicates.pop(), {branch.taken: tensor for branch, tensor in branches.items()}

    def _import_merge(self, merge: GraphNode) -> None:
        """Import all Merge nodes of a conditional as one `tf.cond`, building each branch once."""
        context, predicate = self._flow.get_node_context(merge), self._split_merge(merge)[0]
        group = [
            node
            for node in self._flow.nodes_by_context[context]
            if node.op in MERGE_OPS
            and _get_scope(node) == _get_scope(merge)
            and not self._flow.is_loop_variable(node)
            and self._split_merge(node)[0] == predicate
        ]

        def import_branch(taken: bool) -> list[Any]:
            scope = _ImportScope(self._importer, self, len(context) + 1, {})
            return [scope.get_value(self._split_merge(node)[1][taken]) for node in group]

        branches = partial(import_branch, True), partial(import_branch, False)
        results = tf.cond(self._values[predicate], *branches, name=_get_scope(merge) or None)
        tensors = [TensorRef(node.name) for node in group]
        self._values.update(zip(tensors, tf.nest.flatten(results), strict=True))

    def _import_frame(self, exit_node: GraphNode) -> None:
        graph, context = self._graph, self._flow.get_context(exit_node.inputs[0])
        members = self._flow.nodes_by_context[context]
        merges = [node for node in members if self._flow.is_loop_variable(node)]
        (condition,) = (TensorRef(node.name) for node in members if node.op == "LoopCond")
        names = [TensorRef(merge.name) for merge in merges]
        edges = [sorted(m.inputs, key=lambda t: graph[t].op in BACK_EDGE_OPS) for m in merges]

        def import_body(outputs: list[TensorRef], state: list[Any]) -> list[Any]:
            values = dict(zip(names, state, strict=True))
            scope = _ImportScope(self._importer, self, len(context), values)
            return list(map(scope.get_value, outputs))

        initial_state = [self.get_value(graph[enter].inputs[0]) for enter, _ in edges]
        predicate = partial(import_body, [condition])
        body = partial(import_body, [back_edge for _, back_edge in edges])
        results = build_while_loop(predicate, body, initial_state, _get_scope(exit_node))
        final_state = dict(zip(names, results, strict=True))
        for node in (n for n in self._flow.nodes_by_context[context[:-1]] if n.op in EXIT_OPS):
            if (name := graph.find_origin(node.inputs[0], SWITCH_OPS)) in final_state:
                self._values[TensorRef(node.name)] = final_state[name]

    def _bind_function(self, node: GraphNode, attribute: str) -> Callable[..., list[Any]]:
        return partial(self._importer.import_function, node.attr[attribute].func.name, node)

    def _import_if(self, node: GraphNode, condition: Any, *inputs: Any) -> list[Any]:
        then, otherwise = (self._bind_function(node, key) for key in ("then_branch", "else_branch"))
        if (constant := _evaluate_predicate(condition)) is not None:
            return (then if constant else otherwise)(inputs)
        condition = tf.cast(condition, tf.bool)
        results = tf.cond(condition, lambda: then(inputs), lambda: otherwise(inputs), node.name)
        return tf.nest.flatten(results)


def _evaluate_predicate(predicate: Any) -> bool | None:
    value = smart_cond.smart_constant_value(predicate)
    return None if value is None else bool(value)


def _get_scope(node: GraphNode) -> str:
    return node.name.rpartition("/")[0]
