"""Replace encoded and duplicate constants with one stored array and the nodes that decode it.

The nodes are Cast and float arithmetic, because onnxruntime does not fold a DequantizeLinear.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import remove_dead_code
from cnnx.graphs.values import get_constant, get_subgraphs
from cnnx.graphs.weight_encoding import ARITHMETIC, Step, WeightEncoding
from cnnx.passes.rewriting import create_builder
from cnnx.passes.weights.sharing import WeightGroup, group_constants

_BFLOAT16_SINCE = 13


def store_weights(model: ir.Model) -> None:
    encodings: WeightGroup = {}
    for group in group_constants(model):
        dtype = next(iter(group.values())).stored.dtype
        if dtype != ml_dtypes.bfloat16 or model.opset_imports[""] >= _BFLOAT16_SINCE:
            encodings |= _simplify_group(group)
    emitter = _DecoderEmitter()
    for node in list(model.graph) if encodings else ():
        # The main graph decodes the weights of subgraphs too, so that they can be shared.
        op = create_builder(node)
        for consumer in (node, *(n for graph in get_subgraphs(node) for n in graph.all_nodes())):
            for index, value in enumerate(consumer.inputs):
                if value is not None and value in encodings:
                    consumer.replace_input_with(index, emitter.emit_weight(op, encodings[value]))
    if encodings:
        remove_dead_code(model)


def _simplify_group(group: WeightGroup) -> WeightGroup:
    """Apply to the stored array every step that needs no node."""
    group = {value: _remove_no_ops(encoding) for value, encoding in group.items()}
    value, first = next(iter(group.items()))
    if len({tuple(map(_get_step_key, encoding.steps)) for encoding in group.values()}) > 1:
        return group
    array = get_constant(value)
    assert array is not None
    if array.itemsize <= first.stored.itemsize:
        return dict.fromkeys(group, WeightEncoding(array)) if len(group) > 1 else {}
    return dict.fromkeys(group, _apply_layout_steps(first))


def _remove_no_ops(encoding: WeightEncoding) -> WeightEncoding:
    steps, shape = [], encoding.stored.shape
    for step in encoding.steps:
        if step.op_type != "Reshape" or step.operand != shape:
            steps.append(step)
        if step.is_layout:
            shape = step.apply(np.broadcast_to(False, shape)).shape
    return WeightEncoding(encoding.stored, tuple(steps))


def _apply_layout_steps(encoding: WeightEncoding) -> WeightEncoding:
    """Apply the layout steps before the first Pad to the stored array, its scales and offsets."""
    stored = encoding.stored
    steps: list[Step] = []
    for index, step in enumerate(encoding.steps):
        if not step.is_layout:
            steps.append(step)
            continue
        moved = [_rearrange_operand(previous, step, stored.shape) for previous in steps]
        pairs = zip(moved, steps, strict=True)
        if step.op_type == "Pad" or any(np.size(a.operand) > np.size(b.operand) for a, b in pairs):
            return WeightEncoding(stored, (*steps, *encoding.steps[index:]))
        stored, steps = step.apply(stored), moved
    return WeightEncoding(stored, tuple(steps))


def _rearrange_operand(step: Step, layout: Step, shape: tuple[int, ...]) -> Step:
    if step.op_type not in ARITHMETIC:
        return step
    if step.operand.size == 1:
        return Step(step.op_type, step.operand.reshape(()))
    operand = layout.apply(np.broadcast_to(step.operand, shape))
    for axis in range(operand.ndim):
        first = operand[(slice(None),) * axis + (slice(1),)]
        operand = first if (operand == first).all() else operand
    return Step(step.op_type, operand.copy())


def _get_step_key(step: Step) -> tuple:
    if isinstance(step.operand, np.ndarray):
        return step.op_type, step.operand.shape, step.operand.tobytes(), step.axis
    return step


class _DecoderEmitter:
    """Emits each stored array, and each prefix of steps on it, once."""

    def __init__(self) -> None:
        self._values: dict[tuple, ir.Value] = {}

    def emit_weight(self, op: Builder, encoding: WeightEncoding) -> ir.Value:
        key: tuple = (id(encoding.stored),)
        if key not in self._values:
            self._values[key] = op.constant(encoding.stored)
        for step in encoding.steps:
            x, key = self._values[key], (*key, _get_step_key(step))
            if key not in self._values:
                self._values[key] = _emit_step(op, x, step)
        return self._values[key]


def _emit_step(op: Builder, x: ir.Value, step: Step) -> ir.Value:
    match step.op_type:
        case "Cast":
            return op.Cast(x, to=ir.DataType.from_numpy(step.operand))
        case "Lookup":
            return op.Gather(step.operand, op.Cast(x, to=ir.DataType.INT32))
        case "Transpose":
            return op.Transpose(x, perm=step.operand)
        case "Pad":
            return op.Pad(x, np.transpose(step.operand).ravel())
        case "Gather":
            return op.Gather(x, step.operand, axis=step.axis)
    return op.call(step.op_type, x, step.operand)
