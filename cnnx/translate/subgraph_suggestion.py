"""Find inputs and outputs that exclude the untranslated ops, and keep every layer with weights."""

from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir

from cnnx.errors import Cut
from cnnx.graphs.op_traits import WEIGHTED_OPS
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.values import get_dims, get_rank, get_subgraphs, is_float
from cnnx.source_protocol import TENSOR_MAP_KEY
from cnnx.sources.traced_source import TracedSource
from cnnx.translate.graph_translator import HANDLER_EXCEPTION, UNTRANSLATED_DOMAIN, find_closure

type _Names = Mapping[ir.Value, str]
type _Nodes = set[ir.Node]
_MAX_NEW_NAMES = 16


def list_cuts(graph: ir.Graph, source: TracedSource) -> list[tuple[Cut, int]]:
    """Return the `candidates` of an `UnsupportedOpsError`, in order of preference."""
    analysis = _CutAnalysis(graph)
    if not analysis.is_separable:
        return []
    cuts = [analysis.find_cut(names) for names in _iterate_namings(graph, source)]
    count = count_weighted_nodes(graph)
    return [(cut, count) for index, cut in enumerate(cuts) if cut and cut not in cuts[:index]]


def count_weighted_nodes(graph: ir.Graph) -> int:
    return sum(map(_has_weights, graph))


def _iterate_namings(graph: ir.Graph, source: TracedSource) -> Iterator[_Names]:
    """Yield names for the values at which a cut is possible: by layer, by op, and by op path."""
    paths: dict[ir.Value, str] = {}
    for name, value in graph.meta[TENSOR_MAP_KEY].items():
        # A tensor list and its stack are one value, but only the stack can be an input.
        is_preferred = value not in paths or "TensorListStack" in name
        if is_preferred and (node := value.producer()) is not None and node.graph is graph:
            paths[value] = name.removesuffix(":0")

    def get_layer(node: ir.Node | None) -> str:
        path = get_layers(node)[0] if node else ""
        return path if source.keras_model is None else path.partition("/")[0]

    def is_layer_output(value: ir.Value) -> bool:
        consumers = [node for node in value.consumers() if node.outputs[0] not in graph.outputs]
        return get_layer(value.producer()) not in map(get_layer, consumers)

    if source.layers:
        yield {value: get_layer(value.producer()) for value in filter(is_layer_output, paths)}
    # An op that TensorFlow 2 no longer has is imported as a scope with the op's name.
    for components in (slice(-1, None), slice(-2, None), slice(None), slice(-2, -1), slice(-1)):
        yield {
            value: "/".join(path.split("/")[components]) or path for value, path in paths.items()
        }


def _list_nested_nodes(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in get_subgraphs(node) for inner in body.all_nodes())]


def _is_untranslated(node: ir.Node) -> bool:
    """A handler that crashed on an earlier op's placeholder works once that op is excluded."""
    nodes = _list_nested_nodes(node)
    return any(n.domain == UNTRANSLATED_DOMAIN and HANDLER_EXCEPTION not in n.meta for n in nodes)


def _has_weights(node: ir.Node) -> bool:
    if get_subgraphs(node):
        # The MatMul in a loop that decodes images is more likely a resize than a layer.
        ignored = "MatMul" if _is_untranslated(node) else ""
        return any(_has_weights(n) for n in _list_nested_nodes(node)[1:] if n.op_type != ignored)
    constants = [x for x in node.inputs if x and x.is_initializer() and is_float(x)]
    if node.op_type == "Gather" or node.domain == UNTRANSLATED_DOMAIN:
        return any((get_rank(value) or 0) > 1 for value in constants)
    return node.op_type in WEIGHTED_OPS


