"""Check a file's preprocessing against Pillow, and its outputs against its network and NumPy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cnnx.data.pixel_scale import ImageLayout, PixelScale
from cnnx.data.processing_record import INDICES, LABELS, SCORES, ImageInput, ProcessingRecord
from cnnx.errors import CnnxError
from cnnx.processing.expected_pixels import compute_expected_pixels
from cnnx.processing.preprocessing import to_image_shape
from cnnx.processing.step_model import NETWORK_INPUT, POSTPROCESSING_LAYER, PREPROCESSING_LAYER
from cnnx.runtime import Session
from cnnx.tensor_spec import Arrays
from cnnx.verification.report.results import Check, ErrorUnit, Stage

# In pixel levels. Resampling coordinates are float32, so their error grows with the image's size.
_SCALE_LIMIT, _LIMIT_PER_PIXEL = 1e-3, 1e-4
# In percent. Both sessions run the same kernels on the same input, so only the steps round.
_OUTPUT_LIMIT, _MAX_OUTPUT_ULPS = 1e-3, 4
# The heights and widths of the test images, as multiples of the network's.
_SIZE_FACTORS = [
    (1, 1),
    (2, 2),
    (1.37, 2.21),
    (2.43, 0.61),
    (0.45, 0.7),
    (1, 1.5),
    (0, 0),
    (0, 0.05),
]


@dataclass(frozen=True)
class PreprocessingChecker:
    """`session` runs the file's preprocessing, and `layout` describes its output."""

    session: Session
    step: ImageInput
    layout: ImageLayout

    def generate_images(
        self, network_shape: tuple[int, ...], factors: tuple[float, float], seed: int
    ) -> np.ndarray:
        """Return noise, on which a shift by a fraction of a pixel changes every value."""
        batch, *size, channels = to_image_shape(network_shape, self.layout)
        height, width = (max(1, round(n * k)) for n, k in zip(size, factors, strict=True))
        shape = batch, height, width, channels
        return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)

    def run(self, images: np.ndarray) -> np.ndarray:
        return self.session.run({self.step.name: images})[NETWORK_INPUT]

    def check_sizes(self, network_shapes: list[tuple[int, ...]], seed: int) -> tuple[Check, str]:
        """Return the worst check, and a description of the test images."""
        shapes = sorted(network_shapes, key=math.prod)
        cases = [(shapes[0], factors) for factors in _SIZE_FACTORS] + [(shapes[-1], (0.8, 1.1))]
        checks = {}
        for shape, factors in cases:
            images = self.generate_images(shape, factors, seed)
            checks["{1}x{2}".format(*images.shape), len(images)] = self._check_images(images)
        (size, _), worst = max(checks.items(), key=lambda item: item[1].error / item[1].limit)
        if not worst.passed:
            worst = replace(worst, pattern=f"The test image has {size} pixels.")
        return worst, ", ".join(dict.fromkeys(size for size, _ in checks))

    def _check_images(self, images: np.ndarray) -> Check:
        check = Check(Stage.PREPROCESSING, NETWORK_INPUT, PREPROCESSING_LAYER, unit=ErrorUnit.PIXEL)
        try:
            actual = self.run(images)
        except CnnxError as error:
            return replace(check, problem=str(error))
        scale = PixelScale.parse(self.step.pixel_scale)
        # Both sides are divided by the factor, so the errors are in pixel levels.
        expected = scale.apply(compute_expected_pixels(images, self.step), -1) / scale.factor
        if (shape := to_image_shape(actual.shape, self.layout)) != expected.shape[1:]:
            problem = f"an image of {list(images.shape)} is resized to {list(shape)}"
            return replace(check, problem=f"{problem}, expected {list(expected.shape[1:])}")
        levels = np.moveaxis(actual, -3, -1) if self.layout.channel_axis == -3 else actual
        levels = levels.reshape(shape)
        if not self.step.is_scale_folded:
            levels = levels / scale.factor
        elif scale.is_bgr:
            levels = levels[..., ::-1]
        if actual.dtype.kind == "f":
            epsilon = np.finfo(np.float16 if actual.itemsize < 4 else np.float32).eps
            limit = _SCALE_LIMIT + float(epsilon) * float(abs(expected).max())
        else:
            limit = _SCALE_LIMIT + 0.5 / abs(scale.factor[0])
        if shape != images.shape:
            limit += _LIMIT_PER_PIXEL * max(*images.shape[1:3], *shape[1:3])
        errors = np.nan_to_num(abs(levels - expected).min(0), nan=np.inf)
        rms, worst = float(np.sqrt(np.square(errors).mean())), float(errors.max())
        return replace(check, typical=rms, worst=worst, limit=round(limit, 4))


