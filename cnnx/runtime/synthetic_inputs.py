"""Generate synthetic inputs, for commands that run a model but ignore its output values."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from cnnx.data.processing_record import ProcessingRecord
from cnnx.errors import CnnxError
from cnnx.graphs.input_ranges import infer_input_range
from cnnx.graphs.io_specs import get_feed_inputs, get_spec
from cnnx.messages import format_option
from cnnx.runtime.batching import MAX_FEED_BYTES
from cnnx.tensor_spec import Arrays

DEFAULT_SIZE = 224


def resolve_input_shapes(
    model: ir.Model, batch: int, size: int | None
) -> dict[str, tuple[int, ...]]:
    """Set a dynamic axis 0 to `batch`, except in a vector, and other dynamic axes to `size`.

    By default, an image that the file resizes has the network's size, and others `DEFAULT_SIZE`.
    """
    image = None if size else ProcessingRecord.from_metadata(model.metadata_props).image
    size = DEFAULT_SIZE if size is None else size
    if batch < 1 or size < 1:
        raise CnnxError(f"batch and size must be at least 1, not {batch} and {size}.")
    shapes = {
        spec.name: tuple(
            n if isinstance(n, int) else batch if axis == 0 and len(spec.shape or ()) > 1 else size
            for axis, n in enumerate(spec.shape or ())
        )
        for spec in map(get_spec, get_feed_inputs(model))
    }
    if image and len(shape := shapes.get(image.name, ())) == 4:
        shapes[image.name] = shape[0], image.height or size, image.width or size, shape[3]
    return shapes


def generate_feeds(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    """Generate deterministic arrays of `shapes`, in the value range that each input expects."""
    rng, feeds = np.random.default_rng(0), {}
    for value in get_feed_inputs(model):
        spec, shape = get_spec(value), shapes[str(value.name)]
        if not isinstance(value.type, ir.TensorType):
            raise CnnxError(f"Input {spec.name!r} is not a tensor. Pass {format_option('data')}.")
        if math.prod(shape) * spec.dtype.itemsize > MAX_FEED_BYTES:
            raise CnnxError(
                f"Input {spec} would require over {MAX_FEED_BYTES >> 30} GiB as {list(shape)}. "
                f"Reduce {format_option('batch')} or {format_option('size')}."
            )
        feeds[spec.name] = infer_input_range(value).sample_array(rng, shape, spec.dtype)
    return feeds


def get_batch_size(feeds: Arrays) -> int:
    return next((len(array) for array in feeds.values() if array.ndim > 1), 1)
