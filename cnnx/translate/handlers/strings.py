"""Handlers and helpers for string tensors."""

import numpy as np
import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.graphs.builder import Builder
from cnnx.graphs.lookup_tables import build_string_table
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.onnx_io.loading import to_array
from cnnx.strings import to_string_array
from cnnx.translate.registry import TfNode, Untranslatable, register_handler


def require_text(data: np.ndarray) -> np.ndarray:
    try:
        return to_string_array(data)
    except CnnxError:
        raise Untranslatable("it holds bytes that are not UTF-8 text") from None


@register_handler("AsString")
def translate_as_string(op: Builder, node: TfNode, x: ir.Value) -> ir.Value:
    if not node.attr("T").is_integer or node.attr("width") > 0:
        raise Untranslatable("only integers without a width can be formatted")
    return op.Cast(x, to=node.dtype)


def emit_equal(op: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Compare strings through integer codes, since Equal accepts them only from opset 19."""
    if x.dtype != ir.DataType.STRING:
        return op.Equal(x, y)
    x, y = (x, y) if x.const_value is None else (y, x)
    if y.const_value is not None:
        keys, codes = np.unique(to_array(y.const_value), return_inverse=True)
        x_codes = build_string_table(op, x, keys.tolist(), range(len(keys)), -1)
        return op.Equal(x_codes, codes.astype("int64").reshape(y.const_value.shape.numpy()))
    flat = [op.Reshape(strings, [-1]) for strings in (x, y)]
    codes = op.Unique(op.Concat(*flat, axis=0), outputs=3)[2]
    x_size = op.Shape(flat[0])
    parts = op.Slice(codes, [0], x_size), op.Slice(codes, x_size, [INT64_MAX])
    shapes = op.Shape(x), op.Shape(y)
    return op.Equal(*(op.Reshape(*pair, allowzero=1) for pair in zip(parts, shapes, strict=True)))
