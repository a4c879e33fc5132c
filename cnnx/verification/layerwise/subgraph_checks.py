"""Compare each subgraph's error with the rounding error of the same layers in the baseline."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from cnnx.graphs.provenance import LAYER_OPS, find_main_node, get_node_layer, get_node_name
from cnnx.graphs.subgraph import Subgraph
from cnnx.graphs.values import get_optional_input
from cnnx.source_protocol import LayerActivation
from cnnx.tensor_spec import Arrays
from cnnx.verification.cases import VerificationCase
from cnnx.verification.layerwise.alignment import Alignment
from cnnx.verification.report.results import FAST_PATH_THRESHOLD, Check, Coverage, Stage
from cnnx.verification.tolerance.baseline import Baseline
from cnnx.verification.tolerance.comparator import is_softmax
from cnnx.verification.tolerance.error_metrics import ErrorStatistics, compute_noise_floor, is_zero
from cnnx.verification.tolerance.rounding_model import EPSILON, estimate_dot_product_error


class SubgraphChecker:
    """Unless `measure_all`, a rounding error is measured only if its estimate is inconclusive."""

    def __init__(
        self,
        baseline: Baseline,
        case: VerificationCase,
        baseline_values: Mapping[LayerActivation, ir.Value],
        measure_all: bool,
    ):
        self.baseline, self.case, self.baseline_values = baseline, case, baseline_values
        self._measure_all = measure_all
        self._arrays = case.feeds | {str(v.name): y.array for y, v in baseline_values.items()}
        self._cut_points = WeakKeyDictionary[Alignment, set[ir.Value]]()
        # Alignments share the subgraphs that they have in common, and so these results.
        self._results: dict[int, tuple[Subgraph, Check, list[str]]] = {}

    def check_subgraph(self, alignment: Alignment, output: ir.Value) -> Check:
        return self._get_result(alignment, output)[0]

    def collect_notes(self, alignment: Alignment) -> list[str]:
        return [note for v in alignment.matches for note in self._get_result(alignment, v)[1]]

    def get_baseline_value(self, alignment: Alignment, value: ir.Value) -> ir.Value | None:
        return self.baseline_values.get(alignment.matches[value].activation)

    def get_baseline_feeds(self, subgraph: Subgraph) -> Arrays:
        return {str(value.name): self._arrays[str(value.name)] for value in subgraph.inputs}

    def find_baseline(self, alignment: Alignment, output: ir.Value) -> Subgraph | None:
        """Return the subgraph of the baseline that corresponds to the subgraph of `output`."""
        if alignment not in self._cut_points:
            values = (self.get_baseline_value(alignment, v) for v in alignment.matches)
            self._cut_points[alignment] = set(filter(None, values))
        if (value := self.get_baseline_value(alignment, output)) is None:
            return None
        return self.baseline.graph.find_subgraph([value], self._cut_points[alignment])

    def measure_coverage(self, alignment: Alignment) -> Coverage:
        layers: set[str] = set()
        grouped: set[str] = set()
        for output, subgraph in alignment.subgraphs.items():
            check = self.check_subgraph(alignment, output)
            layers.update(check.layers)
            nodes = (self.find_baseline(alignment, output) or subgraph).nodes
            weighted = (n for n in nodes if n.op_type in LAYER_OPS and _is_float_op(n))
            grouped.update(check.layers if len(set(map(get_node_layer, weighted))) > 1 else ())
        is_active: dict[str, bool] = {}
        for y in self.case.activations or ():
            is_active[y.layer] = is_active.get(y.layer) or not is_zero(y.array)
        dead = [layer for layer in is_active if not is_active[layer] and layer in layers]
        return Coverage(len(layers), len(layers - grouped - set(dead)), tuple(dead))

    def _get_result(self, alignment: Alignment, output: ir.Value) -> tuple[Check, list[str]]:
        subgraph = alignment.subgraphs[output]
        if id(subgraph) not in self._results:
            baseline = self.find_baseline(alignment, output)
            check, notes = self._create_check(alignment, output, baseline)
            check = replace(check, layer=alignment.matches[output].activation.layer)
            self._results[id(subgraph)] = subgraph, annotate_check(check, subgraph, baseline), notes
        return self._results[id(subgraph)][1:]

    def _create_check(
        self, alignment: Alignment, output: ir.Value, baseline: Subgraph | None
    ) -> tuple[Check, list[str]]:
        statistics, match = alignment.errors[output], alignment.matches[output]
        check = estimate_check(statistics, baseline)
        if check.error <= FAST_PATH_THRESHOLD and not self._measure_all and not is_softmax(output):
            return check, []
        subgraph, expected = alignment.subgraphs[output], match.activation.array
        actual = alignment.run_subgraph(subgraph)
        if statistics is ErrorStatistics.SHAPE_MISMATCH:
            return create_shape_mismatch(output, actual, match.mapping.shape), []
        if baseline is not None:
            feeds = self.get_baseline_feeds(baseline)
            comparator = self.baseline.create_comparator([feeds], baseline)
            actual = match.mapping.to_source_layout(actual, expected)
        else:
            file_baseline = replace(self.baseline, graph=alignment.file)
            comparator = file_baseline.create_comparator([alignment.get_feeds(subgraph)], subgraph)
            expected = match.mapping.overlay_activation(actual, expected)
        (check,) = comparator.compare_outputs(Stage.CONVERSION, [[actual]], [[expected]])
        return check, comparator.notes


def estimate_check(statistics: ErrorStatistics, baseline: Subgraph | None) -> Check:
    """Compare with a low estimate of the rounding error: that of the longest dot product."""
    noise = EPSILON
    for node in baseline.nodes if baseline else ():
        kernel = get_optional_input(node, 1)
        if kernel is not None and kernel.shape is not None and kernel.shape.is_static():
            noise = max(noise, estimate_dot_product_error(node, kernel.shape.numpy()))
    error, magnitude = statistics.error, statistics.magnitude
    ratios = error.divide(compute_noise_floor(magnitude, noise))
    max_errors = error.peak, error.divide(magnitude)[1]
    return Check(Stage.CONVERSION, "", "", noise, *ratios, *max_errors, is_noise_measured=False)


def create_shape_mismatch(output: ir.Value, actual: np.ndarray, shape: Collection[int]) -> Check:
    problem = f"output {output.name!r} has shape {list(actual.shape)}, expected {list(shape)}"
    return Check(Stage.CONVERSION, "", "", problem=problem)


def annotate_check(check: Check, subgraph: Subgraph, baseline: Subgraph | None) -> Check:
    """Return `check` with the output and nodes of `subgraph`, and the layers of `baseline`."""
    if nodes := [node for node in (baseline.nodes if baseline else ()) if _is_float_op(node)]:
        layers = tuple(dict.fromkeys(map(get_node_layer, nodes)))
        check = replace(check, layer=get_node_layer(find_main_node(nodes)), layers=layers)
    names = tuple(f"{get_node_name(node)} ({node.op_type})" for node in subgraph.nodes)
    output = str(subgraph.outputs[0].name)
    return replace(check, output=output, layers=check.layers or (check.layer,), nodes=names)


def _is_float_op(node: ir.Node) -> bool:
    """Return False for constants and for shape ops, which may belong to a distant layer."""
    dtype = node.outputs[0].dtype
    return node.op_type != "Constant" and (dtype is None or dtype.is_floating_point())