class _CutAnalysis:
    """The main graph's dependencies, where a Loop or If depends on the values that it captures."""

    def __init__(self, graph: ir.Graph):
        self._graph = graph
        self._operands = {
            node: [x for n in _list_nested_nodes(node) for x in n.inputs if x and x.graph is graph]
            for node in graph
        }
        self._consumers: dict[ir.Value, list[ir.Node]] = {}
        self._inputs: dict[ir.Value, frozenset[ir.Value]] = {
            x: frozenset([x]) for x in graph.inputs
        }
        for node, operands in self._operands.items():
            for value in operands:
                self._consumers.setdefault(value, []).append(node)
            inputs = frozenset().union(*(self._inputs.get(x, ()) for x in operands))
            self._inputs |= dict.fromkeys(node.outputs, inputs)
        untranslated, self._layers = (
            set(filter(_is_untranslated, graph)),
            set(filter(_has_weights, graph)),
        )
        self._preprocessing = untranslated & self._find_ancestors(self._layers)
        self._postprocessing = untranslated - self._preprocessing
        self._after_layers = self._find_descendants(self._layers)

    @property
    def is_separable(self) -> bool:
        """False if an untranslated op has weights, computes weights or is between two layers."""
        is_constant = any(not self._inputs[node.outputs[0]] for node in self._live_preprocessing)
        return (
            bool(self._layers) and not is_constant and not self._preprocessing & self._after_layers
        )

    @property
    def _live_preprocessing(self) -> _Nodes:
        """The preprocessing ops that no later one makes redundant, such as a table's creation."""
        producers = (x.producer() for node in self._preprocessing for x in self._operands[node])
        return self._preprocessing - self._find_ancestors(filter(None, producers))

    def find_cut(self, names: _Names) -> Cut:
        names = {value: name for value, name in names.items() if get_dims(value) is not None}
        dropped = self._find_ancestors(self._preprocessing)
        for inputs in {self._inputs[node.outputs[0]] for node in self._live_preprocessing}:
            dropped |= self._extend_preprocessing(inputs, names)
        outputs = self._select_outputs(names, dropped)
        new_inputs = self._list_exits(dropped)
        roots = (value.producer() for value in outputs)
        kept = find_closure(filter(None, roots), lambda n: self._list_producers(n, new_inputs))
        consumed = {value for node in kept for value in self._operands[node]}
        new_inputs = [value for value in new_inputs if value in consumed]
        new_values = [value for value in (*new_inputs, *outputs) if not value.is_graph_output()]
        new_names = {names.get(value) for value in new_values}
        is_named = None not in new_names and len(new_values) == len(new_names) <= _MAX_NEW_NAMES
        if (
            not is_named
            or not kept >= self._layers
            or kept & (self._preprocessing | self._postprocessing)
        ):
            return {}
        old_inputs = [value for value in self._graph.inputs if value in consumed]
        selected = {"inputs": old_inputs + new_inputs, "outputs": outputs}
        return {
            key: tuple(names[x] if x in new_values else str(x.name) for x in values)
            for key, values in selected.items()
            if values != list(getattr(self._graph, key))
        }

    def _extend_preprocessing(self, inputs: frozenset[ir.Value], names: _Names) -> _Nodes:
        """Return the nodes to drop for the ops that read `inputs`, minimizing the input count."""
        roots = [node for node in self._preprocessing if self._inputs[node.outputs[0]] == inputs]
        dropped, following = self._find_ancestors(roots), self._find_descendants(roots)
        following -= dropped | self._after_layers
        steps = [n for n in self._graph if n in following and self._inputs[n.outputs[0]] <= inputs]
        is_encoded = all(value.dtype == ir.DataType.STRING for value in inputs)

        def compute_cost(count: int) -> tuple[bool, int, bool]:
            nodes = self._find_ancestors([*roots, *steps[:count]])
            exits = self._list_exits(nodes)
            # An encoded input should not remain only because a later op reads its batch size.
            values = (*inputs, *(y for node in nodes for y in node.outputs if self._inputs[y]))
            leak_count = is_encoded * sum(self._is_read_outside(value, nodes) for value in values)
            # An image with a dynamic channel count cannot be generated for verification.
            shapes = [shape for shape in map(get_dims, exits) if shape and len(shape) > 2]
            has_dynamic_channels = any(isinstance(shape[-1], str) for shape in shapes)
            return (
                any(value not in names for value in exits),
                max(len(exits), leak_count),
                has_dynamic_channels,
            )

        count = min(range(len(steps) + 1), key=compute_cost)
        return self._find_ancestors([*roots, *steps[:count]])

    def _list_exits(self, dropped: _Nodes) -> list[ir.Value]:
        """Return the results of preprocessing that leave `dropped`; the others are recomputed."""
        nodes = dropped & self._find_descendants(self._preprocessing, dropped)
        values = (value for node in self._graph if node in nodes for value in node.outputs)
        return [value for value in values if self._is_read_outside(value, dropped)]

    def _is_read_outside(self, value: ir.Value, nodes: _Nodes) -> bool:
        return not nodes.issuperset(self._consumers.get(value, ()))

    def _select_outputs(self, names: _Names, preprocessing: _Nodes) -> list[ir.Value]:
        """Keep each computable output, and replace the others by the last results of the layers."""
        dropped = self._find_descendants(self._postprocessing)
        # A shape depends on a layer, but holds none of its results.
        shapes = {node for node in self._graph if node.op_type in ("Shape", "Size")}
        results = self._find_descendants(self._layers, set(self._graph) - shapes)
        outputs = [
            value
            for value in self._graph.outputs
            if (node := value.producer())
            and node not in dropped
            and not preprocessing.intersection(self._list_producers(node))
        ]
        selected = {self._operands[node][0] for x in outputs if (node := x.producer())}

        def list_dropped_producers(node: ir.Node) -> list[ir.Node]:
            values = (x for x in self._operands[node] if x not in names and x not in selected)
            return [p for x in values if (p := x.producer()) in results - self._layers]

        dropped = find_closure(dropped, list_dropped_producers)
        operands = {value for node in dropped for value in self._operands[node]} - selected
        nodes = (node for node in self._graph if node in results and node not in dropped)
        return outputs + [value for node in nodes for value in node.outputs if value in operands]

    def _list_producers(self, node: ir.Node, stops: Iterable[ir.Value] = ()) -> list[ir.Node]:
        return [p for x in self._operands[node] if x not in stops and (p := x.producer())]

    def _find_ancestors(self, nodes: Iterable[ir.Node]) -> _Nodes:
        return find_closure(nodes, self._list_producers)

    def _find_descendants(self, nodes: Iterable[ir.Node], scope: _Nodes | None = None) -> _Nodes:
        def list_consumers(node: ir.Node) -> list[ir.Node]:
            consumers = (n for value in node.outputs for n in self._consumers.get(value, ()))
            return [n for n in consumers if scope is None or n in scope]

        return find_closure(nodes, list_consumers)
