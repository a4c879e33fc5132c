"""Trace a graph's inference function, and run the original graph in a session for verification."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from cnnx.errors import CnnxError, summarize_error
from cnnx.sources.graphdef.graph import (
    PLACEHOLDER_OPS,
    VARIABLE_OPS,
    Graph,
    GraphNode,
    TensorRef,
    make_placeholder,
)
from cnnx.sources.graphdef.importer import GraphImporter
from cnnx.sources.graphdef.io_resolution import GraphSignature, ResolvedSignature
from cnnx.sources.graphdef.legacy_ops import LEGACY_OP_IMPORTERS
from cnnx.sources.graphdef.safe_import import import_nodes
from cnnx.sources.graphdef.safety import reject_unknown_ops, reject_unsafe_ops
from cnnx.sources.graphdef.tables import TABLE_OPS, TableLoader, copy_table
from cnnx.sources.kernel_substitution import Substitutions, find_defects, has_faulty_kernel
from cnnx.sources.load_options import LoadOptions, SignatureOptions
from cnnx.sources.random_ops import record_draw_keys
from cnnx.sources.traced_source import TracedSource, trace_source


@dataclass(frozen=True)
class CheckpointSpec:
    prefix: Path
    path_tensor: TensorRef
    restore_op: str


@dataclass(frozen=True)
class SavedGraph:
    graph_def: Any
    description: str
    signature: GraphSignature = field(default_factory=GraphSignature)
    checkpoint: CheckpointSpec | None = None
    is_tf1: bool = True  # In TensorFlow 2, dropout at inference is intentional.
    directory: Path | None = None  # Only files in this directory are read as vocabularies.
    assets: Mapping[str, str] = field(default_factory=dict)  # File names, by the node they feed.


def trace_graph(saved: SavedGraph, options: LoadOptions) -> TracedSource:
    record_draw_keys(saved.graph_def)
    original, versions = Graph.from_proto(saved.graph_def), saved.graph_def.versions
    inlined = original.inline_calls()
    plan = ResolvedSignature(inlined, saved.signature, options, versions, saved.is_tf1)
    session = _SavedGraphSession(saved, original, inlined, plan, options.trust)
    importer = GraphImporter(_prune_graph(inlined, plan), session.get_variable)
    source = _trace_import(importer, plan, options, saved.description, session.run)
    # A legacy op is imported as other ops, so only the original graph has its kernel.
    legacy_nodes = (node for node in importer.graph if node.op in LEGACY_OP_IMPORTERS)
    if has_faulty_kernel(source.function.graph) or any(map(find_defects, legacy_nodes)):
        session.substitutions = source.substitutions
    session.share_variables(source.assigned_variables)
    source.retrace_graph = lambda rewrite: trace_graph(
        replace(saved, graph_def=rewrite(saved.graph_def)), options
    )
    fixed_rate_names = [dropout.node.name for dropout in plan.dropouts if not dropout.rate_feed]
    if names := ", ".join(name for name in fixed_rate_names if name in importer.imported_names):
        source.notes.append(f"Removed dropout with a fixed rate, also for verification: {names}.")
    return source


def trace_function_subgraph(
    function: Any, signature: GraphSignature, options: LoadOptions
) -> TracedSource:
    """Trace the subgraph of the concrete `function` between the selected inputs and outputs."""
    graph_def = function.graph.as_graph_def(add_shapes=True)
    inlined = Graph.from_proto(graph_def).inline_calls()
    captured = {TensorRef(inner.op.name): outer for outer, inner in function.graph.captures}
    captures = [GraphNode(t.node, "Captured", (), (), inlined[t].attr) for t in captured]
    inlined = inlined.replace_nodes(captures)
    plan = ResolvedSignature(inlined, signature, options, graph_def.versions, is_tf1=False)
    variables = {id(variable.handle): variable for variable in function.variables}

    def capture_tensors() -> dict[TensorRef, Any]:
        graph = tf.compat.v1.get_default_graph()
        for variable in variables.values():
            graph.watch_variable(variable)
        return {tensor: graph.capture(outer) for tensor, outer in captured.items()}

    importer = GraphImporter(_prune_graph(inlined, plan), _reject_variable)
    return _trace_import(importer, plan, options, "", None, capture_tensors)


def _trace_import(
    importer: GraphImporter,
    plan: ResolvedSignature,
    options: LoadOptions,
    description: str,
    original: Callable[..., Mapping[str, Any]] | None,
    capture_tensors: Callable[[], dict[TensorRef, Any]] = dict,
) -> TracedSource:
    def call_model(*tensors: tf.Tensor) -> dict[str, Any]:
        feeds = capture_tensors() | {t: tf.constant(x) for t, x in plan.fixed_values.items()}
        feeds |= dict(zip(plan.inputs.values(), tensors, strict=True))
        results = importer.import_graph(feeds, list(plan.outputs.values()), plan.state_accesses)
        return dict(zip(plan.outputs, results, strict=True))

    overrides = SignatureOptions(shapes=plan.shapes, nchw=options.overrides.nchw)
    specs, original = plan.input_specs, original or tf.function(call_model, autograph=False)
    source = trace_source(call_model, specs, overrides, description=description, original=original)
    importer.reject_state_updates()
    source.notes += plan.notes
    return source


def _prune_graph(inlined: Graph, plan: ResolvedSignature) -> Graph:
    """Remove dropout from `inlined`, and prune it to the nodes between the inputs and outputs."""
    graph = inlined.replace_nodes(dropout.to_identity() for dropout in plan.dropouts)
    fed = [*plan.inputs.values(), *plan.fixed_values]
    fetched = [tensor.node for tensor in plan.outputs.values() if tensor not in fed]
    ancestors = graph.find_ancestors([*fetched, *plan.state_accesses], fed)
    boundary = {tensor.node for tensor in fed} - ancestors
    graph = graph.replace_nodes(GraphNode(name, "Placeholder", (), (), {}) for name in boundary)
    return graph.select_nodes(ancestors | boundary)


def _reject_variable(node: GraphNode) -> tf.Variable:
    raise CnnxError(
        f"The graph reads the variable {node.name!r}, but has no value for it. Export its "
        "checkpoint (the .meta file) or its SavedModel, or freeze the graph first."
    )


class _SavedGraphSession:
    """Runs the original graph in a TensorFlow session."""

    def __init__(
        self,
        saved: SavedGraph,
        original: Graph,
        inlined: Graph,
        plan: ResolvedSignature,
        trust: bool,
    ):
        self._saved, self._plan = saved, plan
        self.substitutions: Substitutions | None = None  # A set enables kernel substitution.
        self._variables: dict[str, tf.Variable] = {}
        self._shared: dict[str, tf.Variable] = {}
        self._writes: dict[str, tuple[tf.Tensor, tf.Operation]] = {}  # Placeholder and assignment.
        fed = [*plan.inputs.values(), *plan.fixed_values]
        specs = [*plan.input_specs]
        specs += [tf.TensorSpec.from_tensor(tf.constant(x)) for x in plan.fixed_values.values()]
        edits = [
            make_placeholder(tensor.node, spec)
            for tensor, spec in zip(fed, specs, strict=True)
            if inlined[tensor].op in PLACEHOLDER_OPS or _is_sole_used_output(inlined, tensor)
        ]
        fixed = [dropout for dropout in plan.dropouts if not dropout.rate_feed]
        fetched = [tensor.node for tensor in plan.outputs.values() if tensor not in fed]
        # An output that was cut from inside the graph does not trigger the later state updates.
        self._updates = sorted(set(plan.state_accesses) - inlined.find_ancestors(fetched, fed))
        fetched += self._updates
        # A tensor inside a function is addressable only in the inlined graph.
        self._boundary = {t.node for t in (*fed, *plan.outputs.values())} | set(self._updates)
        names = self._boundary | {dropout.node.name for dropout in fixed}
        edits += [dropout.to_identity() for dropout in fixed]
        checked = inlined.replace_nodes(edits)
        self._graph = original.replace_nodes(edits) if names <= original.nodes.keys() else checked
        if any(inlined[tensor].op not in PLACEHOLDER_OPS for tensor in plan.inputs.values()):
            # Assertions and lookups before a cut are control dependencies of the outputs.
            self._graph, checked = (g.remove_unfed_controls(fed) for g in (self._graph, checked))
        executed = checked.find_ancestors(fetched, fed)
        reject_unknown_ops(checked, executed)
        # TensorFlow runs every stateful op of a called function, even one that nothing depends on.
        self._executed_names = self._graph.find_ancestors(fetched, fed)
        if not trust:
            reject_unsafe_ops(checked, executed)
            reject_unsafe_ops(self._graph, self._executed_names)
        log_inputs = (checked[name].inputs[0] for name in executed if checked[name].op == "Log")
        self._has_log_softmax = any(
            checked[checked.find_origin(t)].op == "Softmax" for t in log_inputs
        )
        self._variable_names = [name for name in executed if checked[name].op in VARIABLE_OPS]
        # Restore from the unedited graph: the saver also restores variables with fixed values.
        self._restore_graph, self._restore_names = inlined, set()
        if saved.checkpoint and self._variable_names:
            path = saved.checkpoint.path_tensor
            roots = [saved.checkpoint.restore_op, *self._variable_names]
            self._restore_names = inlined.find_ancestors(roots, [path])
            if not trust:
                reject_unsafe_ops(inlined, self._restore_names, path)
        self._trust = trust
        self._tables = TableLoader(inlined, self._evaluate_tensors, saved.directory, saved.assets)
        self._tables.reject_updates(executed)

    def _evaluate_tensors(self, tensors: Sequence[TensorRef]) -> list[np.ndarray]:
        """Return the values of `tensors`, which depend only on constants and the checkpoint."""
        inlined, checkpoint = self._restore_graph, self._saved.checkpoint
        path = checkpoint.path_tensor if checkpoint else None
        names = inlined.find_ancestors((t.node for t in tensors), [path] if path else [])
        if not self._trust:
            reject_unsafe_ops(inlined, names, path)
        graph = import_nodes(inlined, names, self._saved.graph_def.versions, names)
        feeds = {}
        if checkpoint and checkpoint.path_tensor.node in graph._nodes_by_name:
            feeds[checkpoint.path_tensor.full_name] = str(checkpoint.prefix.absolute())
        with _open_session(graph) as session:
            return session.run([tensor.full_name for tensor in tensors], feeds)

    def get_variable(self, node: GraphNode) -> Any:
        """Return the variable or the lookup table that `node` represents."""
        if node.op in TABLE_OPS:
            return self._tables.load_table(node)
        if self._saved.checkpoint is None or node.name not in self._weights:
            return _reject_variable(node)
        if node.name not in self._variables:
            self._variables[node.name] = tf.Variable(self._weights[node.name], name=node.name)
        return self._variables[node.name]

    def share_variables(self, variables: Sequence[tf.Variable]) -> None:
        """Make `run` start from the values of `variables`, and assign their new values to them."""
        ids = set(map(id, variables))
        self._shared = {name: v for name, v in self._variables.items() if id(v) in ids}

    def run(self, *tensors: Any) -> dict[str, Any]:
        plan, session = self._plan, self._session
        feeds = dict(zip(plan.inputs.values(), map(np.asarray, tensors), strict=True))
        self._write_variables(session, {name: v.numpy() for name, v in self._shared.items()})
        outputs, _ = session.run(
            ({name: tensor.full_name for name, tensor in plan.outputs.items()}, self._updates),
            {tensor.full_name: value for tensor, value in (feeds | plan.fixed_values).items()},
        )
        for name, value in session.run(self._state_reads).items():
            self._shared[name].assign(value)
        return outputs

    def _write_variables(self, session: Any, values: Mapping[str, np.ndarray]) -> None:
        with session.graph.as_default():
            for name in values.keys() - self._writes.keys():
                handle = session.graph.get_tensor_by_name(f"{name}:0")
                placeholder = tf.compat.v1.placeholder(values[name].dtype)
                self._writes[name] = placeholder, _assign_variable(handle, placeholder)
        feeds = {self._writes[name][0]: value for name, value in values.items()}
        session.run([self._writes[name][1] for name in values], feeds)

    @cached_property
    def _state_reads(self) -> dict[str, tf.Tensor]:
        return {name: _read_variable(self._session.graph, name) for name in self._shared}

    @cached_property
    def _weights(self) -> dict[str, np.ndarray]:
        """The variable values, restored by the graph's saver, which may rename or merge them."""
        checkpoint = self._saved.checkpoint
        assert checkpoint is not None
        names = {checkpoint.restore_op, checkpoint.path_tensor.node, *self._variable_names}
        versions = self._saved.graph_def.versions
        graph = import_nodes(self._restore_graph, names, versions, self._restore_names)
        feeds = {checkpoint.path_tensor.full_name: str(checkpoint.prefix.absolute())}
        with _open_session(graph) as session:
            reads = {name: _read_variable(graph, name) for name in self._variable_names}
            try:
                session.run(checkpoint.restore_op, feeds)
                return session.run(reads, feeds)
            except tf.errors.OpError as error:
                # TensorFlow prints the node's origin first, then the cause, then the node's name.
                cause = error.message.split("\t [[")[0].strip().splitlines()[-1]
                raise CnnxError(
                    f"Cannot restore the variables from {checkpoint.prefix}: "
                    f"{summarize_error(Exception(cause))}\n"
                    "If its files are truncated or belong to another graph, download them again."
                ) from error

    @cached_property
    def _session(self) -> Any:
        names, versions = self._boundary | set(self._variables), self._saved.graph_def.versions
        graph = import_nodes(self._graph, names, versions, self._executed_names, self.substitutions)
        session = _open_session(graph, self._has_log_softmax)
        present = [name for name in self._variable_names if name in graph._nodes_by_name]
        if self._variables:
            self._write_variables(session, {name: self._weights[name] for name in present})
        with graph.as_default():
            for name in self._tables.tables.keys() & graph._nodes_by_name.keys():
                handle = graph.get_tensor_by_name(f"{name}:0")
                session.run(copy_table(self._tables.tables[name], handle))
        self.__dict__.pop("_weights", None)  # Free the cached copy of the session's variables.
        return session


