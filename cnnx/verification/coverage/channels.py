"""Test the weights that read an inactive channel, and so affect no value on ordinary samples."""

import numpy as np

from cnnx.graphs.provenance import LAYER_OPS
from cnnx.graphs.values import get_subgraphs
from cnnx.verification.coverage.subgraph_pairs import SubgraphPair
from cnnx.verification.diagnostics.layer_fault import LayerFault
from cnnx.verification.tolerance.discontinuities import is_discontinuous

# Below this fraction of a tensor's peak, a channel can mask a weight error of 1%.
_MIN_ACTIVE_FRACTION = 0.02
_PERIOD = 10_007  # A prime period keeps rows and channels from repeating each other.
_NOTE = (
    "The defect is in weights whose input channels were inactive on the test inputs. It was found "
    "with nonzero values in those channels, against cnnx's unoptimized translation of the layer."
)


def find_channel_fault(pair: SubgraphPair, channels_first: bool) -> LayerFault | None:
    nodes = pair.original.subgraph.nodes
    if len(pair.inputs) != 1 or not any(node.op_type in LAYER_OPS for node in nodes):
        return None
    ((value, x),) = pair.input_arrays.items()
    if any(is_discontinuous(node) or get_subgraphs(node) for node in nodes):
        return None  # Its shapes may depend on the input's elements.
    if not _has_inactive_channel(x, channels_first):
        return None
    active = x[np.abs(x) >= _MIN_ACTIVE_FRACTION * np.abs(x).max()]
    elements = np.random.default_rng(pair.baseline.seed).choice(active, _PERIOD)
    pair = pair.replace_inputs({value: np.resize(elements, x.shape)})
    if pair.is_close(pair.file.run(np.float32), pair.original.run(np.float32)):
        return None
    return pair.find_fault(pair.file.run(), pair.original.run(), _NOTE)


def _has_inactive_channel(x: np.ndarray, channels_first: bool) -> bool:
    """Ignore the border of `x`, because only some of a kernel's taps read it."""
    if x.dtype.kind != "f" or x.ndim < 2 or not x.size:
        return False
    x = np.moveaxis(x, 1, -1) if channels_first else x
    inner = x[:, *(slice(1, -1) if size > 2 else slice(None) for size in x.shape[1:-1])]
    axes = tuple(range(x.ndim - 1))
    peaks = np.maximum(inner.max(axes), -inner.min(axes))
    return bool(peaks.min() < _MIN_ACTIVE_FRACTION * peaks.max() < np.inf)
