"""Translate a lookup in a constant table: a binary search for integers, or a string table."""

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from cnnx.graphs.builder import Builder
from cnnx.graphs.lookup_tables import build_string_table
from cnnx.graphs.values import get_scalar
from cnnx.translate.handlers.elementwise import emit_where
from cnnx.translate.handlers.shapes import INT64, ValuePair
from cnnx.translate.handlers.strings import require_text
from cnnx.translate.registry import RESOURCE_KEY, TfNode, Untranslatable, register_handler

_UPDATES = ("LookupTableInsertV2", "LookupTableRemoveV2", "LookupTableImportV2")


@register_handler("LookupTableFindV2")
def translate_lookup_table_find(
    op: Builder, node: TfNode, table: ir.Value, x: ir.Value, default: ir.Value
) -> ir.Value:
    keys, values = _read_table(node, table)
    if not keys.size:
        return op.Expand(default, op.Shape(x))
    if x.dtype != ir.DataType.STRING:
        is_found, matches = _search_integers(op, x, keys, op.constant(values, node.dtype))
    elif node.dtype == INT64 and (constant := get_scalar(default)) is not None:
        return build_string_table(op, x, keys.tolist(), values.tolist(), int(constant))
    else:
        index = build_string_table(op, x, keys.tolist(), range(keys.size), -1)
        is_found, matches = op.Greater(index, -1), op.Gather(op.constant(values, node.dtype), index)
    return emit_where(op, is_found, matches, default)


@register_handler("LookupTableSizeV2")
def translate_lookup_table_size(op: Builder, node: TfNode, table: ir.Value) -> ir.Value:
    size = tf.raw_ops.LookupTableSizeV2(table_handle=_require_handle(node, table))
    return op.constant(size.numpy())


def _search_integers(op: Builder, x: ir.Value, keys: np.ndarray, values: ir.Value) -> ValuePair:
    """Return whether each element of `x` is in the sorted `keys`, and if so its value."""
    # Pad to a power of 2 with the last entry, so that every search index is in range.
    step_count = (keys.size - 1).bit_length()
    padded_keys = op.constant(np.pad(keys, (0, 2**step_count - keys.size), "edge"), x.dtype)
    index = op.constant(0)
    for step in reversed(range(step_count)):
        candidate = op.Add(index, 2**step)
        index = op.Where(op.Greater(op.Gather(padded_keys, candidate), x), index, candidate)
    is_found = op.Equal(op.Gather(padded_keys, index), x)
    return is_found, op.Gather(values, op.Min(index, keys.size - 1))


def _require_handle(node: TfNode, table: ir.Value) -> tf.Tensor:
    users = node.operation.inputs[0].consumers()
    if RESOURCE_KEY not in table.meta or any(user.type in _UPDATES for user in users):
        raise Untranslatable("its table must be initialized before inference and not modified")
    return table.meta[RESOURCE_KEY]


def _read_table(node: TfNode, table: ir.Value) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and values, sorted by key, since a hash table's order is arbitrary."""
    tensors = tf.raw_ops.LookupTableExportV2(
        table_handle=_require_handle(node, table), Tkeys=node.attr("Tin"), Tvalues=node.attr("Tout")
    )
    keys, values = (require_text(t.numpy()) if t.dtype == tf.string else t.numpy() for t in tensors)
    if values.ndim != 1:
        raise Untranslatable("its table values must be scalars")
    order = np.argsort(keys)
    return keys[order], values[order]