def _is_sole_used_output(graph: Graph, tensor: TensorRef) -> bool:
    """Return whether `tensor` is output 0 of a non-variable node, and its only consumed output."""
    inputs = (t for node in graph.consumers[tensor.node] for t in node.inputs)
    ports = {t.port for t in inputs if t.node == tensor.node}
    return ports == {0} and graph[tensor].op not in VARIABLE_OPS


def _open_session(graph: tf.Graph, use_grappler: bool = False) -> Any:
    """Grappler costs more time than it saves in a few runs, but keeps Log(Softmax(x)) finite."""
    # A GPU would compute in TF32.
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = not use_grappler
    return tf.compat.v1.Session(graph=graph, config=config)


def _read_variable(graph: tf.Graph, name: str) -> tf.Tensor:
    variable = graph.get_operation_by_name(name)
    if variable.type != "VarHandleOp":
        return variable.outputs[0]
    with graph.as_default():
        dtype = variable.get_attr("dtype")
        return tf.raw_ops.ReadVariableOp(resource=variable.outputs[0], dtype=dtype)


def _assign_variable(variable: tf.Tensor, value: tf.Tensor) -> tf.Operation:
    if variable.dtype == tf.resource:
        return tf.raw_ops.AssignVariableOp(resource=variable, value=value)
    return tf.raw_ops.Assign(ref=variable, value=value).op
