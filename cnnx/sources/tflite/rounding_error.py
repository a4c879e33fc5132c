"""Measure how far the input rounding of hybrid kernels moves the outputs of a TFLite file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cnnx.data import Samples
from cnnx.errors import CnnxError
from cnnx.messages import format_count
from cnnx.source_protocol import Source
from cnnx.sources.tflite.interpreter import TfliteInterpreter
from cnnx.tensor_spec import Arrays, TensorSpec

# Above this fraction of an output's maximum, the file reproduces the rounding.
MAX_RELATIVE_ERROR = 0.05
_DYNAMIC_AXIS_SIZES = (32, 224, 16_000)
_DATA_BATCH_SIZES = (1, 3, 4, 8)
_MAX_TEST_ELEMENT_COUNT = 1 << 22
_TONE_FREQUENCY = 0.17  # In radians for each element: 440 Hz at a sample rate of 16 kHz.


@dataclass
class RoundingErrorTracker:
    """Compares the outputs of float kernels with those of `original`, which has hybrid kernels."""

    original: TfliteInterpreter
    layer_count: int
    max_relative_error: float = 0

    def measure_error(self, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        """`inputs` end with the state, if there is any. `outputs` do not."""
        for actual, expected in zip(self.original.run(inputs), outputs, strict=False):
            if actual.shape == expected.shape and expected.any():
                peak = abs(expected.astype("float64")).max()
                error = abs(actual.astype("float64") - expected).max() / peak
                self.max_relative_error = np.fmax(self.max_relative_error, error)

    def is_error_negligible(self, source: Source, samples: Samples | None) -> bool:
        """Run `source`, which calls `measure_error`, on `samples` and on generated inputs."""
        batches = []
        if samples is not None:
            feeds = samples.match_inputs(source.inputs)
            batches.append(feeds.iterate_feeds(iter(_DATA_BATCH_SIZES)))
        batches += [_generate_inputs(source.inputs, size) for size in _DYNAMIC_AXIS_SIZES]
        is_measured = False
        for index, batch in enumerate(batches):
            try:
                for arrays in batch:
                    source.run(arrays)
                    is_measured = True
                    if self.max_relative_error > MAX_RELATIVE_ERROR:
                        return False
            except CnnxError:  # The model rejects this size.
                continue
            if is_measured and index >= (samples is not None):
                break
        return is_measured

    def __str__(self) -> str:
        return (
            f"Dequantized the 8-bit weights of {format_count(self.layer_count, 'layer')}, also in "
            "LiteRT for verification. With 8-bit weights, LiteRT quantizes those layers' inputs, "
            f"which changed its outputs by up to {self.max_relative_error:.2%} of their maximum."
        )


def _generate_inputs(specs: Sequence[TensorSpec], dynamic_size: int) -> Iterator[Arrays]:
    """Yield noise in the usual ranges, and a tone: noise alone has no weak frequency to lose."""
    rng, signals = np.random.default_rng(0), {}
    for spec in specs:
        dims = enumerate(spec.shape or ())
        shape = [n if isinstance(n, int) else dynamic_size if axis else 1 for axis, n in dims]
        if shape != list(spec.shape or ()) and np.prod(shape) > _MAX_TEST_ELEMENT_COUNT:
            return
        noise = rng.random(shape)
        tone = np.sin(_TONE_FREQUENCY * np.arange(noise.size)).reshape(shape) / 2
        is_image = len(shape) == 4 and shape[-1] in (1, 3)
        arrays: list[np.ndarray] = [
            noise,
            2 * noise - 1,
            tone,
            255 * noise if is_image else rng.normal(size=shape),
        ]
        if spec.dtype.kind != "f":  # An id or a mask, unless it is an image.
            arrays = [rng.integers(0, 256 if is_image else 2, shape) for _ in arrays]
        signals[spec.name] = [np.asarray(array).astype(spec.dtype) for array in arrays]
    for arrays in zip(*signals.values(), strict=True):
        yield dict(zip(signals, arrays, strict=True))
