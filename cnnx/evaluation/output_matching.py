"""Select the output that the labels describe, and infer the task from both."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from cnnx.data.labels import Labels
from cnnx.data.lazy_arrays import is_ragged
from cnnx.data.pixel_scale import ImageLayout
from cnnx.data.processing_record import INDICES, SCORES, ProcessingRecord, ResizeMode
from cnnx.errors import CnnxError
from cnnx.evaluation.decoding import OutputDecoder, is_distribution, is_in_unit_interval
from cnnx.graphs import sorted_outputs
from cnnx.graphs.io_specs import get_spec
from cnnx.messages import format_count, format_list, format_option
from cnnx.options import MetricOption, Task
from cnnx.tensor_spec import Arrays
from cnnx.verification.quantized.accuracy_metrics import Metric
from cnnx.verification.quantized.metric_choice import is_sigmoid, is_softmax, select_metric

_MAX_INSPECTED_LABELS = 1 << 20


@dataclass(frozen=True)
class _Output:
    name: str
    rows: np.ndarray  # The first batch.
    value: ir.Value | None  # None if the source cannot be translated.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape[1:]

    @property
    def is_sigmoid(self) -> bool:
        if self.value is None:
            return is_in_unit_interval(self.rows)
        return is_sigmoid(self.value)

    @property
    def is_softmax(self) -> bool:
        if self.value is None:
            return self.rows[0].size > 1 and bool(is_distribution(self.rows).all())
        return is_softmax(self.value)

    @property
    def has_probabilities(self) -> bool:
        is_normalized = self.rows[0].size > 1 and bool(is_distribution(self.rows).all())
        has_activation = self.is_sigmoid or self.is_softmax  # LogSoftmax is excluded by its range.
        return is_in_unit_interval(self.rows) and (has_activation or is_normalized)


def match_output(
    model: ir.Model | None,
    outputs: Arrays,
    labels: Labels | None,
    task: Task = Task.AUTO,
    output_name: str | None = None,
) -> OutputDecoder:
    """Return the decoder of the first of `outputs` that fits `labels`, preferring class scores."""
    if output_name is not None and output_name not in outputs:
        raise CnnxError(f"No output is named {output_name!r}: {format_list(list(outputs))}.")
    has_classes = task in (Task.CLASSIFICATION, Task.SEGMENTATION)
    return _select_decoder(_Matcher(model, labels, task, has_classes), outputs, output_name)


def _select_decoder(matcher: _Matcher, outputs: Arrays, output_name: str | None) -> OutputDecoder:
    labels, task, record = matcher.labels, matcher.task, matcher.record
    if output_name is not None and not _find_ranked_outputs(matcher.model, record):
        outputs = {output_name: outputs[output_name]}
    decoders = [
        decoder
        for decoder in matcher.iterate_decoders(outputs)
        if output_name is None or output_name in (decoder.name, decoder.scores_name)
    ]
    if not decoders:
        raise _create_mismatch_error(outputs, labels, task)
    if labels and labels.class_names:
        count = len(labels.class_names)
        decoders.sort(key=lambda decoder: decoder.class_count not in (None, count))
        check_class_count(decoders[0], labels.class_names, labels.origin)
        return replace(decoders[0], class_count=count)
    decoder = min(decoders, key=lambda decoder: decoder.task is Task.REGRESSION)
    if labels and labels.mask_paths and record.image and record.image.resize != ResizeMode.STRETCH:
        raise CnnxError(
            f"The file resizes images by {record.image.resize}, so its output is not aligned with "
            "the masks. Pass the images and the masks as arrays of the network's size."
        )
    return decoder


def match_class_output(model: ir.Model, outputs: Arrays, labels: Labels) -> OutputDecoder:
    """Like `match_output`, for labels that must be classes."""
    matcher = _Matcher(model, labels, Task.AUTO, has_classes=True)
    return _select_decoder(matcher, outputs, None)


def check_class_count(decoder: OutputDecoder, names: tuple[str, ...], origin: str) -> None:
    if decoder.class_count not in (None, len(names)):
        raise CnnxError(
            f"There are {len(names):,} class names in {origin} ({format_list(names)}), but output "
            f"{decoder.name!r} has {decoder.class_count:,} classes. Provide every class, or list "
            f"the model's classes in order with {format_option('classes')}."
        )


def _find_ranked_outputs(model: ir.Model | None, record: ProcessingRecord) -> list[OutputDecoder]:
    """Return a decoder for each output that holds the indices of the best classes."""
    if model is None:
        return []
    ranked = OutputDecoder("", Task.CLASSIFICATION, has_indices=True, is_ranked=True)
    if record.top:
        indices, scores = map(record.get_file_name, (INDICES, SCORES))
        return [replace(ranked, name=indices, scores_name=scores, class_count=record.class_count)]
    values = {value.name: value for value in model.graph.outputs}
    scores_by_indices = {v: k for k, v in sorted_outputs.find_sorted_outputs(model.graph).items()}
    decoders = []
    for name in sorted_outputs.list_index_outputs(model.graph):
        scores_name = scores_by_indices.get(name)
        count = sorted_outputs.count_classes(values[scores_name]) if scores_name else None
        decoders.append(replace(ranked, name=name, scores_name=scores_name, class_count=count))
    return decoders


class _Matcher:
    def __init__(
        self, model: ir.Model | None, labels: Labels | None, task: Task, has_classes: bool
    ):
        self.model, self.labels, self.task = model, labels, task
        self.record = ProcessingRecord.from_metadata(model.metadata_props if model else {})
        self._has_masks = bool(labels and labels.mask_paths)
        self._has_classes = self._has_masks or bool(labels and labels.class_names)
        self._has_classes |= has_classes
        self._rows: np.ndarray | None = None  # The first labels, unless they are mask files.
        if labels and not self._has_masks:
            values = labels.values
            count = _MAX_INSPECTED_LABELS // max(math.prod(values.shape[1:]), 1)
            self._rows = values[: 1 if is_ragged(values) else max(count, 1)]

    def iterate_decoders(self, outputs: Arrays) -> Iterator[OutputDecoder]:
        graph = self.model.graph if self.model else None
        values = {value.name: value for value in graph.outputs} if graph else {}
        ranked = _find_ranked_outputs(self.model, self.record)
        # The position of a sorted score is its rank, and not its class.
        excluded = {*sorted_outputs.find_sorted_outputs(graph)} if graph else set()
        excluded |= {name for d in ranked for name in (d.name, d.scores_name) if name}
        for decoder in ranked if self.task in (Task.AUTO, Task.CLASSIFICATION) else ():
            is_vector = outputs[decoder.name][0].size == outputs[decoder.name].shape[-1]
            size = 1 if self._rows is None else self._rows[0].size
            if is_vector and not self._has_masks and size in (1, decoder.class_count):
                scores = outputs.get(decoder.scores_name or "", np.zeros(1))
                yield replace(decoder, has_probabilities=is_in_unit_interval(scores))
        candidates = [
            _Output(name, rows, values.get(name))
            for name, rows in outputs.items()
            if name not in excluded and rows.dtype.kind in "biuf" and rows.size
        ]
        for output in sorted(candidates, key=self._rank_output):
            if matched := self._match_classes(output) or self._match_regression(output):
                yield matched

    def _rank_output(self, output: _Output) -> int:
        """Order probabilities before possible logits, and those before features."""
        if output.is_softmax or output.is_sigmoid or output.value is None:
            return 0
        config = select_metric(output.value, output.shape, MetricOption.AUTO)
        return 2 if config and config.metric is Metric.RELATIVE else 1

    def _match_regression(self, output: _Output) -> OutputDecoder | None:
        if self._has_classes:
            return None
        if self._rows is None and self.task is Task.AUTO and self._rank_output(output) < 2:
            raise CnnxError(
                f"Without labels, output {output.name!r} could be class scores or a regression. "
                f"Pass {format_option('task', 'classification')} or "
                f"{format_option('task', 'regression')}."
            )
        is_match = self._rows is None or self._rows[0].size == output.rows[0].size
        return OutputDecoder(output.name, Task.REGRESSION) if is_match else None

    def _match_classes(self, output: _Output) -> OutputDecoder | None:
        if self.task is Task.REGRESSION:
            return None
        for decoder in (self._match_class_axis(output), self._match_elements(output)):
            if decoder is not None:
                count = output.rows[0].size // ((decoder.class_axis and decoder.class_count) or 1)
                task = Task.CLASSIFICATION if count == 1 else Task.SEGMENTATION
                is_aligned = not self._has_masks or _count_axes(output, decoder) == 2
                if is_aligned and self.task in (Task.AUTO, task):
                    return replace(decoder, task=task, has_probabilities=output.has_probabilities)
        return None

    def _match_class_axis(self, output: _Output) -> OutputDecoder | None:
        """Match an output with one score for each class."""
        # Scores of an integer dtype are quantized.
        if output.rows.dtype.kind != "f" and output.rows.dtype not in (np.int8, np.uint8):
            return None
        if not (axis := self._find_class_axis(output)) or output.rows.shape[axis] == 1:
            return None
        count, size, rows = output.rows.shape[axis], output.rows[0].size, self._rows
        decoder = OutputDecoder(output.name, Task.AUTO, count, axis)
        if rows is None:
            if self._has_masks:
                return decoder if len(output.shape) > 2 else None
            return decoder if self._has_classes or output.is_softmax else None
        if rows[0].size * count == size:
            return decoder
        if rows[0].size != size:
            return None
        rows = rows.reshape(len(rows), *output.shape)
        is_binary, is_vector = np.isin(rows, (0, 1)).all(), size == count
        is_normalized = is_distribution(rows, axis) | (~rows.any(axis) & (not is_vector))
        if is_normalized.all() and (self._has_classes or output.is_softmax or is_binary):
            return None if output.is_sigmoid and not is_vector else decoder
        if is_vector and is_binary and output.is_sigmoid:
            raise CnnxError(
                "The labels have several classes or none for a sample, and multi-label accuracy is "
                f"not supported. Pass {format_option('task', 'regression')} for MAE and RMSE."
            )
        return None

    def _match_elements(self, output: _Output) -> OutputDecoder | None:
        """Match an output whose elements are each a class index or the score of class 1."""
        rows = self._rows
        if rows is not None and rows[0].size != output.rows[0].size:
            return None
        if output.rows.dtype.kind != "f":
            is_match = self._has_classes or rows is None or bool((rows % 1 == 0).all())
            return OutputDecoder(output.name, Task.AUTO, has_indices=True) if is_match else None
        is_scalar = output.rows[0].size == 1
        if rows is None:
            is_match = self._has_classes or output.is_sigmoid
        else:
            is_binary = any(np.isin(rows, (0, high)).all() for high in (1, 255)[: 2 - is_scalar])
            is_match = self._has_classes or (is_binary and (is_scalar or output.is_sigmoid))
        threshold = 0.5 if output.is_sigmoid else 0.0
        return OutputDecoder(output.name, Task.AUTO, 2, threshold=threshold) if is_match else None

    def _find_class_axis(self, output: _Output) -> int | None:
        shape = output.shape
        axes = [axis for axis, size in enumerate(shape, 1) if size != 1]
        if len(axes) <= 1:
            return next(iter(axes), None)
        if self._rows is not None and len(shape) > 2:
            sizes = [size for size in self._rows.shape[1:] if size != 1]
            is_last, is_first = (sizes == [n for n in s if n != 1] for s in (shape[:-1], shape[1:]))
            if is_last != is_first:
                return 1 if is_first else len(shape)
        inputs = self.model.graph.inputs if self.model and len(shape) > 2 else ()
        layouts = (ImageLayout.from_spec(get_spec(value)) for value in inputs)
        return 1 if any(layout and layout.channel_axis == -3 for layout in layouts) else len(shape)


def _count_axes(output: _Output, decoder: OutputDecoder) -> int:
    return sum(size > 1 for axis, size in enumerate(output.shape, 1) if axis != decoder.class_axis)


def _create_mismatch_error(outputs: Arrays, labels: Labels | None, task: Task) -> CnnxError:
    shapes = "; ".join(f"{name}: {list(y.shape[1:])}" for name, y in outputs.items())
    purpose = "" if task is Task.AUTO else f" for {task}"
    if labels is None:
        return CnnxError(f"No output ({shapes}) can be compared{purpose}.")
    description = f"shape {list(labels.values.shape)}"
    if labels.mask_paths:
        description = f"{format_count(len(labels.mask_paths), 'mask')} in {labels.origin}"
    return CnnxError(
        f"The labels ({description}) match no output{purpose} ({shapes}). Pass a class index, "
        "counted from 0, or a one-hot row per sample or pixel, or targets of the output's shape."
    )
