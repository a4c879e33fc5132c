"""Guess which values of a file hold the source's activations, by their content."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np
import onnx_ir as ir

from cnnx.graphs.provenance import LAYOUT_OPS
from cnnx.graphs.values import get_constant
from cnnx.source_protocol import LayerActivation
from cnnx.tensor_spec import Arrays
from cnnx.verification.layerwise.alignment import (
    Alignment,
    SubstitutionHook,
    TensorMatch,
    TensorMatches,
)
from cnnx.verification.layerwise.layout_mapping import LayoutMapping, Shape, find_layout_mappings
from cnnx.verification.reference_graph import ReferenceGraph
from cnnx.verification.tolerance.error_metrics import ErrorStatistics, is_degenerate

# Two tensors match up to this relative error. A later check compares it with the rounding error.
MAX_MATCH_ERROR = 1e-5
_MAX_DISTANCE = 0.5
_FALSE_MATCH_RATE = 1e-4  # The probability that two unrelated tensors become a candidate match.
_MAX_SORTED_RESIDUAL = 1e-3  # The fraction of the error that may remain after sorting the rows.
_SKETCH_SIZE = 256
_MAX_TRIES = 3

type _Candidates = Mapping[ir.Value, list[TensorMatch]]


def search_alignment(
    file: ReferenceGraph, feeds: Arrays, known: TensorMatches, index: ActivationIndex
) -> Alignment:
    """Match the equal values, and then those candidates that may be a layer with a defect."""

    def run_search(guesses: TensorMatches) -> tuple[Alignment, _Candidates]:
        hook = SearchHook(file.model.graph, {**guesses, **known}, index)
        return Alignment.from_run(file, feeds, hook), hook.candidates

    alignment, candidates = run_search({})
    dependents = defaultdict(list)
    for output, subgraph in alignment.subgraphs.items():
        for value in (v for node in subgraph.nodes for v in node.outputs if v in candidates):
            dependents[value].append(output)
    kept, suspects, has_skipped = {}, [], False
    split_outputs: set[ir.Value] = set()
    for value, outputs in dependents.items():
        if not split_outputs.isdisjoint(outputs):
            has_skipped = True  # The kept candidate before it may explain its difference.
        elif not _are_matching(alignment, outputs):
            suspects += [(value, match) for match in candidates[value]]
        else:
            # A false candidate would corrupt a subgraph that is correct without it.
            for match in candidates[value]:
                added = {value: match} | {v: alignment.matches[v] for v in outputs}
                if _are_matching(extended := alignment.replace_matches((), added), outputs):
                    alignment, kept[value] = extended, match
                    split_outputs.update(outputs)
                    break
    if not suspects:
        return run_search(kept)[0] if has_skipped else alignment
    # After a defect nothing is equal, until the substitution of the right candidate corrects it.
    for value, match in suspects[:_MAX_TRIES]:
        trial, _ = run_search(kept | {value: match})
        if _are_matching(trial, [v for v in known if v in trial.errors]):
            return trial
    return run_search(kept | dict(reversed(suspects)))[0]


def _are_matching(alignment: Alignment, values: list[ir.Value]) -> bool:
    return all(alignment.errors[value].relative_error <= MAX_MATCH_ERROR for value in values)


def iterate_candidates(
    values: Mapping[ir.Value, np.ndarray], layers: Sequence[LayerActivation]
) -> Iterator[tuple[ir.Value, TensorMatch]]:
    """Yield each pair of a value and a layer whose shapes are compatible."""
    for value, x in values.items():
        for layer in layers if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size else ():
            for mapping in find_layout_mappings(x.shape, layer.array.shape)[:1]:
                yield value, TensorMatch(layer, mapping)


class ActivationIndex:
    """Samples of the source's activations, to compare one value with all of them at once."""

    def __init__(self, layers: Sequence[LayerActivation]):
        self._by_shape: dict[Shape, list[LayerActivation]] = defaultdict(list)
        self._order = {layer: index for index, layer in enumerate(layers)}
        for layer in layers:
            # Constant activations would match each other anywhere in the network.
            if layer.array.dtype.kind == "f" and not is_degenerate(layer.array):
                self._by_shape[layer.array.shape].append(layer)
        self._sketches: dict[Shape, _Sketches] = {}
        self._mappings: dict[Shape, list[tuple[LayoutMapping, _Sketches]]] = {}

    def find_nearest_matches(self, x: np.ndarray) -> list[tuple[float, TensorMatch]]:
        """Return the matches nearest to `x` with their distances, if any is near enough."""
        if x.shape not in self._mappings:
            self._mappings[x.shape] = list(self._find_mappings(x.shape))
        candidates = []
        for mapping, sketches in self._mappings[x.shape]:
            view = mapping.get_view(x)
            distances = sketches.compute_distances(_compute_sketch(view))
            cutoff = _MAX_DISTANCE * math.pow(_FALSE_MATCH_RATE, 1 / max(view.size - 1, 1))
            for i in np.flatnonzero(distances <= min(cutoff, 2 * distances.min())):
                candidates.append((distances[i], TensorMatch(sketches.activations[i], mapping)))
        best = min((distance for distance, _ in candidates), default=0)
        ties = [pair for pair in candidates if pair[0] <= 2 * best]
        # Among layers with equal values, such as a layer and its Flatten, the earliest is first.
        return sorted(ties, key=lambda p: (max(p[0], 1.01 * best), self._order[p[1].activation]))

    def _find_mappings(self, shape: Shape) -> Iterator[tuple[LayoutMapping, _Sketches]]:
        for layer_shape, layers in self._by_shape.items():
            for mapping in find_layout_mappings(shape, layer_shape):
                if layer_shape not in self._sketches:
                    self._sketches[layer_shape] = _Sketches(layers)
                yield mapping, self._sketches[layer_shape]


