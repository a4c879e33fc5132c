"""Detect the pixel range that a model expects, from its metadata or its preprocessing nodes."""

import numpy as np
import onnx_ir as ir

from cnnx.data.pixel_scale import IDENTITY_SCALE, ImageLayout
from cnnx.graphs.io_specs import get_feed_inputs, get_spec
from cnnx.graphs.op_traits import DATA_MOVEMENT_OPS
from cnnx.graphs.values import get_constant
from cnnx.metadata_keys import PIXEL_SCALE_KEY
from cnnx.state import parse_state

_MAX_DEPTH = 12
# The divisors that normalize pixels to 0..1 or -1..1, and the range of the subtracted means.
_DIVISORS = np.array([127, 127.5, 128, 255, 256])
_MEANS = (90, 140)


def detect_pixel_scale(model: ir.Model) -> str | None:
    """Return the recorded scale, or else "0..255" if the model rescales every image input."""
    if recorded := model.metadata_props.get(PIXEL_SCALE_KEY):
        return recorded
    state_names = {variable.input for variable in parse_state(model.metadata_props)}
    inputs = [value for value in get_feed_inputs(model) if value.name not in state_names]
    images = [value for value in inputs if ImageLayout.from_spec(get_spec(value))]
    return IDENTITY_SCALE if images and all(_is_rescaled(value, 0) for value in images) else None


def _is_rescaled(value: ir.Value, depth: int) -> bool:
    """Return whether all consumers of `value`, other than Shape nodes, rescale it."""
    consumers = [(node, index) for node, index in value.uses() if node.op_type != "Shape"]
    return bool(consumers) and all(
        depth < _MAX_DEPTH and all(_is_rescaled(result, depth + 1) for result in node.outputs)
        if node.op_type in DATA_MOVEMENT_OPS
        else _is_rescaling(node, index)
        for node, index in consumers
    )


def _is_rescaling(node: ir.Node, index: int) -> bool:
    if node.op_type not in ("Mul", "Div", "Add", "Sub") or (index and node.op_type == "Div"):
        return False
    constant = get_constant(node.inputs[1 - index])
    if constant is None or not 0 < constant.size <= 4 or not constant.all():
        return False
    constant = constant.astype(np.float64).reshape(-1, 1)
    if node.op_type in ("Mul", "Div"):
        divisors = constant if node.op_type == "Div" else 1 / constant
        return bool(np.isclose(divisors, _DIVISORS, rtol=1e-3).any(axis=1).all())
    means = constant if node.op_type == "Sub" else -constant
    return bool(((_MEANS[0] <= means) & (means <= _MEANS[1])).all())
