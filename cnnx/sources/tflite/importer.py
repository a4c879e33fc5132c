"""Import a TFLite subgraph's operators into the function that is being traced."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tensorflow as tf

from cnnx.errors import CnnxError, UnsupportedOpsError, summarize_error
from cnnx.messages import format_option
from cnnx.sources.load_options import LoadOptions
from cnnx.sources.tflite.dynamic_range import RECURRENT_OPERATORS, get_dynamic_quantizer
from cnnx.sources.tflite.flatbuffer_model import (
    CALL_OPTIONS,
    OMITTED_INPUT,
    RESOURCE_OPERATORS,
    STATE_INPUTS,
    ResourceKey,
    TfliteModel,
    TfliteOperator,
    TfliteSubgraph,
    TfliteTensor,
    to_int_list,
)
from cnnx.sources.tflite.integer_copies import COPYING_OPERATORS, reinterpret_tensor
from cnnx.sources.tflite.operator_context import (
    OperatorContext,
    apply_activation,
    overflows_multiplier,
    quantize_tensor,
    to_declared_dtype,
    to_internal_dtype,
)
from cnnx.sources.tflite.operators import OPERATOR_IMPORTERS
from cnnx.sources.tflite.variables import TfliteVariables
from cnnx.sources.while_loop import build_while_loop

_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")


def get_name_scope(tensor_index: int) -> str:
    return f"slot{tensor_index}"


@dataclass(frozen=True)
class ImportContext:
    model: TfliteModel
    variables: TfliteVariables
    rounds_inputs: bool  # Whether to reproduce the rounding of each hybrid kernel's input.


def import_subgraph(
    context: ImportContext, graph: TfliteSubgraph, arguments: Sequence[Any]
) -> tuple[list[Any], dict[int, Any]]:
    """Return the outputs of `graph`, and all imported values by tensor index.

    The value of a resource handle is its `ResourceKey`.
    """
    values: dict[int, Any] = dict(graph.resource_keys)
    values |= {i: tensor.constant for i, tensor in enumerate(graph.tensors) if tensor.is_constant}
    variables = context.variables.tensors if graph is context.model.subgraphs[0] else {}
    for index, x in (*variables.items(), *zip(graph.inputs, arguments, strict=True)):
        with tf.name_scope(get_name_scope(index)):
            x = x.read_value() if isinstance(x, tf.Variable) else x
            values[index] = to_internal_dtype(x, graph.tensors[index])
    for operator in graph.find_operators(graph.inputs, graph.outputs):
        if operator.op_type in ("CALL_ONCE", "VAR_HANDLE"):
            continue
        try:
            with tf.name_scope(get_name_scope((operator.outputs or operator.inputs[::-1])[0])):
                results = _import_operator(context, graph, operator, values)
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise CnnxError(
                f"{graph.get_layer_name(operator)!r} ({operator.op_type}) has invalid inputs: "
                f"{summarize_error(error)}\n"
                f"Check {format_option('inputs')} and {format_option('shape')}."
            ) from error
        values |= dict(zip(operator.outputs + operator.state_inputs, results, strict=True))
    for index, variable in variables.items():
        with tf.name_scope(get_name_scope(index)):
            variable.assign(_to_declared_value(values[index], graph.tensors[index]))
    outputs = []
    for index in graph.outputs:
        with tf.name_scope(get_name_scope(index)):
            outputs.append(_to_declared_value(values[index], graph.tensors[index]))
    return outputs, values


def _to_declared_value(value: Any, tensor: TfliteTensor) -> Any:
    return value if isinstance(value, ResourceKey) else to_declared_dtype(value, tensor)


def _import_operator(
    context: ImportContext, graph: TfliteSubgraph, operator: TfliteOperator, values: dict[int, Any]
) -> list[Any]:
    inputs = [None if index == OMITTED_INPUT else graph.tensors[index] for index in operator.inputs]
    outputs = [graph.tensors[index] for index in operator.outputs + operator.state_inputs]
    if operator.op_type in (*CALL_OPTIONS, *RESOURCE_OPERATORS):
        arguments = [_to_declared_value(values[i], graph.tensors[i]) for i in operator.inputs]
        if operator.op_type in CALL_OPTIONS:
            results = _import_control_flow(context, operator, arguments)
        elif operator.op_type == "READ_VARIABLE":
            results = [context.variables.get_resource(arguments[0], outputs[0]).read_value()]
        else:
            tensor, results = graph.tensors[operator.inputs[1]], []
            context.variables.get_resource(arguments[0], tensor).assign(arguments[1])
        return list(map(to_internal_dtype, results, outputs, strict=True))
    input_values = list(map(values.get, operator.inputs))
    if operator.op_type == "DENSIFY":  # A sparse constant is already decoded.
        return input_values
    raw = operator.raw
    op = OperatorContext(
        raw.builtinOptions,
        inputs,
        input_values,
        outputs[0],
        b"" if raw.customOptions is None else bytes(raw.customOptions),
        [graph.tensors[index] for index in to_int_list(raw.intermediates)],
        get_dynamic_quantizer(graph, operator) if context.rounds_inputs else None,
    )
    results = _compute_real_outputs(operator.op_type, op, outputs)
    # A recurrent operator applies its activation inside the cell.
    is_recurrent = operator.op_type in (*RECURRENT_OPERATORS, *STATE_INPUTS)
    fused = 0 if is_recurrent else op.get_option("fusedActivationFunction", 0)
    quantized = []
    for result, tensor in zip(results, outputs, strict=True):
        if result.shape.rank is None:  # A shape override may change sizes, but not ranks.
            result.set_shape([None] * len(tensor.shape))
        if result.shape.rank and result.shape[-1] is None and tensor.shape:
            result.set_shape([*result.shape[:-1], tensor.shape[-1]])
        activated = apply_activation(result, fused, tensor.quantization)
        quantized.append(quantize_tensor(activated, tensor, overflows_multiplier(graph, operator)))
    return quantized


def _compute_real_outputs(
    op_type: str, op: OperatorContext, outputs: list[TfliteTensor]
) -> list[Any]:
    import_operator = OPERATOR_IMPORTERS[op_type]
    if op_type in COPYING_OPERATORS:
        variants = [[reinterpret_tensor(x, output) for x in op.inputs] for output in outputs]
        if any(inputs != op.inputs for inputs in variants):
            contexts = (replace(op, inputs=inputs) for inputs in variants)
            return [tf.nest.flatten(import_operator(x))[i] for i, x in enumerate(contexts)]
    return tf.nest.flatten(import_operator(op))


def _import_control_flow(
    context: ImportContext, operator: TfliteOperator, inputs: list[Any]
) -> list[Any]:
    """Handles bypass TensorFlow's loop or conditional, which takes only tensors."""
    callees = [context.model.subgraphs[index] for index in operator.callees]
    if operator.op_type == "STABLEHLO_COMPOSITE":
        return import_subgraph(context, callees[0], inputs)[0]
    operands = inputs if operator.op_type == "WHILE" else inputs[1:]
    returned: list[Any] = list(operands) if operator.op_type == "WHILE" else []

    def call_subgraph(graph: TfliteSubgraph, tensors: Sequence[Any]) -> list[Any]:
        return import_subgraph(context, graph, _insert_handles(tensors, operands))[0]

    def call_body(graph: TfliteSubgraph, tensors: Sequence[Any]) -> list[Any]:
        results = call_subgraph(graph, tensors)
        returned[:] = returned or results
        if _list_handles(results) != _list_handles(returned):
            raise ValueError("a resource handle depends on the condition")
        return _omit_handles(results)

    def call_condition(tensors: Sequence[Any]) -> list[Any]:
        return [tf.reshape(call_subgraph(callees[0], tensors)[0], [])]

    tensors = _omit_handles(operands)
    if operator.op_type == "WHILE":
        results = build_while_loop(call_condition, partial(call_body, callees[1]), tensors, "")
    else:
        branches = (partial(call_body, graph, tensors) for graph in callees)
        results = tf.nest.flatten(tf.cond(tf.reshape(inputs[0], []), *branches))
    return _insert_handles(results, returned)


