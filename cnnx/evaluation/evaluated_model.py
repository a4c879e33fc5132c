"""An ONNX file or a TensorFlow source, as the evaluation runs it."""

from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from cnnx.data import Feeds, Samples
from cnnx.data.pixel_scale import IDENTITY_SCALE, UnknownPixelScaleError
from cnnx.data.processing_record import ProcessingRecord
from cnnx.errors import CnnxError
from cnnx.graphs.pixel_scale_detection import detect_pixel_scale
from cnnx.messages import format_option
from cnnx.runtime import pipeline
from cnnx.runtime.batching import BatchRunner, is_gpu_provider, select_batch_size
from cnnx.runtime.runner import ModelRunner
from cnnx.runtime.stateful_runner import StatefulRunner
from cnnx.tensor_spec import Arrays


class EvaluatedModel:
    """`graph` is None for a source that cannot be translated.

    `create_runner` takes a thread count. Without `provider`, the runner is not thread-safe.
    """

    def __init__(
        self,
        name: str,
        graph: ir.Model | None,
        create_runner: Callable[[int | None], ModelRunner],
        provider: str | None,
        threads: int | None,
    ):
        self.name, self.graph = name, graph
        self._create_runner, self._provider, self._threads = create_runner, provider, threads
        self._runner = StatefulRunner(create_runner(threads))
        self._stream_count: int | None = None
        self._notes: dict[str, None] = {}
        self.record = ProcessingRecord.from_metadata(self._runner.metadata)
        self.class_names = self.record.classes or ()
        self.pixel_scale = detect_pixel_scale(graph) if graph else None  # That of the network.
        if self.record.image:
            self.pixel_scale = self.record.image.pixel_scale
        self.scale_origin: EvaluatedModel | None = None  # Supplies an unknown pixel scale.

    def collect_notes(self) -> list[str]:
        return [*self._notes, *self._runner.notes]

    def match_inputs(self, samples: Samples) -> Feeds:
        """`samples.pixel_scale` overrides the model's, unless the file applies the scale itself."""
        try:
            feeds = self._scale_samples(samples)
        except CnnxError as error:
            raise CnnxError(f"Cannot evaluate {self.name}. {error}") from error
        return replace(feeds, check_shapes=self._runner.check_shapes)

    def run_batches(self, feeds: Feeds) -> Generator[tuple[np.ndarray, Arrays]]:
        """Yield the indices of the readable samples, and the outputs with one row for each."""
        if self._stream_count is None:
            self._stream_count = 1
            if self._provider and not self._runner.state:
                self._stream_count = pipeline.select_stream_count(
                    feeds, self._provider, self._threads, image_input=self.record.image
                )
            if self._stream_count > 1:
                self._runner = StatefulRunner(self._create_runner(1))
        runner, stream_count = self._runner, self._stream_count
        batches = BatchRunner(
            runner.run,
            feeds,
            runner.outputs,
            select_batch_size(feeds, self._provider or "cpu", stream_count),
            is_stateful=bool(runner.state),
            stream_count=stream_count,
            threads=self._threads,
            skips_failures=True,
            pads_batches=is_gpu_provider(self._provider),
        )
        is_one_by_one = (feeds.batch_size or (1 if feeds.files else feeds.sample_count)) == 1
        if batches.unbatched_outputs and not is_one_by_one:
            raise CnnxError(
                f"Cannot evaluate {self.name}: its outputs are not independent along axis 0 of "
                f"{'; '.join(map(str, runner.inputs))}. Add a first axis that indexes the samples."
            )
        for _, indices, outputs in batches:
            yield indices, outputs

    def _scale_samples(self, samples: Samples) -> Feeds:
        inputs = self._runner.inputs
        if self.record.image:
            return samples.replace_pixel_scale(IDENTITY_SCALE).match_inputs(inputs)
        if samples.pixel_scale is not None:
            return samples.match_inputs(inputs)
        try:
            return samples.replace_pixel_scale(self.pixel_scale).match_inputs(inputs)
        except UnknownPixelScaleError:
            if (origin := self.scale_origin) is None:
                raise
        self._notes[
            f"{self.name} records no pixel scale, so it got {origin.pixel_scale}, like "
            f"{origin.name}. For another one, pass {format_option('pixel_scale')}."
        ] = None
        return samples.replace_pixel_scale(origin.pixel_scale).match_inputs(inputs)