class _Sketches:
    _MIN_DISTANCE = 3e-8  # The rounding error of a distance that is computed from sums of squares.

    def __init__(self, layers: list[LayerActivation]):
        self.activations = layers
        self._rows = np.stack([_compute_sketch(y.array) for y in layers])
        self._sums, self._squares = self._rows.sum(1), np.square(self._rows).sum(1)

    def compute_distances(self, x: np.ndarray) -> np.ndarray:
        """Return relative distances, discounting a constant offset, which a softmax would mask."""
        squared = np.maximum(self._squares - 2 * self._rows @ x + x @ x, 0)
        offset = np.square(self._sums - x.sum()) / len(x) if len(x) > 1 else np.zeros(1)
        variance = self._squares - np.square(self._sums) / len(x)
        with np.errstate(all="ignore"):
            relative = np.sqrt(np.where(squared > 0, squared / self._squares, 0))
            centered = np.sqrt(abs(squared - offset) / variance) + 1e-3 * np.minimum(relative, 1)
        return np.maximum(np.fmin(relative, centered), self._MIN_DISTANCE)


def _compute_sketch(array: np.ndarray) -> np.ndarray:
    sample = array.flat[_get_sample_indices(array.size)].astype("float64")
    return sample if np.isfinite(sample).all() else np.nan_to_num(sample, nan=0, posinf=0, neginf=0)


@lru_cache(maxsize=1 << 10)
def _get_sample_indices(size: int) -> np.ndarray:
    return (
        np.arange(size)
        if size <= _SKETCH_SIZE
        else np.random.default_rng(0).choice(size, _SKETCH_SIZE)
    )


class SearchHook(SubstitutionHook):
    """Also substitutes each value that equals an activation outside of `known` and `matched`.

    A value that is only near an activation becomes a candidate: it may be that layer with a defect,
    or an intermediate result.
    """

    def __init__(
        self,
        graph: ir.Graph,
        known: TensorMatches,
        index: ActivationIndex,
        matched: Iterable[LayerActivation] = (),
    ):
        super().__init__(graph, known)
        self._index = index
        self._matched = {*matched, *(match.activation for match in known.values())}
        self._candidates: dict[LayerActivation, tuple[float, ir.Value, TensorMatch]] = {}

    @property
    def candidates(self) -> _Candidates:
        """For each activation without a match, the nearest value. A value's nearest is first."""
        candidates = defaultdict(list)
        for _, value, match in sorted(self._candidates.values(), key=lambda entry: entry[0]):
            if match.activation not in self._matched:
                candidates[value].append(match)
        return dict(candidates)

    def _match_value(
        self, value: ir.Value, x: np.ndarray
    ) -> tuple[TensorMatch, ErrorStatistics] | None:
        if (known := self._known.get(value)) is not None:
            if value.is_graph_output() and known.activation.array.dtype.kind == "f":
                # An activation that an output only transposes or reshapes needs no other match.
                nearest = self._index.find_nearest_matches(known.activation.array)
                self._matched.update(
                    m.activation for error, m in nearest if error <= MAX_MATCH_ERROR
                )
            return known, known.measure_error(x)
        if x.dtype.kind != "f" or not x.size:
            return None
        nearest = self._index.find_nearest_matches(x)
        unmatched = [(distance, m) for distance, m in nearest if m.activation not in self._matched]
        for match in (m for distance, m in unmatched[:_MAX_TRIES] if distance <= MAX_MATCH_ERROR):
            if (statistics := match.measure_error(x)).relative_error <= MAX_MATCH_ERROR:
                if _has_pending_bias(value, 10 * MAX_MATCH_ERROR * statistics.magnitude.rms):
                    return None
                self._matched.add(match.activation)
                return match, statistics
        for distance, match in unmatched[:_MAX_TRIES]:
            best, *_ = self._candidates.get(match.activation, (math.inf,))
            if distance < best and not _is_reordered(x, match):
                self._candidates[match.activation] = distance, value, match
        return None


def _is_reordered(x: np.ndarray, match: TensorMatch) -> bool:
    """Return whether `x` has the expected rows in another order.

    Only a later value shows whether that order is a defect. Rows are tested in both layouts.
    """
    expected, actual = match.align_arrays(x)
    return x.ndim > 0 and (_has_same_rows(x, match.onnx_array) or _has_same_rows(actual, expected))


def _has_same_rows(x: np.ndarray, y: np.ndarray) -> bool:
    x, y = (array.reshape(-1, *x.shape[-1:]) for array in (x, y))
    limit = _MAX_SORTED_RESIDUAL * ErrorStatistics.from_arrays(x, y).error.rms
    # Comparing the means first usually avoids the sort.
    if not ErrorStatistics.from_arrays(x.mean(0), y.mean(0, dtype=x.dtype)).error.rms < limit:
        return False
    return ErrorStatistics.from_arrays(np.sort(x, 0), np.sort(y, 0)).error.rms < limit


def _has_pending_bias(value: ir.Value, limit: float) -> bool:
    """Return whether a bias below `limit` follows, as training leaves before a BatchNorm."""
    while len(users := value.consumers()) == 1 and users[0].op_type in LAYOUT_OPS:
        value = users[0].outputs[0]
    if len(users) != 1 or users[0].op_type != "Add":
        return False
    biases = (bias for bias in map(get_constant, users[0].inputs) if bias is not None)
    return any(bias.size > 1 and 0 < np.abs(bias).max() < limit for bias in biases)
