"""Convert a model from cnnx's default opset to the requested opset."""

import onnx
import onnx_ir as ir

from cnnx.errors import CnnxError, summarize_error
from cnnx.graphs import IR_VERSION, OPSET
from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import remove_dead_code, replace_value
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.symbolic_shapes import get_symbolic_shape, get_symbolic_value
from cnnx.graphs.values import get_attribute, get_input, get_integers, get_optional_input, get_rank
from cnnx.messages import format_option
from cnnx.passes.downgrade_fake_quantization import downgrade_fake_quantization
from cnnx.passes.rewriting import create_builder

SUPPORTED_OPSETS = range(11, 24)
_ALLOWZERO_SINCE = 14
_SINGLE_AXIS_SINCE = 13  # In older opsets, Softmax flattens all axes from `axis` on.


def check_opset(opset: int) -> None:
    if opset not in SUPPORTED_OPSETS:
        bounds = f"from {SUPPORTED_OPSETS[0]} to {SUPPORTED_OPSETS[-1]}"
        raise CnnxError(f"Opset {opset!r} is unsupported. Choose {bounds}.")


def convert_opset(model: ir.Model, opset: int) -> None:
    if opset > OPSET:
        from onnxscript import version_converter

        try:
            version_converter.convert_version(model, opset, fallback=False)
        except Exception as error:
            raise CnnxError(
                f"Cannot convert the model to opset {opset}: {summarize_error(error)}\n"
                f"No file was written. Omit {format_option('opset')}."
            ) from error
    elif opset < OPSET:
        _downgrade_opset(model, opset)
    model.opset_imports[""] = opset
    min_ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = min_ir_version if opset != OPSET else IR_VERSION


def _downgrade_opset(model: ir.Model, opset: int) -> None:
    downgrade_fake_quantization(model, opset)
    for node in list(model.graph.all_nodes()):
        op = create_builder(node)
        if (result := _decompose_node(op, node, opset)) is not None:
            replace_value(node.outputs[0], result, op)
    remove_dead_code(model)
    unsupported = {n.op_type: n for n in model.graph.all_nodes() if not _adapt_node(n, opset)}
    if unsupported:
        layers = {name: (get_layers(n) or ["the model"])[0] for name, n in unsupported.items()}
        ops = ", ".join(f"{name} (in {layer!r})" for name, layer in layers.items())
        raise CnnxError(
            f"Opset {opset} does not support the model's use of {ops}.\n"
            f"No file was written. Use a later opset, such as {format_option('opset', OPSET)}."
        )
    remove_dead_code(model)


def _decompose_node(op: Builder, node: ir.Node, opset: int) -> ir.Value | None:
    """Return `node` in older ops if `opset` lacks its op or a feature that it uses, or None."""
    if not node.inputs or (x := node.inputs[0]) is None:
        return None
    if not onnx.defs.has(node.op_type, opset):
        match node.op_type:
            case "HardSwish":
                return op.Mul(x, op.HardSigmoid(x, alpha=1 / 6, beta=0.5))
            case "Mish":
                return op.Mul(x, op.Tanh(op.Softplus(x)))
            case "GreaterOrEqual" | "LessOrEqual":
                strict = op.call(node.op_type.removesuffix("OrEqual"), *node.inputs)
                return op.Or(strict, op.Equal(*node.inputs))
            case "LayerNormalization" if (rank := get_rank(x)) and len(node.outputs) == 1:
                axes = list(range(get_attribute(node, "axis", -1) % rank, rank))
                centered = op.Sub(x, op.ReduceMean(x, axes))
                variance = op.ReduceMean(op.Mul(centered, centered), axes)
                deviation = op.Sqrt(op.Add(variance, get_attribute(node, "epsilon", 1e-5)))
                y = op.Mul(op.Div(centered, deviation), get_input(node, 1))
                return y if get_optional_input(node, 2) is None else op.Add(y, get_input(node, 2))
    elif node.op_type == "Reshape" and opset < _ALLOWZERO_SINCE and _can_have_literal_zero(node):
        return _reshape_with_literal_zeros(op, x, get_input(node, 1))
    elif node.op_type == "Shape" and node.attributes:
        if "start" not in onnx.defs.get_schema("Shape", opset).attributes:
            bounds = [get_attribute(node, "start", 0)], [get_attribute(node, "end", 1 << 30)]
            return op.Slice(op.Shape(x), *bounds)
    elif node.op_type.endswith("Softmax") and opset < _SINGLE_AXIS_SINCE and get_rank(x):
        order = list(range(get_rank(x) or 0))
        axis = get_attribute(node, "axis", -1)
        order[axis], order[-1] = order[-1], order[axis]
        if order == sorted(order):
            return op.call(node.op_type, x, axis=-1)
        return op.Transpose(op.call(node.op_type, op.Transpose(x, perm=order), axis=-1), perm=order)
    return None