def check_outputs(
    actual: Arrays, network_outputs: Arrays, record: ProcessingRecord
) -> Iterator[Check]:
    """Compare the file's `actual` outputs with the post-processed `network_outputs`."""
    expected, undefined = dict(network_outputs), set()
    if record.has_postprocessing_nodes:
        scores = expected.pop(str(record.scores_output))
        expected |= (results := _compute_postprocessing(scores, record))
        if np.isnan(scores).any():  # TopK does not define the order of NaN.
            undefined = set(map(record.get_file_name, results))
    expected = {record.get_file_name(name): y for name, y in expected.items()}
    for name in dict.fromkeys([*expected, *actual]):
        check = Check(Stage.POSTPROCESSING, name, POSTPROCESSING_LAYER, unit=ErrorUnit.PERCENT)
        if name not in actual or name not in expected:
            yield replace(check, problem=f"the outputs are {list(actual)}, not {list(expected)}")
        elif actual[name].shape != expected[name].shape:
            shapes = f"{list(actual[name].shape)}, expected {list(expected[name].shape)}"
            yield replace(check, problem=f"output {name!r} has the shape {shapes}")
        elif name not in undefined:
            yield _compare_values(check, actual[name], expected[name])


def _compute_postprocessing(logits: np.ndarray, record: ProcessingRecord) -> Arrays:
    axis, scores = record.class_axis, logits.astype(np.float64)
    if record.is_softmax_added:
        with np.errstate(invalid="ignore"):
            weights = np.exp(scores - scores.max(axis, keepdims=True))
            scores = weights / weights.sum(axis, keepdims=True)
    outputs: Arrays = {} if record.top else {str(record.scores_output): scores}
    keys = logits.astype(np.float64)
    if scores.shape[axis] == 1:
        keys = scores = np.concatenate([1 - scores, scores], axis)
    if record.classes and len(record.classes) != scores.shape[axis]:
        count = scores.shape[axis]
        raise CnnxError(f"there are {len(record.classes)} class names for {count} classes")
    order = np.argsort(-keys, axis, kind="stable").take(range(record.top or 1), axis)
    if record.top:
        outputs |= {SCORES: np.take_along_axis(scores, order, axis), INDICES: order}
    if record.classes:
        outputs[LABELS] = np.array(record.classes, object)[order]
    return outputs


def _compare_values(check: Check, actual: np.ndarray, expected: np.ndarray) -> Check:
    limit = _OUTPUT_LIMIT
    if actual.dtype.kind != "f" and (
        actual.dtype.kind == expected.dtype.kind or actual.dtype.hasobject
    ):
        errors = np.where(actual == expected, 0.0, 100.0)
    else:
        if actual.dtype.kind == "f":
            limit = max(limit, 100 * _MAX_OUTPUT_ULPS * float(np.finfo(actual.dtype).eps))
        is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        magnitude = abs(expected[np.isfinite(expected)]).max(initial=np.finfo("f").tiny)
        with np.errstate(invalid="ignore"):
            errors = np.where(is_equal, 0, 100 * abs(actual - expected.astype("d")) / magnitude)
    worst = float(np.nan_to_num(errors, nan=np.inf).max(initial=0))
    return replace(check, typical=worst, worst=worst, limit=limit)
