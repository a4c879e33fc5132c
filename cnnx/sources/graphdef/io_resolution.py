"""Resolve a graph's inputs, outputs and fixed values, and record the choices as notes."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from cnnx.errors import CnnxError
from cnnx.messages import format_list, format_option
from cnnx.sources.graphdef.graph import PLACEHOLDER_OPS, Graph, TensorRef
from cnnx.sources.graphdef.input_pipelines import (
    find_pipeline_outputs,
    get_input_name,
    is_input_pipeline,
)
from cnnx.sources.graphdef.output_detection import find_feeds, find_outputs
from cnnx.sources.graphdef.specs import infer_shape_from_consumers, infer_spec
from cnnx.sources.graphdef.training_op_detection import find_dropouts, find_training_flags
from cnnx.sources.graphdef.variable_accesses import find_state_accesses
from cnnx.sources.load_options import (
    UNNAMED_INPUT,
    LoadOptions,
    Shape,
    make_unknown_name_error,
    resolve_input_names,
)
from cnnx.sources.signature_overrides import convert_fixed_value, to_tensor_shape

_MAX_LISTED = 8
type _Tensors = dict[str, TensorRef]


@dataclass(frozen=True)
class GraphSignature:
    """A graph's declared input and output tensors, by signature key. Both may be empty."""

    inputs: Mapping[str, TensorRef] = field(default_factory=dict)
    outputs: Mapping[str, TensorRef] = field(default_factory=dict)


