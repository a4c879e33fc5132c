"""Convert a reshaped feature map back to onnxruntime's NCHWc layout."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import build_depthwise_conv
from cnnx.graphs.op_traits import ELEMENTWISE_OPS
from cnnx.graphs.values import get_dims

# Convs and pools convert their input to NCHWc. These ops only preserve that layout.
_LAYOUT_PRESERVING_OPS = ELEMENTWISE_OPS | {"BatchNormalization", "Concat", "Resize"}


def ensure_nchwc_layout(op: Builder, x: ir.Value, old: ir.Value) -> ir.Value:
    """Return `x`, passed through an identity Conv if a consumer of `old` needs NCHWc input."""
    shape = get_dims(x) or ()
    is_needed = any(node.op_type in _LAYOUT_PRESERVING_OPS for node in old.consumers())
    if is_needed and len(shape) == 4 and isinstance(shape[1], int):
        return build_depthwise_conv(op, x, np.ones((1, 1)))
    return x
