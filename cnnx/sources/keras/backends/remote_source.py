"""A source whose outputs come from the original model, and its activations from the copy."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.source_protocol import LayerActivation
from cnnx.sources.keras.backends.remote_model import RemoteModel
from cnnx.sources.keras.predict import PredictSteps
from cnnx.sources.traced_source import TracedSource
from cnnx.sources.variables import skip_identities
from cnnx.tensor_spec import Arrays

FILE_ADVICE = "save the model and export the .keras file, which runs on the TensorFlow backend"


@dataclass(kw_only=True)
class RemoteSource(TracedSource):
    remote: RemoteModel
    # Inside this context, `original` calls the original model instead of the copy.
    redirect_calls: Callable[[], AbstractContextManager[None]]

    @cached_property
    def _local(self) -> TracedSource:
        return TracedSource(**_get_fields(self))

    @cached_property
    def _redirected(self) -> TracedSource:
        # Without `keras_model`, `original` always runs eagerly, as a request must.
        return replace(self._local, keras_model=None, compiled=None)

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        # The copy runs first, because JAX accepts invalid inputs such as out-of-range indices.
        return self._run_original(feeds, self._local.run(feeds))

    def capture_activations(
        self, feeds: Mapping[str, np.ndarray]
    ) -> tuple[Arrays, list[LayerActivation]]:
        local_outputs, activations = self._local.capture_activations(feeds)
        # The check of the last layer needs the copy's output too. The original's output has the
        # accumulated rounding errors of all its layers, which only the whole model's check allows.
        captured = {activation.tensor_name for activation in activations}
        for spec, tensor in zip(self.outputs, self.function.outputs, strict=True):
            producer = skip_identities(tensor)
            if tensor.dtype.is_floating and producer.name not in captured:
                layer = self.layers.get(producer.op, producer.op.name)
                activations.append(LayerActivation(layer, tensor.name, local_outputs[spec.name]))
        return self._run_original(feeds, local_outputs), activations

    def collect_notes(self) -> list[str]:
        note = (
            f"The file's outputs were compared with the model's on the {self.remote.backend} "
            "backend, and its layers with a copy of the model on the TensorFlow backend."
        )
        return super().collect_notes() + [note] * bool(self.remote.request_count)

    def _run_original(self, feeds: Mapping[str, np.ndarray], local_outputs: Arrays) -> Arrays:
        remote, previous_count = self.remote, self.remote.request_count
        with self.redirect_calls():
            outputs = self._redirected.run(feeds)
        if remote.request_count == previous_count:  # `original` was replaced with a graph.
            raise CnnxError(f"The {remote.backend} backend cannot run it. Instead, {FILE_ADVICE}.")
        difference = max(compute_difference(outputs[name], local_outputs[name]) for name in outputs)
        if difference > remote.max_difference:
            remote.max_difference = difference
            remote.rerun_worst_case = partial(self._local.run, feeds)
        return outputs


def create_remote_source(
    source: TracedSource, remote: RemoteModel, steps: PredictSteps, call_only: bool
) -> RemoteSource:
    """Wrap `source`, which is a trace of `remote.model`."""
    if source.keras_model is None:
        raise CnnxError(
            f"A model on the {remote.backend} backend has no TensorFlow ops. Name its layers in "
            f"{format_option('inputs')} and {format_option('outputs')}."
        )
    if (operation := _find_random_operation(source.function)) is not None:
        raise CnnxError(
            f"Layer {source.layers.get(operation, operation.name)!r} draws random numbers at "
            f"inference, which cannot be verified on the {remote.backend} backend. "
            f"Instead, {FILE_ADVICE}."
        )
    if remote.track_state(source) and remote.backend == "jax" and not steps:
        # `predict` compiles a recurrent layer's state into a constant, and discards its updates.
        call_only = True
        source.notes.append("The file matches `model(x)`, since `predict` on JAX ignores state.")
    source.description += f" on the {remote.backend} backend"
    redirect_calls = partial(remote.redirect_calls, source.keras_model, steps, call_only)
    return RemoteSource(**_get_fields(source), remote=remote, redirect_calls=redirect_calls)


def _get_fields(source: TracedSource) -> dict[str, Any]:
    return {item.name: getattr(source, item.name) for item in fields(TracedSource) if item.init}


def _find_random_operation(function: Any) -> Any:
    """Return a random op on which the outputs of `function` depend, or None."""
    required = {tensor.op for tensor in function.outputs}
    for operation in reversed(function.graph.get_operations()):
        if operation in required:
            if re.search("Random|Multinomial|TruncatedNormal", operation.type):
                return operation
            required.update(tensor.op for tensor in operation.inputs)
    return None


def compute_difference(first: np.ndarray, second: np.ndarray) -> float:
    """Return the maximum difference relative to the maximum magnitude; inf if not comparable."""
    if first.shape != second.shape:
        return np.inf
    if first.dtype.kind in "OSU":
        return 0.0 if np.array_equal(first, second) else np.inf
    first, second = first.astype(np.float64), second.astype(np.float64)
    is_finite = np.isfinite(first) & np.isfinite(second)
    if not np.array_equal(first[~is_finite], second[~is_finite], equal_nan=True):
        return np.inf
    first, second = first[is_finite], second[is_finite]
    magnitude = np.abs([first, second]).max(initial=np.finfo(np.float32).tiny)
    return float(np.abs(first - second).max(initial=0) / magnitude)
