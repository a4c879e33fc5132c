"""Predict, without a GPU, which nodes onnxruntime's CUDA provider leaves to the CPU."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from cnnx.graphs import OPSET
from cnnx.graphs.data_flow import find_dependent_values
from cnnx.graphs.values import get_attribute
from cnnx.messages import format_count, format_list
from cnnx.passes.ort_cuda.crop_conv_transpose import has_asymmetric_pads
from cnnx.passes.ort_cuda.expand_recurrence import has_cudnn_form

TABLE_PATH = Path(__file__).with_suffix(".txt")
DTYPE_NAMES = """float16 bfloat16 float double bool int8 int16 int32 int64 uint8 uint16 uint32
    uint64""".split()  # noqa: SIM905


class _Kernel(NamedTuple):
    opsets: range
    dtypes: dict[str, list[str]]  # By type constraint.


def list_cpu_nodes(model: ir.Model) -> list[tuple[str, str]]:
    """Return names and op types. Omit nodes on constants and shapes: they copy no activation."""
    dependent = find_dependent_values(model.graph, model.graph.inputs)
    opset = model.opset_imports.get("", 0)
    nodes = [
        node
        for node in model.graph.all_nodes()
        # The provider implements most of its own domain, and inlines a model's functions.
        if node.domain != "com.microsoft" and node.op_identifier() not in model.functions
        if not dependent.isdisjoint(node.outputs) and not has_kernel(node, {}, opset)
    ]
    return [(node.name or node.op_type, node.op_type) for node in nodes]


def describe_cpu_nodes(nodes: Sequence[tuple[str, str]]) -> list[str]:
    """Return a note about `nodes`, if there are any."""
    names = format_list([n if n.endswith(op_type) else f"{n} ({op_type})" for n, op_type in nodes])
    count = format_count(len(nodes), "node")
    return [f"On CUDA, {count} would leave the GPU for the CPU: {names}."] if nodes else []


def has_kernel(
    node: ir.Node, substitutions: Mapping[ir.DataType, ir.DataType], opset: int = OPSET
) -> bool:
    """`substitutions` maps the dtypes of `node` to those that it would have after a Cast."""
    kernels = [k for k in _load_table().get(node.op_type, ()) if opset in k.opsets]
    if node.domain or not kernels or not _has_supported_attributes(node):
        return False
    if not onnx.defs.has(node.op_type, opset):  # onnxruntime defines it, as `Affine`.
        return True
    schema = onnx.defs.get_schema(node.op_type, opset)
    operands = [
        (formals[min(index, len(formals) - 1)].type_str, substitutions.get(dtype, dtype))
        for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs))
        for index, value in enumerate(values)
        if value is not None and (dtype := value.dtype) is not None
    ]
    return any(
        all(dtype.name.lower() in kernel.dtypes.get(kind, DTYPE_NAMES) for kind, dtype in operands)
        for kernel in kernels
    )


def _has_supported_attributes(node: ir.Node) -> bool:
    match node.op_type:
        case "LSTM" | "GRU" | "RNN":
            return has_cudnn_form(node)
        case "ConvTranspose":
            return "SAME" not in get_attribute(node, "auto_pad", "") and not has_asymmetric_pads(
                node
            )
        case "ArgMax" | "ArgMin":
            return not get_attribute(node, "select_last_index")
    return True


@cache
def _load_table() -> dict[str, list[_Kernel]]:
    table = defaultdict(list)
    for line in TABLE_PATH.read_text("utf-8").splitlines():
        if not line.startswith("#"):
            op_type, first, last, *constraints = line.split()
            opsets = range(int(first), 1 << 16 if last == "*" else int(last) + 1)
            pairs = (constraint.split("=") for constraint in constraints)
            table[op_type].append(_Kernel(opsets, {k: names.split(",") for k, names in pairs}))
    return table