def _can_have_literal_zero(reshape: ir.Node) -> bool:
    """Return whether the target shape can be 0 at an axis where the input shape is not."""
    if not get_attribute(reshape, "allowzero"):
        return False
    input_shape = get_symbolic_shape(get_input(reshape, 0)) or []
    target = get_symbolic_value(get_input(reshape, 1))
    return target is None or any(
        (size.symbols or not size.factor) and input_shape[axis : axis + 1] != [size]
        for axis, size in enumerate(target)
    )


def _reshape_with_literal_zeros(op: Builder, x: ir.Value, target: ir.Value) -> ir.Value:
    """Emulate `allowzero`: reshape the first 0 as -1 and the others as 1, then Expand 1 to 0."""
    is_zero = op.Equal(target, 0)
    zeros = op.cast(is_zero, ir.DataType.INT64)
    is_first_zero = op.And(is_zero, op.Equal(op.CumSum(zeros, 0), 1))
    reshaped = op.Reshape(x, op.Where(is_first_zero, -1, op.Add(target, zeros)))
    return op.Expand(reshaped, op.Sub(1, zeros))


def _adapt_node(node: ir.Node, opset: int) -> bool:
    """Convert inputs to attributes and drop default attributes. Return False if unsupported."""
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return bool(node.domain)
    new, old = (onnx.defs.get_schema(node.op_type, version) for version in (OPSET, opset))
    if new.since_version == old.since_version:
        return True
    for index in range(len(old.inputs), min(len(new.inputs), len(node.inputs))):
        if (value := node.inputs[index]) is not None:
            name, numbers = new.inputs[index].name, get_integers(value)
            if name not in old.attributes or numbers is None:
                return False
            node.attributes[name] = ir.AttrInt64s(name, numbers)
    if len(old.inputs) < len(new.inputs):
        node.resize_inputs(min(len(old.inputs), len(node.inputs)))
    if node.op_type == "Resize" and opset < _SINGLE_AXIS_SINCE:
        assert node.graph is not None
        for index in (i for i in (1, 2) if node.inputs[i] is None):  # Both inputs were required.
            node.replace_input_with(index, Builder(node.graph, []).constant([], ir.DataType.FLOAT))
    for name in [name for name in node.attributes if name not in old.attributes]:
        if not _is_redundant(node, name, new.attributes[name].default_value):
            return False
        del node.attributes[name]
    allowed = {c.type_param_str: c.allowed_type_strs for c in old.type_constraints}
    return all(
        f"tensor({value.dtype.name.lower()})" in allowed.get(formal.type_str, [formal.type_str])
        for formal, value in zip(old.inputs, node.inputs, strict=False)
        if value is not None and value.dtype is not None
    )


def _is_redundant(node: ir.Node, name: str, default: onnx.AttributeProto) -> bool:
    if name == "num_outputs":
        return True
    if name == "allowzero":
        return not _can_have_literal_zero(node)
    if name == "axis" and node.op_type.endswith("uantizeLinear"):
        return get_rank(get_input(node, 1)) == 0
    value = get_attribute(node, name)
    return bool(default.type) and ir.serde.deserialize_attribute(default).value == value
