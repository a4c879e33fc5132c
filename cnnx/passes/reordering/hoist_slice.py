"""If only a part of a sequence is used, the preceding Convs compute only its receptive field.

    conv(w, x)[a + t i] = sum over j of w[j] x[a + t i + d j]

Outputs with step t therefore require inputs with step gcd(t, d). For the last time step of a stack
whose dilations double, as in a TCN, each block then has half the cost of the previous block.
"""

import math

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import clone_node, replace_value
from cnnx.graphs.origins import copy_origins, slice_axes
from cnnx.graphs.values import get_input, get_integers, get_nonconstant_inputs, get_producer
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.matchers.sequence import get_sequence_length, is_position_invariant
from cnnx.passes.rewriting import create_builder

_MAX_FRACTION = 0.75  # Above this fraction of a sequence, the Slices cost more than they save.


def hoist_slice(model: ir.Model) -> int:
    return sum(_SliceHoister(graph).run() for graph in list(model.graphs()))


class _SliceHoister:
    def __init__(self, graph: ir.Graph):
        self._graph = graph
        self._outputs: dict[ir.Node, range] = {}  # The required time steps of each node's output.
        self._inputs: dict[ir.Node, range] = {}  # The required time steps of its inputs.
        self._sliced: dict[ir.Value, tuple[ir.Value, range]] = {}

    def run(self) -> int:
        for node in reversed(self._graph):
            self._plan_node(node)
        for node in reversed(self._inputs):
            self._rewrite_node(node)
        return len(self._sliced)

    def _plan_node(self, node: ir.Node) -> None:
        y = node.outputs[0]
        if node.domain or len(node.outputs) > 1 or not (length := get_sequence_length(y)):
            return
        if selected := _get_selection(node):
            self._inputs[node] = selected
            return
        reads = [self._inputs.get(consumer) for consumer in y.consumers()]
        if y.is_graph_output() or not reads or None in reads:
            return
        outputs = _get_covering_range([indices for indices in reads if indices])
        if len(outputs) > _MAX_FRACTION * length:
            return
        input_lengths = {*map(get_sequence_length, get_nonconstant_inputs(node))}
        if (conv := Conv.from_node(node)) and (size := get_sequence_length(conv.x)):
            span = _get_input_span(conv, outputs)
            inputs = range(max(span.start, span.start % span.step), min(span.stop, size), span.step)
        elif is_position_invariant(node) and input_lengths == {length}:
            inputs = outputs
        else:
            return
        if inputs:
            self._outputs[node], self._inputs[node] = outputs, inputs

    def _rewrite_node(self, node: ir.Node) -> None:
        op = create_builder(node)
        y, inputs = node.outputs[0], self._inputs[node]
        if conv := Conv.from_node(node):
            self._sliced[y] = self._build_conv(op, conv), self._outputs[node]
        elif not any(x in self._sliced for x in get_nonconstant_inputs(node)):
            return
        elif node in self._outputs:
            sliced = {x: self._build_slice(op, x, inputs) for x in get_nonconstant_inputs(node)}
            self._sliced[y] = clone_node(op, node, sliced), inputs
        else:
            replace_value(y, self._build_slice(op, get_input(node, 0), inputs), op)
            return
        sliced_output, indices = self._sliced[y]
        copy_origins(y, sliced_output, slice_axes({3: indices}))

    def _get_computed(self, x: ir.Value) -> tuple[ir.Value, range]:
        return self._sliced.get(x, (x, range(get_sequence_length(x) or 0)))

    def _build_slice(self, op: Builder, x: ir.Value, indices: range) -> ir.Value:
        value, computed = self._get_computed(x)
        if indices == computed:
            return value
        step = indices.step // computed.step if len(indices) > 1 else 1
        bounds = [computed.index(indices[0])], [computed.index(indices[-1]) + 1]
        transpose = get_producer(value, "Transpose")
        if transpose and (order := transpose.attributes.get_ints("perm")):
            sliced = op.Slice(transpose.inputs[0], *bounds, [order[3]], [step])
            return op.Transpose(sliced, perm=order)
        return op.Slice(value, *bounds, [3], [step])

    def _build_conv(self, op: Builder, conv: Conv) -> ir.Value:
        outputs = self._outputs[conv.node]
        span, (x, computed) = _get_input_span(conv, outputs), self._get_computed(conv.x)
        if computed[0] < span[0] or computed[-1] > span[-1] or span.step % computed.step:
            computed = self._inputs[conv.node]
            x = self._build_slice(op, conv.x, computed)
        stride = conv.strides[1] * outputs.step // computed.step if len(outputs) > 1 else 1
        dilation = conv.dilations[1] // computed.step if conv.kernel[1] > 1 else 1
        before = (computed[0] - span[0]) // computed.step
        after = (span[-1] - computed[-1]) // computed.step
        strides, dilations = [conv.strides[0], stride], [conv.dilations[0], dilation]
        pads = [conv.pads[0], before, conv.pads[2], after]
        return conv.apply(op, x, strides=strides, dilations=dilations, pads=pads)


def _get_selection(node: ir.Node) -> range | None:
    """Return the time steps that a Slice or a Gather selects from a sequence, or None."""
    is_selection = node.op_type in ("Slice", "Gather")
    if not is_selection or not (length := get_sequence_length(get_input(node, 0))):
        return None
    if node.op_type == "Gather":
        indices = get_integers(node.inputs[1]) or []
        is_valid = len(indices) == 1 and -length <= indices[0] < length
        is_last_axis = node.attributes.get_int("axis", 0) in (3, -1)
        return range(length)[indices[0] :][:1] if is_valid and is_last_axis else None
    steps = get_integers(node.inputs[4]) if any(node.inputs[4:]) else [1]
    match [*map(get_integers, node.inputs[1:4]), steps]:
        case [[start], [end], [3 | -1], [step]] if step > 0:
            return range(length)[start:end:step]
    return None


def _get_input_span(conv: Conv, outputs: range) -> range:
    """Return a range of input positions, including padding, that covers the receptive field."""
    stride, extent = conv.strides[1], conv.dilations[1] * (conv.kernel[1] - 1)
    step = math.gcd(stride * outputs.step * (len(outputs) > 1), conv.dilations[1] * bool(extent))
    first, last = (stride * index - conv.pads[1] for index in (outputs[0], outputs[-1]))
    return range(first, last + extent + 1, step or 1)


def _get_covering_range(reads: list[range]) -> range:
    """Return the shortest range that covers all of `reads`."""
    first, last = min(indices[0] for indices in reads), max(indices[-1] for indices in reads)
    step = math.gcd(*(index - first for indices in reads for index in indices[:2]))
    return range(first, last + 1, step or 1)
