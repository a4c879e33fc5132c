"""Reject input shapes that would crash onnxruntime. Results are cached by shape."""

import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cnnx.errors import InputShapeError
from cnnx.tensor_spec import Arrays, TensorSpec

if TYPE_CHECKING:
    from cnnx.runtime.shape_propagation import ShapePropagator

type _Shapes = tuple[tuple[int, ...], ...]

_MAX_CACHED_SHAPES = 4096


class ShapeChecker:
    def __init__(
        self, model: Path | bytes, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ):
        self._model, self._inputs = model, inputs
        self._lock = threading.Lock()
        self._valid_shapes: set[_Shapes] = set()
        self._lower_bounds: list[_Shapes] = []
        # A leading axis that reaches an output with its size unchanged is a batch axis.
        batch_axes = {spec.shape[0] for spec in outputs if spec.shape} - {"?"}
        self._only_batch_varies = all(
            isinstance(size, int) or (axis == 0 and size in batch_axes)
            for spec in inputs
            for axis, size in enumerate(spec.shape or ())
        )

    def check_feeds(self, feeds: Arrays) -> None:
        shapes = tuple([feeds[spec.name].shape for spec in self._inputs])
        if shapes in self._valid_shapes:
            return
        for spec, shape in zip(self._inputs, shapes, strict=True):
            # onnxruntime reports an unknown rank as an empty shape.
            if spec.shape and not spec.accepts_shape(shape):
                return  # onnxruntime rejects this shape with an exception.
        with self._lock:
            self._check_shapes(shapes)
            if len(self._valid_shapes) >= _MAX_CACHED_SHAPES:
                self._valid_shapes.clear()
                self._lower_bounds.clear()
            self._valid_shapes.add(shapes)

    def _check_shapes(self, shapes: _Shapes) -> None:
        is_nonempty_batch = self._only_batch_varies and not any(0 in shape for shape in shapes)
        if is_nonempty_batch or (propagator := self._propagator) is None:
            return
        if propagator.is_monotonic and any(_is_at_least(shapes, s) for s in self._lower_bounds):
            return
        by_name = {spec.name: shape for spec, shape in zip(self._inputs, shapes, strict=True)}
        if violation := propagator.find_violation(by_name):
            inputs = ", ".join(f"{name!r} of shape {list(s)}" for name, s in by_name.items())
            raise InputShapeError(f"The input {inputs} is too small for the model: {violation}.")
        self._lower_bounds.append(shapes)

    @cached_property
    def _propagator(self) -> ShapePropagator | None:
        """The propagator, or None if the file is in ORT format or was deleted after loading."""
        from cnnx.runtime.shape_propagation import load_propagator  # It imports onnx.

        return load_propagator(self._model)


def _is_at_least(shapes: _Shapes, lower_bounds: _Shapes) -> bool:
    pairs = zip(shapes, lower_bounds, strict=True)
    return all(len(a) == len(b) and all(map(int.__ge__, a, b, strict=True)) for a, b in pairs)
