"""Write a recurrent node as a Scan over its steps, for the cells that cuDNN does not implement."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder, generate_name
from cnnx.graphs.op_helpers import INT64_MAX
from cnnx.graphs.values import get_attribute, get_constant, get_dims, get_input, get_optional_input
from cnnx.passes.guards.editing import find_nodes, replace_nodes

type _Activation = Callable[[Builder, ir.Value], ir.Value]

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"]}
_DEFAULT_ACTIVATIONS["LSTM"] = ["Sigmoid", "Tanh", "Tanh"]
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "Affine"), ("alpha", "beta")),
}


def has_default_activations(node: ir.Node) -> bool:
    names, defaults = _get_activation_names(node), _DEFAULT_ACTIVATIONS[node.op_type]
    return names == defaults * (len(names) // len(defaults))


def has_cudnn_form(node: ir.Node) -> bool:
    return (
        has_default_activations(node)
        and node.attributes.keys().isdisjoint({"activation_alpha", "activation_beta"})
        and (node.op_type != "GRU" or get_attribute(node, "linear_before_reset") == 1)
        and not _has_extensions(node)
    )


def expand_recurrences(model: ir.Model, is_selected: Callable[[ir.Node], bool]) -> int:
    nodes = find_nodes(model, *_DEFAULT_ACTIVATIONS)
    nodes = [node for node in nodes if is_selected(node) and _can_expand(node)]
    replace_nodes(nodes, _expand_node)
    return len(nodes)


def _has_extensions(node: ir.Node) -> bool:
    has_peepholes = get_optional_input(node, 7) is not None
    return has_peepholes or "clip" in node.attributes or bool(get_attribute(node, "input_forget"))


def _get_activation_names(node: ir.Node) -> list[str]:
    direction_count = 1 + (get_attribute(node, "direction") == "bidirectional")
    defaults = _DEFAULT_ACTIVATIONS[node.op_type] * direction_count
    return list(get_attribute(node, "activations", defaults))


def _can_expand(node: ir.Node) -> bool:
    names = _get_activation_names(node)
    if _has_extensions(node) or get_attribute(node, "layout") or {*names} - _PARAMETERS.keys():
        return False
    return all(x is None or get_constant(x) is not None for x in node.inputs[1:4]) and all(
        len(get_attribute(node, f"activation_{key}", ()))
        == sum(key in _PARAMETERS[n] for n in names)
        for key in ("alpha", "beta")
    )


def _iterate_activations(node: ir.Node) -> Iterator[_Activation]:
    def apply_activation(name: str, parameters: dict, op: Builder, x: ir.Value) -> ir.Value:
        if name == "Affine":
            return op.Add(op.Mul(x, parameters["alpha"]), parameters["beta"])
        return op.call(name, x, **parameters)

    values = {key: iter(get_attribute(node, f"activation_{key}", ())) for key in ("alpha", "beta")}
    for name in _get_activation_names(node):
        yield partial(apply_activation, name, {key: next(values[key]) for key in _PARAMETERS[name]})


def _expand_node(op: Builder, node: ir.Node) -> list[ir.Value]:
    direction, activations = get_attribute(node, "direction", "forward"), _iterate_activations(node)
    orders = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
    directions = []
    for index, is_reversed in enumerate(orders):
        functions = [next(activations) for _ in _DEFAULT_ACTIVATIONS[node.op_type]]
        sequence, *states = _build_scan(op, node, index, is_reversed, functions)
        directions.append([op.Unsqueeze(sequence, [1]), *(op.Unsqueeze(h, [0]) for h in states)])
    outputs = [
        op.Concat(*parts, axis=int(index == 0)) if len(parts) > 1 else parts[0]
        for index, parts in enumerate(zip(*directions, strict=True))
    ]
    return outputs[: len(node.outputs)]


def _build_scan(
    op: Builder, node: ir.Node, direction: int, is_reversed: int, activations: list[_Activation]
) -> list[ir.Value]:
    """Return the output sequence and the final states. One MatMul projects all input steps."""
    x, dtype = get_input(node, 0), get_input(node, 0).dtype
    # Constant folding evaluates these nodes, and keeps the encoding of narrow weights.
    kernel, recurrent = (op.Transpose(op.Gather(w, direction)) for w in node.inputs[1:3])
    unit_count, gate_width = map(int, get_dims(recurrent) or ())
    biases = get_constant(get_optional_input(node, 3))
    bias, recurrent_bias = (
        np.zeros((2, gate_width)) if biases is None else biases[direction].reshape(2, -1)
    )
    resets_after = bool(get_attribute(node, "linear_before_reset"))
    scanned = [op.Add(op.MatMul(x, kernel), bias if resets_after else bias + recurrent_bias)]
    if (lengths := get_optional_input(node, 4)) is not None:
        steps = op.Reshape(op.Range(0, op.Squeeze(op.Shape(x, end=1)), 1), [-1, 1, 1])
        scanned.append(op.Less(steps, op.Unsqueeze(op.cast(lengths, ir.DataType.INT64), [1])))
    shape = op.Concat(op.Shape(x, start=1, end=2), [unit_count], axis=0)
    initial = [
        op.Expand(op.constant(0, dtype), shape) if given is None else op.Gather(given, direction)
        for given in map(partial(get_optional_input, node), (5, 6)[: 1 + (node.op_type == "LSTM")])
    ]
    if node.op_type == "GRU" and not resets_after:
        bounds = (0, 2 * unit_count), (2 * unit_count, INT64_MAX)
        kernels = [op.Slice(recurrent, [start], [stop], [1]) for start, stop in bounds]
    else:
        kernels = [recurrent, *[op.constant(recurrent_bias, dtype)] * resets_after]

    batch = (get_dims(x) or ("", ""))[1] or None
    states = [ir.val(generate_name(), dtype, [batch, unit_count]) for _ in initial]
    projected = ir.val(generate_name(), dtype, [batch, gate_width])
    masks = [ir.val(generate_name(), ir.DataType.BOOL, [batch, 1]) for _ in scanned[1:]]
    body = ir.Graph([*states, projected, *masks], [], nodes=[], name=generate_name())
    step = Builder(body, op.layers)
    updated = _build_cell(step, node.op_type, resets_after, activations, projected, states, kernels)
    output = step.Where(masks[0], updated[0], 0) if masks else step.Identity(updated[0])
    if masks:
        updated = [step.Where(masks[0], *pair) for pair in zip(updated, states, strict=True)]
    body.outputs.extend([*updated, output])
    *finals, sequence = op.Scan(
        *initial,
        *scanned,
        body=body,
        num_scan_inputs=len(scanned),
        scan_input_directions=[is_reversed] * len(scanned),
        scan_output_directions=[is_reversed],
        outputs=len(states) + 1,
    )
    return [sequence, *finals]


def _build_cell(
    op: Builder,
    op_type: str,
    resets_after: bool,
    activations: list[_Activation],
    x: ir.Value,
    states: list[ir.Value],
    kernels: list[ir.Value],
) -> list[Any]:
    """Return the next states. `x` is the projected input, with the gates in ONNX's order."""

    def split_gates(gates: ir.Value, *unit_multiples: int) -> list[ir.Value]:
        sizes = np.multiply(unit_multiples, (get_dims(h) or ())[1])
        return op.Split(gates, sizes, axis=1, outputs=len(sizes))

    h, (f, *others) = states[0], (partial(activation, op) for activation in activations)
    product = op.MatMul(h, kernels[0])
    if op_type == "RNN":
        return [f(op.Add(x, product))]
    if op_type == "LSTM":
        gates, candidate = split_gates(op.Add(x, product), 3, 1)
        input_gate, output_gate, forget_gate = split_gates(f(gates), 1, 1, 1)
        c = op.Add(op.Mul(forget_gate, states[1]), op.Mul(input_gate, others[0](candidate)))
        return [op.Mul(output_gate, others[1](c)), c]
    gates, candidate = split_gates(x, 2, 1)
    if resets_after:
        product, hidden = split_gates(op.Add(product, kernels[1]), 2, 1)
    update, reset = split_gates(f(op.Add(gates, product)), 1, 1)
    hidden = op.Mul(reset, hidden) if resets_after else op.MatMul(op.Mul(reset, h), kernels[1])
    candidate = others[0](op.Add(candidate, hidden))
    return [op.Add(op.Mul(op.Sub(1, update), candidate), op.Mul(update, h))]
