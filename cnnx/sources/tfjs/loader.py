"""Load a TensorFlow.js model as a Keras model or as a graph."""

from cnnx.sources.formats import DetectedModel
from cnnx.sources.load_options import LoadOptions
from cnnx.sources.narrow_weights import NarrowWeight, compute_weight_key
from cnnx.sources.tfjs.graph_model import load_graph_model
from cnnx.sources.tfjs.layers_model import load_layers_model
from cnnx.sources.tfjs.manifest import Weight
from cnnx.sources.traced_source import TracedSource

_MIN_NARROW_SIZE = 256  # Below this element count, the dequantizing nodes outweigh the saving.


def load_tfjs_model(file: DetectedModel, options: LoadOptions) -> TracedSource:
    document, weights = file.tfjs.document, file.tfjs.read_weights()
    if "node" in document["modelTopology"]:  # Early converters wrote no `format`.
        source = load_graph_model(document, weights, options)
    else:
        source = load_layers_model(file.path, document["modelTopology"], weights, options)
    source.narrow_weights = {
        compute_weight_key(w.dequantize()): NarrowWeight(w.stored, w.spec.scale, w.spec.minimum)
        for w in filter(_is_narrow, weights.values())
    }
    return source


def _is_narrow(weight: Weight) -> bool:
    is_quantized = weight.spec.dtype.kind == "f" and weight.stored.dtype != weight.spec.dtype
    return is_quantized and weight.stored.size >= _MIN_NARROW_SIZE
