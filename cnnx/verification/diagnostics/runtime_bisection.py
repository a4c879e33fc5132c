"""Find the optimization level and the node at which onnxruntime first fails.

Extra outputs would disable a faulty fusion, so the graph is truncated instead, and only the values
that cross the cut become outputs.
"""

import bisect
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cnnx.errors import CnnxError
from cnnx.file_io import PathLike
from cnnx.graphs.provenance import get_node_layer, get_node_name
from cnnx.graphs.subgraph import Subgraph, serialize_subgraph, to_declared_dtype
from cnnx.options import Provider
from cnnx.runtime import Session
from cnnx.tensor_spec import Arrays
from cnnx.verification.cases import Runner
from cnnx.verification.diagnostics.error_patterns import attach_diagnosis
from cnnx.verification.reference_graph import ReferenceGraph
from cnnx.verification.report.reproducer import Reproducer
from cnnx.verification.report.results import Check, Stage, StageFailure
from cnnx.verification.tolerance.comparator import Comparator
from cnnx.verification.tolerance.rounding_model import NoiseModel

_LEVELS = ("disabled", "basic", "extended", "all")
_FUSION_LENGTHS = (1, 2, 4, 8, 16)

type _Fault = tuple[Check, Reproducer]


def find_lowest_failing_level(
    file: PathLike | bytes, provider: Provider, is_correct: Callable[[Runner], bool]
) -> str:
    for level in _LEVELS[:-1]:
        try:
            if not is_correct(Session(file, provider, optimization=level).run):
                return level
        except CnnxError, StageFailure:  # A file may require a higher level to run at all.
            continue
    return _LEVELS[-1]


class NodeBisection:
    def __init__(self, file: ReferenceGraph, provider: Provider, level: str, seed: int):
        self._file, self._provider, self._level, self._seed = file, provider, level, seed
        self._nodes = file.find_subgraph(file.outputs, ()).nodes

    def run(self, feeds: Arrays) -> _Fault | None:
        """Find the first failing node, with the fewest predecessors that reproduce the failure."""
        counts = range(1, len(self._nodes) + 1)
        index = bisect.bisect(counts, False, key=lambda n: bool(self._check_prefix(n, feeds)))
        if index == len(counts):
            return None
        outputs = [value for value in self._nodes[index].outputs if value.name]
        ancestors = self._file.find_subgraph(outputs, ()).nodes
        for length in _FUSION_LENGTHS:
            known = {value for node in ancestors[:-length] for value in node.outputs}
            if fault := self._check_subgraph(self._file.find_subgraph(outputs, known), feeds):
                return fault
        return self._check_prefix(index + 1, feeds)

    def _check_prefix(self, count: int, feeds: Arrays) -> _Fault | None:
        live = {v for node in self._nodes[count:] for v in self._file.schedule.dependencies[node]}
        live.update(self._file.outputs)
        outputs = [value for node in self._nodes[:count] for value in node.outputs if value in live]
        return self._check_subgraph(self._file.find_subgraph(outputs, ()), feeds)

    def _check_subgraph(self, subgraph: Subgraph, feeds: Arrays) -> _Fault | None:
        upstream = self._file.find_subgraph(subgraph.inputs, ())
        arrays = self._file.select_subgraph(upstream).run(feeds, np.float32)
        try:
            inputs = {
                str(v.name): to_declared_dtype(v, arrays[str(v.name)]) for v in subgraph.inputs
            }
            content = serialize_subgraph(self._file.model, subgraph, inputs, {})
            actual = Session(content, self._provider, optimization=self._level).run(inputs)
        except CnnxError, AttributeError:  # The subgraph has a sequence input, or fails to load.
            return None
        if not all(isinstance(y, np.ndarray) for y in actual.values()):
            return None
        comparator = Comparator(
            self._file.select_subgraph(subgraph), [inputs], self._seed, NoiseModel()
        )
        (reference,) = comparator.reference_outputs
        checks = comparator.compare_outputs(Stage.RUNTIME, [list(actual.values())], [reference])
        for output, check, y in zip(subgraph.outputs, checks, reference, strict=True):
            if not check.passed:
                names = tuple(f"{get_node_name(n)} ({n.op_type})" for n in subgraph.nodes)
                layers = tuple(dict.fromkeys(map(get_node_layer, subgraph.nodes)))
                check = replace(check, layers=layers, nodes=names, optimization=self._level)
                check = attach_diagnosis(check, actual[check.output], y, channels_first=True)
                expected = {check.output: to_declared_dtype(output, y)}
                return check, Reproducer(self._file.model, subgraph, inputs, expected)
        return None
