"""Classify ops by the integer kernels that onnxruntime has for them."""

import math

import onnx_ir as ir

from cnnx.graphs.op_traits import RESHAPE_OPS
from cnnx.graphs.values import (
    get_attribute,
    get_constant,
    get_dims,
    get_input,
    get_optional_input,
    get_rank,
    get_scalar,
    is_float32,
    sole_producer,
)

# These ops move or select elements, so they apply to quantized values unchanged.
_MOVEMENT_OPS = RESHAPE_OPS | {"Transpose", "Slice", "DepthToSpace", "Gather", "Tile", "MaxPool"}
MERGE_OPS = ("Add", "Mul", "Concat")
_UNARY_OPS = ("Sigmoid", "LeakyRelu", "HardSigmoid", "HardSwish", "GlobalAveragePool")
HARD_SWISH_BOUND = 3.0  # HardSwish(x) is 0 for x < -3, and x for x > 3.
_MAX_STEM_CHANNELS = 4


def is_weighted(node: ir.Node) -> bool:
    """Return whether `node` is a Conv or dense layer with float32 input and constant weights."""
    if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
        return False
    x, weights, bias = get_input(node, 0), get_constant(node.inputs[1]), get_optional_input(node, 2)
    if weights is None or not weights.size or not is_float32(x) or get_constant(x) is not None:
        return False
    if get_rank(x) is None or (bias is not None and get_constant(bias) is None):
        return False
    if node.op_type == "Conv":
        return True
    is_unscaled = get_attribute(node, "alpha", 1) == get_attribute(node, "beta", 1) == 1
    has_row_bias = bias is None or all(size == 1 for size in (get_dims(bias) or ())[:-1])
    return weights.ndim == 2 and is_unscaled and has_row_bias and not get_attribute(node, "transA")


def is_data_movement(node: ir.Node) -> bool:
    if node.domain or len(node.outputs) != 1:
        return False
    if node.op_type == "Resize":
        is_cropping = get_attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return get_attribute(node, "mode", "nearest") == "nearest" and not is_cropping
    if node.op_type == "Pad":
        return get_optional_input(node, 2) is None or get_scalar(node.inputs[2]) == 0
    return node.op_type in _MOVEMENT_OPS


def get_clamp_bounds(node: ir.Node) -> tuple[float, float] | None:
    """Return the bounds of a Relu or Clip, if uint8 saturation can implement it."""
    if node.domain or node.op_type not in ("Relu", "Clip"):
        return None
    if node.op_type == "Relu":
        return 0.0, math.inf
    low, high = (
        default if get_optional_input(node, index) is None else get_scalar(node.inputs[index])
        for index, default in ((1, -math.inf), (2, math.inf))
    )
    return (low, high) if low is not None and high is not None and low <= 0 < high else None


def find_swish_consumer(value: ir.Value) -> ir.Node | None:
    """Return the Mul of `value * Sigmoid(value)`, if the Sigmoid has no other consumer."""
    for node in value.consumers():
        sigmoids = filter(None, (sole_producer(x, "Sigmoid") for x in node.inputs))
        if node.op_type == "Mul" and any(sigmoid.inputs[0] is value for sigmoid in sigmoids):
            return node
    return None


def has_integer_kernel(node: ir.Node) -> bool:
    """Return whether `node`, which has no weights, can compute on quantized inputs."""
    if node.domain or len(node.outputs) != 1 or not is_float32(node.outputs[0]):
        return False
    if node.op_type == "HardSigmoid":
        return get_attribute(node, "alpha", 0.2) > 0
    if node.op_type == "AveragePool":
        return not get_attribute(node, "ceil_mode") and not get_attribute(node, "dilations")
    return node.op_type in (*MERGE_OPS, *_UNARY_OPS) or get_clamp_bounds(node) is not None


def get_data_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node` that are activations, not weights or parameters."""
    count = len(node.inputs) if node.op_type in MERGE_OPS else 1
    return [value for value in node.inputs[:count] if value is not None]


def classify_layer(node: ir.Node) -> str:
    """Return the kernel class of `node`. Layers of one class have a similar int8 speedup."""
    if node.op_type != "Conv":
        return "dense" if is_weighted(node) else "join"
    _, channel_count, *kernel = get_dims(get_input(node, 1)) or ()
    if get_attribute(node, "group", 1) > 1:
        return "depthwise" if channel_count == 1 else "grouped"
    if all(size == 1 for size in (get_dims(node.outputs[0]) or (0, 0, 0))[2:]):
        return "single-pixel"
    if int(channel_count) <= _MAX_STEM_CHANNELS:
        return "stem"
    return "pointwise" if all(size == 1 for size in kernel) else "spatial"
