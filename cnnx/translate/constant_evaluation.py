"""Evaluate in TensorFlow the small constants that handlers require, such as axes and pads."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_constant
from cnnx.graphs.weight_encoding import (
    Step,
    WeightEncoding,
    get_narrow_encoding,
    is_weight_shape,
    list_dtype_values,
    set_encoding,
)
from cnnx.sources.random_ops import draws_anew

# The `Value.meta` key that marks an initializer as a variable. Only the passes fold arithmetic on
# variables, so that the unoptimized graph has the same rounding as the source.
VARIABLE_KEY = "cnnx.variable"
WEIGHT_QUANTIZERS: set[str] = set()  # The ops whose handlers turn a constant into integers.
_MAX_ELEMENTS = 1 << 16
_UNPACKING_OPS = ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift", "Sub")
_FORWARDING_OPS = ("Identity", "ReadVariableOp")

type _Outputs = list[np.ndarray] | None


def evaluate_constant_op(operation: tf.Operation, inputs: Sequence[ir.Value]) -> _Outputs:
    """Return the outputs of `operation` if it is foldable and all `inputs` are constants."""
    if operation.type in WEIGHT_QUANTIZERS or any(map(get_narrow_encoding, inputs)):
        return None  # The result would be a weight in a wider dtype.
    arrays = [None if VARIABLE_KEY in x.meta else get_constant(x) for x in inputs]
    sizes = [tensor.shape.num_elements() or 0 for tensor in operation.outputs]
    if max(sizes) > _MAX_ELEMENTS or any(array is None for array in arrays):
        return None
    if operation.type == "GatherV2" and sizes[0] > np.size(arrays[0]):  # type: ignore[arg-type]
        shape = operation.outputs[0].shape
        if is_weight_shape(
            tuple(shape)
        ):  # It repeats the scale or offset of each block of weights.
            return None
    return evaluate_op(operation, arrays)


def tabulate_bit_op(
    op: Builder, operation: tf.Operation, inputs: Sequence[ir.Value]
) -> ir.Value | None:
    """Fold an op that unpacks 4-bit weights from bytes into a table, which the bytes index."""
    encoding = get_narrow_encoding(inputs[0]) if operation.type in _UNPACKING_OPS else None
    if encoding is None or encoding.stored.itemsize > 1 or operation.inputs[0].dtype.size > 1:
        return None
    operand = get_constant(inputs[1])
    if operand is None or operand.ndim or any(s.op_type != "Lookup" for s in encoding.steps):
        return None
    table = WeightEncoding(list_dtype_values(encoding.stored.dtype), encoding.steps).decode_array()
    if (results := evaluate_op(operation, [table, operand])) is None:
        return None
    encoding = WeightEncoding(encoding.stored, (Step("Lookup", results[0]),))
    return set_encoding(op.constant(encoding.decode_array()), encoding)


def evaluate_tensor(tensor: tf.Tensor, values: Mapping[str, ir.Value]) -> np.ndarray | None:
    """Return the value of `tensor`, of any size, if it depends only on constants and variables.

    `values` has the translations of the ancestors of `tensor`.
    """
    arrays: dict[str, np.ndarray] = {}
    pending = [tensor]
    while pending:
        current = pending[-1]
        operation = current.op
        if (array := get_constant(values.get(current.name))) is not None:
            arrays[current.name] = array
        elif missing := [x for x in operation.inputs if x.name not in arrays]:
            pending.append(missing[0])
            continue
        else:
            inputs = [arrays[x.name] for x in operation.inputs]
            results = (
                inputs if operation.type in _FORWARDING_OPS else evaluate_op(operation, inputs)
            )
            if results is None:
                return None
            arrays.update(zip((y.name for y in operation.outputs), results, strict=True))
        pending.pop()
    return arrays[tensor.name]


def evaluate_op(operation: tf.Operation, arrays: Sequence[np.ndarray | None]) -> _Outputs:
    if not arrays or any(array is None for array in arrays) or not _is_foldable(operation):
        return None
    function = getattr(tf.raw_ops, operation.type)
    with tf.device("/CPU:0"):
        tensors = [tf.cast(a, t.dtype) for a, t in zip(arrays, operation.inputs, strict=True)]
        try:
            results = function(**_bind_arguments(operation, tensors, function))
        except tf.errors.OpError, TypeError:  # There is no CPU kernel, so the handler is used.
            return None
    return [np.asarray(result.numpy()) for result in tf.nest.flatten(results)]


def _is_foldable(operation: tf.Operation) -> bool:
    definition = operation.op_def
    has_callback = any(a.type == "func" or a.name == "token" for a in definition.attr)
    dtypes = [tensor.dtype for tensor in (*operation.inputs, *operation.outputs)]
    return (
        hasattr(tf.raw_ops, operation.type)
        and not definition.is_stateful
        and not draws_anew(operation)
        and not has_callback
        and all(dtype.is_floating or dtype.is_integer or dtype.is_bool for dtype in dtypes)
    )


def _bind_arguments(operation: tf.Operation, tensors: list[tf.Tensor], function: Callable) -> dict:
    arguments = {}
    for parameter in operation.op_def.input_arg:
        if parameter.number_attr or parameter.type_list_attr:
            count = operation.get_attr(parameter.number_attr or parameter.type_list_attr)
            count = len(count) if parameter.type_list_attr else count
            arguments[parameter.name], tensors = tensors[:count], tensors[count:]
        else:
            arguments[parameter.name] = tensors.pop(0)
    attribute_names = set(inspect.signature(function).parameters) & set(operation.node_def.attr)
    return arguments | {name: operation.get_attr(name) for name in attribute_names}
