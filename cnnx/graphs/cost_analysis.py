"""Count the parameters and multiply-adds of each layer of a graph."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from cnnx.graphs.provenance import get_layers, parse_layer_name
from cnnx.graphs.values import get_attribute, get_dims

type _Sizes = tuple[int, ...]

# The ops that consist of multiply-adds, each with the input index of its second factor.
_FACTOR_INDEX = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "ConvTranspose": 1, "Gemm": 1}
_FACTOR_INDEX |= {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3, "Einsum": 0}
_FACTOR_INDEX |= {"RNN": 1, "GRU": 1, "LSTM": 1}
# Only input 0 of these ops can be a weight.
_FIRST_INPUT_ONLY = ("Resize", "Upsample", "QuantizeLinear", "DequantizeLinear", "Pad", "Clip")
_QUANTIZED = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)


def get_layer_name(node: ir.Node) -> str:
    """Return the main layer of `node` from its metadata, or else from its name, `layer/Op`."""
    return next(iter(get_layers(node)), None) or parse_layer_name(node.name or node.op_type)


def count_layer_parameters(model: ir.Model) -> Counter[str]:
    """Count a shared weight for its first layer only, and exclude scalars and indices."""
    counts: Counter[str] = Counter()
    seen = set()
    for node in model.graph.all_nodes():
        for value in node.inputs[:1] if node.op_type in _FIRST_INPUT_ONLY else node.inputs:
            tensor = None if value is None else ir.convenience.get_const_tensor(value)
            if tensor is None or not len(tensor.shape) or value in seen:
                continue
            is_float = tensor.dtype.is_floating_point()
            if is_float or tensor.dtype in _QUANTIZED or node.op_type == "DequantizeLinear":
                seen.add(value)
                counts[get_layer_name(node)] += tensor.size
    return counts


def has_multiply_adds(node: ir.Node) -> bool:
    return node.op_type in _FACTOR_INDEX and not node.domain


def count_multiply_adds(node: ir.Node, inputs: Sequence[_Sizes], output: _Sizes) -> int:
    """Count the multiply-adds of the direct algorithm from the input and output shapes."""
    x, factor = inputs[0], inputs[_FACTOR_INDEX[node.op_type]]
    match node.op_type:
        case "Conv" | "ConvInteger" | "QLinearConv":
            return math.prod(output) * math.prod(factor[1:])
        case "ConvTranspose":
            return math.prod(x) * math.prod(factor[1:])
        case "Gemm":
            return math.prod(output) * x[0 if get_attribute(node, "transA") else 1]
        case "RNN" | "GRU" | "LSTM":
            return x[0] * x[1] * (math.prod(factor) + math.prod(inputs[2]))
        case "Einsum":
            return _count_einsum_products(get_attribute(node, "equation"), inputs)
    return math.prod(output) * x[-1]


def _count_einsum_products(equation: str, inputs: Sequence[_Sizes]) -> int:
    sizes: dict[str, int] = {}
    broadcast = 1
    terms = equation.replace(" ", "").split("->")[0].split(",")
    for term, shape in zip(terms, inputs, strict=True):
        before, _, after = term.partition("...")
        end = len(shape) - len(after)
        sizes.update(zip(before + after, shape[: len(before)] + shape[end:], strict=True))
        broadcast = max(broadcast, math.prod(shape[len(before) : end]))
    return math.prod(sizes.values()) * broadcast if len(inputs) > 1 else 0


def infer_multiply_adds(model: ir.Model, shapes: Mapping[str, _Sizes]) -> dict[ir.Node, int | None]:
    """Count from inferred shapes, or return None, as in a loop. Overwrite the shapes in `model`."""
    for value in model.graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[str(value.name)])
    for value in (value for node in model.graph for value in node.outputs):
        value.shape = None
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    counts: dict[ir.Node, int | None] = {}
    for node in filter(has_multiply_adds, model.graph.all_nodes()):
        output = next((value for value in node.outputs if value.name), None)
        *inputs, result = node_shapes = list(map(_get_static_shape, (*node.inputs, output)))
        is_known = node.graph is model.graph and None not in node_shapes
        counts[node] = count_multiply_adds(node, inputs, result) if is_known else None  # type: ignore[arg-type]
    return counts


def _get_static_shape(value: ir.Value | None) -> _Sizes | None:
    if value is None:
        return ()
    shape = get_dims(value) if value.const_value is None else tuple(value.const_value.shape.numpy())
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    return sizes if sizes == shape else None
