"""The lookup table of the domain ai.onnx.ml."""

from typing import Any

import numpy as np

from cnnx.reference.ops.registry import Array, op

_DTYPES = {"strings": object, "int64s": np.int64, "floats": np.float32}
_DEFAULTS = {"strings": "_Unused", "int64s": -1, "floats": -0.0}


@op(since=2, domain="ai.onnx.ml")
def LabelEncoder(x: Array, **attributes: Any) -> Array:
    keys = attributes.get("keys_strings", attributes.get("keys_int64s"))
    kind = next((kind for kind in _DTYPES if f"values_{kind}" in attributes), None)
    if keys is None or kind is None or "default_tensor" in attributes:
        raise NotImplementedError("float keys and tensor attributes are unsupported")
    table = dict(zip(keys, attributes[f"values_{kind}"], strict=True))
    default = attributes.get(f"default_{kind.removesuffix('s')}", _DEFAULTS[kind])
    values = [table.get(key, default) for key in x.ravel().tolist()]
    return np.array(values, _DTYPES[kind]).reshape(x.shape)