def _list_handles(values: Sequence[Any]) -> list[ResourceKey]:
    return [value for value in values if isinstance(value, ResourceKey)]


def _omit_handles(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if not isinstance(value, ResourceKey)]


def _insert_handles(tensors: Sequence[Any], template: Sequence[Any]) -> list[Any]:
    """Return `template` with `tensors` in place of the values that are not handles."""
    remaining = iter(tensors)
    return [value if isinstance(value, ResourceKey) else next(remaining) for value in template]


def reject_unknown_operators(model: TfliteModel, options: LoadOptions) -> None:
    """Call this before LiteRT runs: a custom op may be a TensorFlow op that reads files."""
    layers: dict[str, list[str]] = {}
    for graph in model.subgraphs:
        for operator in graph.operators:
            if not _is_supported(operator):
                layers.setdefault(operator.op_type, []).append(graph.get_layer_name(operator))
    if layers:
        cut = _suggest_outputs(model.subgraphs[0])
        command = options.format_command(**cut) if cut else ""
        advice = "Export the source model of the TFLite file."
        raise UnsupportedOpsError(layers, {}, cut, command, advice)


def _is_supported(operator: TfliteOperator) -> bool:
    return operator.op_type in (*OPERATOR_IMPORTERS, *CALL_OPTIONS, *RESOURCE_OPERATORS, "DENSIFY")


def _suggest_outputs(graph: TfliteSubgraph) -> dict[str, tuple[str, ...]]:
    """Return `outputs` that exclude unsupported post-processing, such as a pose decoder."""
    excluded: set[int] = set()
    candidates = list(graph.outputs)
    for operator in graph.operators:
        if not _is_supported(operator) or excluded.intersection(operator.inputs):
            if operator.op_type in _LAYERS:
                return {}
            excluded.update(operator.outputs)
            candidates += operator.inputs
    produced = {index for operator in graph.operators for index in operator.outputs} - excluded
    names = tuple(dict.fromkeys(graph.tensors[i].name for i in candidates if i in produced))
    return {"outputs": names} if excluded and names else {}
