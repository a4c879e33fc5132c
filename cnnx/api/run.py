"""`cnnx.run` and `cnnx.Stream`: run inference with an ONNX file."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cnnx.api.output_paths import OutputFormat, check_output_paths
from cnnx.api.ranking import Ranker
from cnnx.data import Data, Feeds, PixelScale, Samples, result_writers
from cnnx.data.class_names import read_class_names
from cnnx.data.pixel_scale import IDENTITY_SCALE, UnknownPixelScaleError
from cnnx.data.processing_record import Interpolation, ProcessingRecord, ResizeMode
from cnnx.data.results import Ranking, Results
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike, open_atomic_file
from cnnx.messages import format_option
from cnnx.metadata_keys import PIXEL_SCALE_KEY
from cnnx.options import Provider, check_range, parse_choice
from cnnx.progress import Progress, ProgressEvent, ignore_progress
from cnnx.runtime import ProviderError, Session, pipeline
from cnnx.runtime.batching import BatchRunner, is_gpu_provider, select_batch_size
from cnnx.runtime.session import MAX_THREADS
from cnnx.runtime.stateful_runner import StatefulRunner
from cnnx.tensor_spec import Arrays

if TYPE_CHECKING:
    import onnx_ir as ir

_DEFAULT_TOP = 5
_RESULT_FORMATS = {f.value: f for f in (OutputFormat.NPZ, OutputFormat.CSV, OutputFormat.JSON)}


def run(model: PathLike, data: Data, output: PathLike | None = None, **options: Any) -> Arrays:
    """Return the outputs for all samples, by name. The arguments are those of `Stream`.

    An output whose shape differs between samples is returned as `name/0`, `name/1`, ...
    An image that is unreadable or that the model fails on has no row, and causes a warning.
    """
    stream = Stream(model, data, output, **options)
    batches = [results.outputs for results in stream]
    for reason in stream.skipped:
        warnings.warn(reason, stacklevel=2)
    return stream.join(batches)


class Stream:
    """An iterable that yields one `Results` per batch, in constant memory.

    `output` is an `.npz`, `.csv` or `.json` file, which is created after the last batch.
    `provider` is "cpu", "cuda", "tensorrt", or "reference" for the NumPy executor. `classes` is a
    list or file of class names. `pixel_scale`, such as "0..1", overrides the scale of the model.
    `image_size` is the height and width for an input with dynamic spatial axes. `resize` is
    "stretch" (the default), "center-crop" or "letterbox", and `interpolation` is "antialiased" (the
    default), "bilinear" or "nearest". A file that records its own preprocessing, `top` or `classes`
    needs none of these. Inference runs a few batches ahead of the iteration.
    A model with state starts from its initial state, and carries it from each sample to the next.
    """

    def __init__(
        self,
        model: PathLike,
        data: Data,
        output: PathLike | None = None,
        *,
        provider: str = "cpu",
        threads: int | None = None,
        tf32: bool = False,
        batch: int | None = None,
        top: int | None = None,
        classes: PathLike | Sequence[str] | None = None,
        pixel_scale: str | None = None,
        image_size: tuple[int, int] | None = None,
        resize: str | None = None,
        interpolation: str | None = None,
        progress: Progress = ignore_progress,
    ):
        if any(number < 1 for number in (batch, top, *(image_size or ())) if number is not None):
            raise CnnxError("batch, top and image_size must be at least 1.")
        check_range("threads", threads, 1, MAX_THREADS)
        self._model, self._progress = model, progress
        self._output = None if output is None else Path(output)
        if self._output is not None:
            output_format = _RESULT_FORMATS.get(self._output.suffix.lower())
            check_output_paths([(self._output, output_format)], model, classes, data)
            if output_format is None:
                raise CnnxError(f"Cannot write {output}: the suffix must be .npz, .csv or .json.")
        is_loaded = classes is None or isinstance(classes, (list, tuple))
        names: Any = classes if is_loaded else read_class_names(Path(str(classes)))
        samples = replace(
            Samples.from_data(data),
            image_size=image_size,
            resize=parse_choice(ResizeMode, "resize", resize or ResizeMode.STRETCH),
            interpolation=parse_choice(
                Interpolation, "interpolation", interpolation or Interpolation.ANTIALIASED
            ),
        )
        self._create_runner = partial(_create_runner, model, provider, threads, tf32)
        has_streams = provider == Provider.CPU and pipeline.expects_streams(samples, threads)
        self._runner = self._create_runner(has_streams)
        self._record = ProcessingRecord.from_metadata(self._runner.metadata)
        if self._record.image:
            _reject_image_options(
                image_size=image_size,
                resize=resize,
                interpolation=interpolation,
                pixel_scale=pixel_scale,
            )
        self._rank = self._select_ranking(top, names)
        self._notes: list[str] = []
        self._feeds = self._match_inputs(samples, pixel_scale)
        stream_count = 1
        if not self._runner.state:
            stream_count = pipeline.select_stream_count(
                self._feeds, provider, threads, batch, self._record.image
            )
        if has_streams != (stream_count > 1):
            self._runner = self._create_runner(stream_count > 1)
        self._batches = self._create_batches(provider, batch, stream_count, threads)
        if self._batches.batch_count < stream_count:  # The samples cannot be split.
            self._runner = self._create_runner(False)
            self._batches = self._create_batches(provider, batch, 1, threads)
        self._unbatched: set[str] = set()

    @property
    def skipped(self) -> list[str]:
        """One message per image skipped so far: it was unreadable, or the model failed on it."""
        return self._feeds.skip_reasons

    @property
    def notes(self) -> list[str]:
        """Warnings about data conversion and about nodes that fall back to the CPU."""
        return [*replace(self._feeds, skipped={}).notes, *self._notes, *self._runner.notes]

    def __iter__(self) -> Iterator[Results]:
        files, row_count, write = self._feeds.files, 0, None
        self._runner.reset_state()
        with ExitStack() as stack:
            if self._output is not None:
                file = stack.enter_context(open_atomic_file(self._output))
                writer = result_writers.open_writer(self._output, file, self._unbatched)
                write = stack.enter_context(writer)
            for completed, indices, outputs in self._batches:
                samples = [files[index] for index in indices] if files else indices.tolist()
                rankings = self._rank(outputs) if self._rank else {}
                results = Results(samples, outputs, rankings)
                row_count += len(samples)
                if write:
                    write(results)
                self._progress(ProgressEvent("Running", completed, self._feeds.sample_count))
                yield results
            if not row_count:
                raise CnnxError(f"No image could be read. {self.skipped[0]}")
            if row_count == 1 and not self._feeds.skipped:
                self._unbatched.update(self._batches.unbatched_outputs)

    def join(self, batches: Sequence[Arrays]) -> Arrays:
        """Concatenate the outputs of `batches` into the arrays that an `.npz` output contains."""
        joined = {}
        for name in batches[0]:
            parts = [batch[name] for batch in batches]
            if name in self._unbatched:
                joined[name] = parts[0][0, ...]
            elif len({part.shape[1:] for part in parts}) == 1:
                joined[name] = np.concatenate(parts)
            else:
                rows = (row for part in parts for row in part)
                joined.update((f"{name}/{index}", row) for index, row in enumerate(rows))
        return joined

    @cached_property
    def _ir_model(self) -> ir.Model:
        from cnnx.onnx_io.loading import load_model  # onnx is slow to import and rarely needed.

        return load_model(self._model)

    def _select_ranking(
        self, top: int | None, names: Sequence[str] | None
    ) -> Callable[[Arrays], dict[str, Ranking]] | None:
        record, is_requested = self._record, bool(top) or names is not None
        if not (is_requested or record.top or record.classes):
            return None
        top, names = top or record.top or _DEFAULT_TOP, record.classes if names is None else names
        ranker = Ranker(self._model, lambda: self._ir_model.graph, top, names, record)
        return ranker.rank_outputs if is_requested else ranker.rank_recorded_output

    def _create_batches(
        self, provider: str, batch_size: int | None, stream_count: int, threads: int | None
    ) -> BatchRunner:
        runner = self._runner
        self._feeds = replace(self._feeds, check_shapes=runner.check_shapes)
        return BatchRunner(
            runner.run,
            self._feeds,
            runner.outputs,
            batch_size or select_batch_size(self._feeds, provider, stream_count),
            is_stateful=bool(runner.state),
            stream_count=stream_count,
            threads=threads,
            skips_failures=True,
            pads_batches=is_gpu_provider(provider),
        )

    def _match_inputs(self, samples: Samples, scale: str | None) -> Feeds:
        inputs, recorded = self._runner.inputs, self._runner.metadata.get(PIXEL_SCALE_KEY)
        if self._record.image:
            recorded = IDENTITY_SCALE  # The file applies the scale.
        if scale is not None:
            if recorded and PixelScale.parse(recorded) != PixelScale.parse(scale):
                self._notes.append(f"The file expects pixels as {recorded}, but {scale} was used.")
            return samples.replace_pixel_scale(scale, scale_floats=True).match_inputs(inputs)
        try:
            return samples.replace_pixel_scale(recorded).match_inputs(inputs)
        except UnknownPixelScaleError:
            from cnnx.graphs.pixel_scale_detection import detect_pixel_scale

            detected = detect_pixel_scale(self._ir_model)
            return samples.replace_pixel_scale(detected).match_inputs(inputs)


def _reject_image_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise CnnxError(
                f"The file resizes and scales images itself. Omit {format_option(name)}."
            )


def _create_runner(
    model: PathLike, provider: str, threads: int | None, tf32: bool, has_streams: bool
) -> StatefulRunner:
    if provider in Provider:
        return StatefulRunner(Session(model, provider, 1 if has_streams else threads, tf32=tf32))
    if provider != "reference":
        raise ProviderError(
            f"The provider {provider!r} is unknown. Use cpu, cuda, tensorrt or reference."
        )
    from cnnx.runtime.reference_runner import ReferenceSession

    return StatefulRunner(ReferenceSession(model))
