"""Run several models on the same samples in one pass, and compare their predictions."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cnnx.data import Feeds, Samples
from cnnx.data.labels import Labels
from cnnx.errors import CnnxError
from cnnx.evaluation.comparison import Comparison
from cnnx.evaluation.decoding import OutputDecoder, Predictions
from cnnx.evaluation.evaluated_model import EvaluatedModel
from cnnx.evaluation.output_matching import check_class_count, match_output
from cnnx.evaluation.results import Evaluation
from cnnx.messages import format_list, format_option
from cnnx.options import Task
from cnnx.progress import Progress, ProgressEvent
from cnnx.tensor_spec import Arrays

# Batches of fewer predicted values are merged, because the metrics cost more per call than per row.
_MIN_BATCH_VALUES = 256


class _Batch(NamedTuple):
    indices: np.ndarray
    predictions: Predictions
    sample_shape: tuple[int, ...]  # Of the output.

    def select_rows(self, rows: np.ndarray) -> _Batch:
        return _Batch(self.indices[rows], self.predictions.select_rows(rows), self.sample_shape)


class Evaluator:
    """Call `add_samples` for each consecutive part of the data, and then `create_evaluation`."""

    def __init__(
        self,
        models: Sequence[EvaluatedModel],
        class_names: tuple[str, ...],
        task: Task,
        output_name: str | None,
        has_thumbnails: bool,
        has_min_accuracy: bool,
    ):
        self._has_min_accuracy = has_min_accuracy
        self._models, self._class_names, self._task = models, class_names, task
        self._output_name, self._has_thumbnails = output_name, has_thumbnails
        self._decoders: list[OutputDecoder] = []
        self._comparison: Comparison | None = None
        self._offset = 0
        # Dicts remove the repetitions, which come from several models and parts.
        self._skipped: dict[str, None] = {}
        self._notes: dict[str, None] = {}

    def add_samples(
        self, samples: Samples, labels: Labels | None, progress: Progress, is_whole: bool
    ) -> None:
        """Run the models on `samples`, which are all of the data if `is_whole`."""
        all_feeds = [model.match_inputs(samples) for model in self._models]
        feeds, count = all_feeds[0], all_feeds[0].sample_count
        if labels is not None:
            labels.check_count(count)
            self._notes |= dict.fromkeys(labels.notes)
        with ExitStack() as stack:
            streams = [
                self._start_stream(index, stack, model_feeds, labels)
                for index, model_feeds in enumerate(all_feeds)
            ]
            comparison = self._comparison = self._comparison or self._create_comparison(labels)
            if labels and labels.class_names not in ((), self._class_names):
                raise CnnxError(
                    f"The class names differ between batches: {format_list(labels.class_names)}. "
                    f"List all of them with {format_option('classes')}."
                )
            for batches in _align_streams(streams):
                indices, shape = batches[0].indices, batches[0].sample_shape
                rows = self._decoders[0].read_labels(labels, indices, shape) if labels else None
                files = [feeds.files[index] for index in indices] if feeds.files else []
                comparison.add(
                    self._offset + indices, files, rows, [b.predictions for b in batches]
                )
                completed = self._offset + int(indices[-1]) + 1
                progress(ProgressEvent("Evaluating", completed, count if is_whole else None))
        if self._has_thumbnails:
            comparison.add_thumbnails(feeds, self._offset)
        self._offset += count
        skipped = {index: text for f in all_feeds for index, text in f.skipped.items()}
        if len(skipped) == count:
            raise CnnxError(f"No image could be read by every model. {skipped[0]}")
        self._skipped |= dict.fromkeys(text for _, text in sorted(skipped.items()))
        self._notes |= dict.fromkeys(n for f in all_feeds for n in replace(f, skipped={}).notes)

    def create_evaluation(self) -> Evaluation:
        assert self._comparison is not None
        evaluation = self._comparison.create_evaluation()
        evaluation.skipped = list(self._skipped)
        evaluation.notes[:0] = [*self._notes, *(n for m in self._models for n in m.collect_notes())]
        return evaluation

    def _start_stream(
        self, index: int, stack: ExitStack, feeds: Feeds, labels: Labels | None
    ) -> Iterator[_Batch]:
        model = self._models[index]
        batches = stack.enter_context(closing(model.run_batches(feeds)))
        if (first := next(batches, None)) is None:
            raise CnnxError(f"No image could be read. {next(iter(feeds.skipped.values()))}")
        if index == len(self._decoders):
            self._decoders.append(self._select_decoder(model, first[1], labels))
        decoder, order = self._decoders[index], self._get_class_order(model)
        decoded = (
            _Batch(indices, _reorder(decoder.decode_outputs(y), order), y[decoder.name].shape[1:])
            for indices, y in itertools.chain([first], batches)
        )
        return _merge_batches(decoded) if decoder.task is Task.CLASSIFICATION else decoded

    def _select_decoder(
        self, model: EvaluatedModel, outputs: Arrays, labels: Labels | None
    ) -> OutputDecoder:
        task, name = self._task, self._output_name
        if self._decoders:
            task = self._decoders[0].task
            name = name or self._decoders[0].name
            name = name if name in outputs else None  # Formats name their outputs differently.
        try:
            decoder = match_output(model.graph, outputs, labels, task, name)
            if self._class_names and decoder.task is not Task.REGRESSION:
                check_class_count(decoder, self._class_names, format_option("classes"))
                decoder = replace(decoder, class_count=len(self._class_names))
        except CnnxError as error:
            raise CnnxError(f"Cannot evaluate {model.name}. {error}") from error
        if self._has_min_accuracy and decoder.task is Task.REGRESSION:
            raise CnnxError(
                f"The labels make {model.name} a regression, which has no accuracy. "
                f"Omit {format_option('min_accuracy')}."
            )
        for other, expected in zip(self._models, self._decoders, strict=False):
            if len({decoder.class_count, expected.class_count} - {None}) > 1:
                raise CnnxError(
                    f"{model.name} has {decoder.class_count:,} classes, but {other.name} has "
                    f"{expected.class_count:,}. Evaluate them separately."
                )
        if decoder.is_binary and not decoder.threshold:
            self._notes[
                f"Output {decoder.name!r} of {model.name} is not a sigmoid, so it is read as a "
                "logit: a value above 0 is class 1."
            ] = None
        return decoder

    def _get_class_order(self, model: EvaluatedModel) -> np.ndarray | None:
        """Map the class indices of a file that records the same names in another order."""
        if model.class_names in ((), self._class_names):
            return None
        return np.array([*map(self._class_names.index, model.class_names), -1])

    def _create_comparison(self, labels: Labels | None) -> Comparison:
        if labels and labels.class_names:
            self._class_names = labels.class_names
        names = [model.name for model in self._models]
        return Comparison(names, self._decoders, self._class_names)


def _reorder(predictions: Predictions, order: np.ndarray | None) -> Predictions:
    if order is None:
        return predictions
    return Predictions(
        order[predictions.values], predictions.confidences, order[predictions.top_classes]
    )


def _merge_batches(batches: Iterator[_Batch]) -> Iterator[_Batch]:
    for first in batches:
        count = _MIN_BATCH_VALUES // len(first.indices)
        group = [first, *itertools.islice(batches, count)]
        fields = zip(*(batch.predictions for batch in group), strict=True)
        indices = np.concatenate([batch.indices for batch in group])
        yield _Batch(indices, Predictions(*map(np.concatenate, fields)), first.sample_shape)


def _align_streams(streams: Sequence[Iterator[_Batch]]) -> Iterator[list[_Batch]]:
    """Yield one batch of each stream, for the same samples. A sample that one skips is omitted."""
    pending = [next(stream, None) for stream in streams]
    while len(batches := [batch for batch in pending if batch is not None]) == len(streams):
        common = functools.reduce(np.intersect1d, (batch.indices for batch in batches))
        if len(common):
            yield [batch.select_rows(np.searchsorted(batch.indices, common)) for batch in batches]
        last = min(batch.indices[-1] for batch in batches)
        pending = [
            batch.select_rows(batch.indices > last) if batch.indices[-1] > last else next(s, None)
            for batch, s in zip(batches, streams, strict=True)
        ]