class ResolvedSignature:
    def __init__(
        self,
        graph: Graph,
        declared: GraphSignature,
        options: LoadOptions,
        versions: Any,
        is_tf1: bool,
    ):
        self._graph, self._options, self._versions = graph, options, versions
        self._signature, self._aliases = declared, {**declared.outputs, **declared.inputs}
        self.notes: list[str] = []
        overrides = options.overrides
        named = dict(map(self._resolve_name, overrides.inputs))
        explicit = {self._resolve_name(name)[1]: value for name, value in overrides.values.items()}
        dropouts = list(find_dropouts(graph)) if is_tf1 else []
        automatic: dict[TensorRef, Any] = dict(find_training_flags(graph))
        automatic |= dict(dropout.rate_feed for dropout in dropouts if dropout.rate_feed)
        values = {t: value for t, value in automatic.items() if t not in named.values()} | explicit
        # Dropout that the user enables stays in the graph, and is exported as a random op.
        self.dropouts = [
            d for d in dropouts if not d.rate_feed or values.get(d.rate_feed[0]) == d.rate_feed[1]
        ]
        self.outputs = self._resolve_outputs(list(named.values()), set(values))
        stops = [*named.values(), *values, *find_pipeline_outputs(graph)]
        fetched = [tensor.node for tensor in self.outputs.values() if tensor not in stops]
        declared_outputs = [tensor.node for tensor in declared.outputs.values()]
        self.state_accesses = find_state_accesses(graph, declared_outputs, fetched, stops)
        fetched += self.state_accesses
        ancestors = graph.find_ancestors(fetched, stops, follow_controls=False)
        consumed = {tensor for name in ancestors for tensor in graph[name].inputs}
        consumed |= set(self.outputs.values())
        self.fixed_values = {
            tensor: convert_fixed_value(str(tensor), value, self._infer_spec(tensor))
            for tensor, value in values.items()
            if tensor in consumed
        }
        self.inputs = self._resolve_inputs(named, consumed)
        self.shapes = self._resolve_shapes()
        self.input_specs = [self._make_spec(name, tensor) for name, tensor in self.inputs.items()]
        defaults = {t: x.tolist() for t, x in self.fixed_values.items() if t not in explicit}
        if text := ", ".join(f"{t} = {json.dumps(value)}" for t, value in defaults.items()):
            self.notes.append(f"Set for inference: {text}. Override with {format_option('set')}.")

    def _resolve_name(self, name: str) -> tuple[str, TensorRef]:
        """Resolve `name` as a signature key, a tensor name, a name suffix or a layer name."""
        graph, ref = self._graph, TensorRef.parse(name)
        if name in self._aliases:
            return name, self._aliases[name]
        matches = [ref.node] if ref.node in graph.nodes else []
        matches = matches or [n for n in graph.nodes if n.endswith(f"/{ref.node}")]
        if not matches:
            fed = graph.find_descendants(t.node for t in find_feeds(graph, set(graph.nodes)))
            in_scope = {n for n in fed if f"/{name}/" in f"/{n}"}
            exits = {n for n in in_scope if any(c.name not in in_scope for c in graph.consumers[n])}
            matches = [n for n in graph.nodes if n in exits]
        if not matches:
            scopes = {part for node in graph.nodes for part in node.split("/")[:-1]}
            candidates = [*self._aliases, *graph.nodes, *sorted(scopes)]
            raise make_unknown_name_error(name, candidates, "tensor")
        if len(matches) > 1:  # Each signature of a SavedModel has its own copy of the layers.
            reachable = graph.find_descendants(t.node for t in self._signature.inputs.values())
            matches = [node for node in matches if node in reachable] or matches
        if len(matches) > 1:
            listing = self._format_tensors(map(TensorRef, matches))
            raise CnnxError(f"{name!r} matches several tensors. Specify one of them:\n{listing}")
        return name.replace(":", "_"), TensorRef(matches[0], ref.port)

    def _resolve_outputs(self, inputs: list[TensorRef], fixed: set[TensorRef]) -> _Tensors:
        if names := self._options.overrides.outputs:
            return dict(map(self._resolve_name, names))
        if self._signature.outputs:
            return dict(self._signature.outputs)
        candidates = find_outputs(self._graph, inputs, fixed)
        names = tuple(map(str, candidates.outputs))
        if not names:
            raise CnnxError(
                "No tensor of the graph depends on a placeholder or an iterator. "
                f"Specify {format_option('inputs')} and {format_option('outputs')}."
            )
        if not candidates.is_unambiguous:
            listing = self._format_tensors(candidates.outputs)
            command = self._options.format_command(outputs=names[:_MAX_LISTED])
            raise CnnxError(f"The output is ambiguous:\n{listing}\nChoose among them:\n  {command}")
        note = f"Chose the output{'s' * (len(names) > 1)} {', '.join(names)}."
        self.notes.append(f"{note} Choose others with {format_option('outputs')}.")
        return dict(zip(names, candidates.outputs, strict=True))

    def _resolve_inputs(self, named: _Tensors, consumed: set[TensorRef]) -> _Tensors:
        if unused := [name for name, tensor in named.items() if tensor not in consumed]:
            raise CnnxError(
                f"The outputs do not depend on {', '.join(unused)}. "
                f"Check {format_option('inputs')} and {format_option('outputs')}."
            )
        keys = {tensor: key for key, tensor in self._signature.inputs.items()}
        resolved = {*self.fixed_values, *named.values()}
        # A signature's input may be any tensor, including a placeholder with a default.
        feeds = [t for t in keys if t in consumed and t not in resolved]
        fetched = [t.node for t in self.outputs.values() if t not in resolved] + self.state_accesses
        stops = [*resolved, *feeds, *find_pipeline_outputs(self._graph)]
        ancestors = self._graph.find_ancestors(fetched, stops, follow_controls=False)
        feeds += [t for t in find_feeds(self._graph, ancestors) if t not in (*resolved, *feeds)]
        detected = {keys.get(t) or get_input_name(self._graph, t): t for t in feeds}
        if named and detected:
            names = (*self._options.overrides.inputs, *(keys.get(t, str(t)) for t in feeds))
            command = self._options.format_command(inputs=names)
            raise CnnxError(
                f"The outputs also depend on:\n{self._format_tensors(feeds)}\nAssign each a value "
                f"with {format_option('set')}, or make it an input:\n  {command}"
            )
        piped = {
            n: t for n, t in detected.items() if is_input_pipeline(self._graph, self._graph[t])
        }
        self._aliases |= piped
        if piped:
            ops = ", ".join(dict.fromkeys(self._graph[tensor].op for tensor in piped.values()))
            note = (
                f"Removed the input pipeline ({ops}). Feed its outputs: {format_list(list(piped))}."
            )
            self.notes.append(note)
        return named or detected

    def _resolve_shapes(self) -> dict[str, Shape]:
        """Return the shape overrides, keyed by the input names of the exported model."""
        names = {tensor: name for name, tensor in self.inputs.items()}
        shapes = {
            name if name == UNNAMED_INPUT else names.get(self._resolve_name(name)[1], name): shape
            for name, shape in self._options.overrides.shapes.items()
        }
        return resolve_input_names(shapes, list(self.inputs))

    def _make_spec(self, name: str, tensor: TensorRef) -> tf.TensorSpec:
        spec = self._infer_spec(tensor)
        shape = to_tensor_shape(self.shapes[name]) if name in self.shapes else spec.shape
        if shape.rank is None:
            shape = tf.TensorShape(self._infer_shape(name, tensor, spec.dtype))
        return tf.TensorSpec(shape, spec.dtype, name)

    def _infer_shape(self, name: str, tensor: TensorRef, dtype: tf.DType) -> list[int | None]:
        if (shape := infer_shape_from_consumers(self._graph, tensor)) is not None:
            return shape
        samples, index = self._options.samples, list(self.inputs).index(name)
        if samples is not None and index < len(samples.arrays):
            sample = samples.arrays[samples.names.index(name) if name in samples.names else index]
            return [None, *sample.shape[1:]][: sample.ndim]
        node = self._graph[tensor]
        # Old GraphDefs serialize a scalar shape and an unknown shape identically.
        is_empty = "shape" in node.attr and not node.attr["shape"].shape.unknown_rank
        if dtype == tf.string or (node.op in PLACEHOLDER_OPS and is_empty):
            return []
        example = {**self._options.overrides.shapes, name: ("N", 224, 224, 3)}
        raise CnnxError(
            f"The graph does not declare the shape of input {name!r}. Specify it, for example:\n"
            f"  {self._options.format_command(shapes=example)}"
        )

    def _infer_spec(self, tensor: TensorRef) -> tf.TensorSpec:
        return infer_spec(self._graph, tensor, self._versions)

    def _format_tensors(self, tensors: Iterable[TensorRef]) -> str:
        all_tensors = list(tensors)
        specs = {tensor: self._infer_spec(tensor) for tensor in all_tensors[:_MAX_LISTED]}
        lines = [f"  {t}: {s.dtype.name} {s.shape} ({self._graph[t].op})" for t, s in specs.items()]
        omitted_count = len(all_tensors) - len(lines)
        return "\n".join(lines + [f"  and {omitted_count} more"] * bool(omitted_count))
