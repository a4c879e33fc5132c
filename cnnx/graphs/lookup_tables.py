"""Build and read lookup tables.

A string table is a LabelEncoder, since the default domain has no such op. An integer table is a
binary search for `i`, followed by `Where(Equal(Gather(keys, i), x), Gather(values, i), default)`.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from cnnx.graphs.builder import Builder, generate_name
from cnnx.graphs.op_traits import DATA_MOVEMENT_OPS
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.values import get_attribute, get_dims, get_input, get_producer
from cnnx.onnx_io.loading import to_array

ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 2


def build_string_table(
    op: Builder, x: ir.Value, keys: Sequence[str], values: Sequence[int], default: int
) -> ir.Value:
    """Map each string of `x` to the int64 value of its key, or else to `default`."""
    if not keys:
        return op.Expand(op.constant(default), op.Shape(x))
    attributes = [
        ir.AttrStrings("keys_strings", keys),
        ir.AttrInt64s("values_int64s", values),
        ir.AttrInt64("default_int64", default),
    ]
    result = ir.Value(name=generate_name(), type=ir.TensorType(ir.DataType.INT64))
    refine_shape(result, get_dims(x))
    op.add_node(ir.Node(ML_DOMAIN, "LabelEncoder", [x], attributes, outputs=[result]))
    return result


def import_table_opset(model: ir.Model) -> None:
    if any(node.domain == ML_DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports[ML_DOMAIN] = _ML_OPSET


def read_table(node: ir.Node) -> dict[Any, Any]:
    """Return the entries of the table that ends at `node`, if any. None is the default's key."""
    if (keys := get_attribute(node, "keys_strings")) is not None:
        entries = zip(keys, get_attribute(node, "values_int64s", ()), strict=False)
        return {**dict(entries), None: get_attribute(node, "default_int64", -1)}
    is_found = get_producer(node.inputs[0], "Equal") if node.op_type == "Where" else None
    if is_found is None:
        return {}
    keys, values = (_read_gathered_vector(x) for x in (is_found.inputs[0], node.inputs[1]))
    is_search = len(keys) >= len(values) and all(isinstance(key, int) for key in keys)
    return dict(zip(keys, values, strict=False)) if is_search else {}


def _read_gathered_vector(value: ir.Value | None) -> list[Any]:
    gather = get_producer(value, "Gather")
    tensor = None if gather is None else get_input(gather, 0).const_value
    return [] if tensor is None or len(tensor.shape) != 1 else to_array(tensor).tolist()


def list_table_keys(value: ir.Value) -> list[Any]:
    """Return the keys of the tables that receive the elements of `value` unchanged."""
    keys: list[Any] = []
    visited, pending = {value}, [value]
    while pending:
        for node, index in pending.pop().uses():
            keys += get_attribute(node, "keys_strings", get_attribute(node, "cats_strings", ()))
            if node.op_type == "Equal" and index == 1:
                keys += (key for n in node.outputs[0].consumers() for key in read_table(n))
            is_copy = node.op_type in DATA_MOVEMENT_OPS and (not index or node.op_type == "Concat")
            copies = {y for y in node.outputs if is_copy or y.dtype == ir.DataType.STRING} - visited
            visited |= copies
            pending += (y for y in node.outputs if y in copies)
    return list(dict.fromkeys(keys))
