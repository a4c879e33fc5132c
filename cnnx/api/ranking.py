"""Select the top-k classes of each sample from the outputs of a model."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cnnx.data.processing_record import INDICES, SCORES, ProcessingRecord
from cnnx.data.results import Ranking, rank_scores, rank_sorted_scores
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike, map_file
from cnnx.messages import format_option
from cnnx.tensor_spec import Arrays

if TYPE_CHECKING:
    import onnx_ir as ir

type _Loader = Callable[[], ir.Graph]


class Ranker:
    """A top-k selector that calls `load_graph` only on demand, since onnx is slow to import."""

    def __init__(
        self,
        path: PathLike,
        load_graph: _Loader,
        top: int,
        names: Sequence[str] | None,
        record: ProcessingRecord,
    ):
        self._load_graph, self._top, self._class_names = load_graph, top, names
        self._sorted_outputs: dict[str, str | None] = {}
        self._index_outputs: list[str] = []
        scores = record.get_file_name(SCORES if record.top else record.scores_output or "")
        self._recorded_scores = scores if record.top or record.classes else None
        self._recorded_indices = indices = record.get_file_name(INDICES)
        if record.top:
            self._sorted_outputs, self._index_outputs = {scores: indices}, [indices]
            self._check_class_count(scores, record.class_count)
        elif not record.classes and map_file(Path(path)).find(b"TopK") >= 0:
            from cnnx.graphs import sorted_outputs

            self._sorted_outputs = sorted_outputs.find_sorted_outputs(load_graph())
            self._index_outputs = sorted_outputs.list_index_outputs(load_graph())
            for output in load_graph().outputs:
                if self._sorted_outputs.get(str(output.name)):
                    self._check_class_count(str(output.name), sorted_outputs.count_classes(output))

    def rank_recorded_output(self, outputs: Arrays) -> dict[str, Ranking]:
        """Rank the output that the file post-processes, unless it has scores for each pixel."""
        names = self._recorded_scores, self._recorded_indices
        try:
            return self.rank_outputs({k: array for k, array in outputs.items() if k in names})
        except CnnxError:
            return {}

    def rank_outputs(self, outputs: Arrays) -> dict[str, Ranking]:
        rankings = {
            name: rank_sorted_scores(outputs[name], outputs[indices], self._top, self._class_names)
            for name, indices in self._sorted_outputs.items()
            if name in outputs and indices is not None and indices in outputs
            if _are_paired_rows(outputs[name], outputs[indices])
        }
        scores = {
            name: self._expand_binary_scores(name, array)
            for name, array in outputs.items()
            if name not in self._sorted_outputs and name not in self._index_outputs
        }
        try:
            return rankings | rank_scores(scores, self._top, self._class_names)
        except CnnxError:
            if not self._sorted_outputs and not self._index_outputs:
                raise
        if not rankings:
            name = next(iter([*self._sorted_outputs, *self._index_outputs]))
            raise CnnxError(
                f"Output {name!r} is already sorted, and the model does not output both scores and "
                f"class indices. Omit {format_option('top')} and {format_option('classes')}."
            )
        return rankings

    def _check_class_count(self, output: str, count: int | None) -> None:
        if self._class_names is not None and count not in (None, len(self._class_names)):
            raise CnnxError(
                f"There are {len(self._class_names)} class names, but output {output!r} is the "
                f"top-k of {count} classes. Provide one name per class, in the model's order."
            )

    def _expand_binary_scores(self, name: str, array: np.ndarray) -> np.ndarray:
        """Convert the single Sigmoid output `p` of a binary classifier to `[1 - p, p]`."""
        if array.size != len(array):
            return array
        if name != self._recorded_scores and name not in self._sigmoid_outputs:
            return array
        probability = array.reshape(-1, 1)
        return np.hstack([1 - probability, probability])

    @cached_property
    def _sigmoid_outputs(self) -> set[str | None]:
        from cnnx.graphs.values import get_producer

        return {y.name for y in self._load_graph().outputs if get_producer(y, "Sigmoid")}


def _are_paired_rows(scores: np.ndarray, indices: np.ndarray) -> bool:
    row_length = scores.size // len(scores)
    return scores.size == indices.size and row_length == max(scores.shape[1:], default=1)
