"""Convert the data of a file with processing steps to data of its network."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from cnnx.data import Array, Feeds, Samples
from cnnx.data.lazy_arrays import LazyArray, is_ragged
from cnnx.data.pixel_scale import IDENTITY_SCALE
from cnnx.data.processing_record import ProcessingRecord
from cnnx.errors import CnnxError
from cnnx.graphs.io_specs import get_feed_inputs, get_spec
from cnnx.onnx_io.serialization import serialize_model
from cnnx.processing.preprocessing import build_preprocessing, get_image_value, get_layout
from cnnx.processing.step_model import NETWORK_INPUT
from cnnx.runtime import Session
from cnnx.state import parse_state


def match_network_inputs(samples: Samples, network: ir.Model, record: ProcessingRecord) -> Feeds:
    """Match `samples` to the file's inputs, and preprocess the images when they are read."""
    state_names = {variable.input for variable in parse_state(network.metadata_props)}
    specs = [get_spec(x) for x in get_feed_inputs(network) if x.name not in state_names]
    samples = replace(samples, names=tuple(map(record.get_network_name, samples.names)))
    if record.image is None:
        return samples.match_inputs(specs)
    x, preprocessing = get_image_value(network, record), build_preprocessing(network, record)
    image_spec = replace(get_spec(preprocessing.graph.inputs[0]), name=str(x.name))
    file_specs = [image_spec if spec.name == x.name else spec for spec in specs]
    # Without a scale, arrays are not rounded, so floats in 0..1 raise an error.
    feeds = replace(samples, pixel_scale=IDENTITY_SCALE, pixel_arrays="none").match_inputs(
        file_specs
    )
    images = _PreprocessedArray(feeds.arrays[image_spec.name], preprocessing, x)
    return replace(feeds, inputs=tuple(specs), arrays=feeds.arrays | {image_spec.name: images})


def convert_samples(samples: Samples, network: ir.Model, record: ProcessingRecord) -> Samples:
    """Return inputs of the source. Data that is not pixels, such as 0..1 floats, already is."""
    if record.image is None:
        return replace(samples, names=tuple(map(record.get_network_name, samples.names)))
    unfolded = replace(record, image=replace(record.image, is_scale_folded=False))
    try:
        feeds = match_network_inputs(samples, network, unfolded)
    except CnnxError:
        return convert_samples(samples, network, replace(record, image=None))
    return Samples(tuple(feeds.arrays.values()), tuple(feeds.arrays))


class _PreprocessedArray(LazyArray):
    """The values of the network's input `x` for `images`. It modifies `preprocessing`."""

    def __init__(self, images: Array, preprocessing: ir.Model, x: ir.Value):
        graph, layout = preprocessing.graph, get_layout(x)
        for value in (value for node in graph for value in node.outputs):
            value.shape = None  # The network's batch size may be static.
        graph.inputs[0].shape = ir.Shape([None] * 4)
        self._session = Session(serialize_model(preprocessing), threads=1)
        self._images, self._name = images, str(graph.inputs[0].name)
        self._is_batched = len(x.shape or ()) == 4 or layout.channel_axis is None
        self.is_ragged = is_ragged(images) and not (
            layout.height and layout.width and layout.channels
        )
        # The first of several image files may be unreadable.
        first = self._preprocess(
            np.zeros((1, *images.shape[1:])) if is_ragged(images) else images[:1]
        )
        self.shape, self.dtype = (len(images), *first.shape[1:]), first.dtype

    def read_samples(self, indices: np.ndarray) -> np.ndarray:
        if self._is_batched and not is_ragged(self._images):
            return self._preprocess(self._images[indices])
        return np.concatenate([self._preprocess(self._images[[index]]) for index in indices])

    def _preprocess(self, images: np.ndarray) -> np.ndarray:
        y = self._session.run({self._name: images})[NETWORK_INPUT]
        return y if self._is_batched else y[None]
