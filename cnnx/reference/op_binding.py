"""Bind a node to its NumPy kernel."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.onnx_io.loading import to_array
from cnnx.reference.functions import list_function_ops
from cnnx.reference.log_sum_fusion import fuse_log_sum
from cnnx.reference.ops import registry
from cnnx.reference.precision import resolve_target_dtype

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")


def supported_ops() -> list[str]:
    """Return the names of the ops that have a NumPy kernel or an ONNX function body."""
    # Bernoulli's function body is nondeterministic, so its output cannot be verified.
    return sorted({*registry.list_op_names(), *list_function_ops()} - {"Bernoulli"})


def bind_op(
    node: ir.Node, attributes: Mapping[str, ir.Attr], opset: int, dtype: np.dtype | None
) -> Callable[..., Any] | None:
    """Return the kernel of `node` with non-graph `attributes` bound, or None if there is none."""
    definition = registry.find_op(node.op_type, opset, node.domain)
    if definition is None:
        return None
    for name in attributes:
        if not definition.accepts_attribute(name):
            raise NotImplementedError(f"the attribute {name!r} is unsupported at opset {opset}")
    keywords = {
        name: _to_python(attribute)
        for name, attribute in attributes.items()
        if attribute.type != ir.AttributeType.GRAPH
    }
    if "num_outputs" in definition.parameters:
        keywords.setdefault("num_outputs", len(node.outputs))
    if dtype is None:
        # Fusion is disabled with a working dtype, which must expose each node's rounding error.
        return fuse_log_sum(node, partial(definition.function, **keywords), keywords)

    for name in keywords.keys() & _DTYPE_ATTRIBUTES:
        keywords[name] = resolve_target_dtype(keywords[name], dtype)
    function = partial(definition.function, **keywords)
    if node.op_type not in ("Cast", "CastLike"):
        return function

    def run_cast(x: np.ndarray, *like: np.ndarray) -> np.ndarray:
        # CastLike's second input has the working dtype, so use its declared dtype as the target.
        if like and (value := node.inputs[1]) is not None and value.dtype:
            like = (np.empty(0, ir.DataType(resolve_target_dtype(value.dtype, dtype)).numpy()),)
        y = function(x, *like)
        is_float = (
            y.dtype.kind not in "biuO" and ir.DataType.from_numpy(y.dtype).is_floating_point()
        )
        return y.astype(dtype, copy=False) if is_float else y

    return run_cast


def _to_python(attribute: ir.Attr) -> Any:
    value = attribute.value
    match attribute.type:
        case ir.AttributeType.TENSOR:
            return to_array(value)
        case ir.AttributeType.FLOAT | ir.AttributeType.FLOATS:
            # Round to float32, as serializing the in-memory attribute would.
            return np.asarray(value, np.float32).tolist()
        case ir.AttributeType.INTS | ir.AttributeType.STRINGS:
            return list(value)
        case ir.AttributeType.SPARSE_TENSOR:
            raise NotImplementedError("sparse tensors are unsupported")
    return value
