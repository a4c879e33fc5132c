"""Run the layers with large activations on chunks of the batch, so that they fit in the cache.

f(x) = Concat(f(x[0:c]), f(x[c:2c]), ...) if f is independent per sample. A Loop supports any batch
size: a short last chunk is padded by repeating its last sample, and a Slice removes the padding.
Later layers run on the entire batch, because they benefit from reusing their weights.
"""

import itertools
import math
from collections import Counter

import onnx_ir as ir

from cnnx.graphs.builder import Builder, generate_name
from cnnx.graphs.editing import remove_dead_code, replace_value
from cnnx.graphs.op_traits import ELEMENTWISE_OPS
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.values import get_attributes, get_constant, get_dims, get_nonconstant_inputs

_CHUNK_DIM = "group"  # The symbolic name of the batch axis inside the Loop.
# If every input and output is batch-first, these ops mix samples only when their axis is 0.
_SAMPLE_OPS = ELEMENTWISE_OPS | frozenset(
    """AveragePool BatchNormalization Concat Conv ConvTranspose DepthToSpace Flatten Gather
    GlobalAveragePool GlobalMaxPool Identity InstanceNormalization LayerNormalization MatMul
    MaxPool Pad PRelu ReduceMax ReduceMean Reshape Resize Softmax SpaceToDepth Split Squeeze
    Transpose Unsqueeze""".split()  # noqa: SIM905
)


def insert_batch_loop(model: ir.Model, chunk_size: int, min_element_count: int) -> ir.Model | None:
    """Return a copy with a Loop around activations of `min_element_count` per sample, or None."""
    model = model.clone()
    batch_dim = next((shape[0] for x in model.graph.inputs if (shape := get_dims(x))), None)
    if not isinstance(batch_dim, str):
        return None
    inputs = [x for x in model.graph.inputs if _has_static_sample_shape(x, batch_dim)]
    nodes = _find_per_sample_nodes(model.graph, inputs, batch_dim)
    if not (nodes := _select_loop_nodes(nodes, min_element_count)):
        return None
    _build_loop(model.graph, nodes, inputs, chunk_size)
    remove_dead_code(model)
    return model


def _has_static_sample_shape(value: ir.Value, batch_dim: str) -> bool:
    first_dim, *sizes = get_dims(value) or [None]
    return first_dim == batch_dim and all(isinstance(size, int) and size for size in sizes)


def _get_sample_size(value: ir.Value) -> int:
    return math.prod(map(int, (get_dims(value) or ())[1:]))


def _find_per_sample_nodes(graph: ir.Graph, roots: list[ir.Value], batch_dim: str) -> list[ir.Node]:
    nodes, reached = [], set(roots)
    for node in graph:
        inputs = get_nonconstant_inputs(node)
        if node.domain or node.op_type not in _SAMPLE_OPS or not inputs or set(inputs) - reached:
            continue
        ranks = {len(get_dims(x) or ()) for x in (*inputs, *node.outputs)}
        is_broadcast = len(ranks) > 1 and (node.op_type in ELEMENTWISE_OPS or len(inputs) > 1)
        axis = node.attributes.get_int("axis", 0 if node.op_type in ("Gather", "Split") else -1)
        if is_broadcast or axis % len(get_dims(inputs[0]) or ()) == 0:
            continue
        if all(_has_static_sample_shape(value, batch_dim) for value in node.outputs):
            nodes.append(node)
            reached.update(node.outputs)
    return nodes


def _select_loop_nodes(nodes: list[ir.Node], min_size: int) -> list[ir.Node]:
    """Return `nodes` up to the first small cut after the last output of at least `min_size`."""
    large = [i for i, node in enumerate(nodes) if _get_sample_size(node.outputs[0]) >= min_size]
    if not large:
        return []
    use_counts: Counter[ir.Value] = Counter()
    size_changes = []
    for node in nodes:
        use_counts.update({y: len(y.uses()) + y.is_graph_output() for y in node.outputs})
        inputs = [x for x in node.inputs if x is not None and x in use_counts]
        use_counts.subtract(inputs)
        freed_size = sum(_get_sample_size(x) for x in set(inputs) if not use_counts[x])
        size_changes.append(sum(map(_get_sample_size, node.outputs)) - freed_size)
    live_sizes = list(itertools.accumulate(size_changes))
    # Do not cut after a Conv, because onnxruntime fuses the following activation into it.
    cuts = [i for i in range(large[-1], len(nodes)) if nodes[i].op_type != "Conv"]
    cuts.append(len(nodes) - 1)
    smallest_cut = min(cuts, key=live_sizes.__getitem__)
    return nodes[: next((i for i in cuts if live_sizes[i] < min_size / 2), smallest_cut) + 1]


def _build_loop(graph: ir.Graph, nodes: list[ir.Node], inputs: list[ir.Value], chunk: int) -> None:
    node_set, values = set(nodes), [y for node in nodes for y in node.outputs]
    outputs = [y for y in values if y.is_graph_output() or not node_set.issuperset(y.consumers())]
    op = Builder(graph, get_layers(nodes[0]), before=graph[0])
    batch_size = op.Shape(inputs[0], end=1)
    chunk_size = op.Min(batch_size, [chunk])
    trip_count = op.Max(op.Div(op.Add(batch_size, [chunk - 1]), [chunk]), [1])
    offsets = op.Range(0, op.Squeeze(chunk_size), op.constant(1))
    last_index = op.Sub(batch_size, [1])

    index = ir.val(generate_name(), ir.DataType.INT64, [])
    condition = ir.val(generate_name(), ir.DataType.BOOL, [])
    body = ir.Graph([index, condition], [], nodes=[], name="batch_loop")
    body_op = Builder(body, get_layers(nodes[0]))
    samples = body_op.Min(body_op.Add(offsets, body_op.Mul(index, chunk)), last_index)
    body_values = _clone_into_body(body_op, nodes, inputs, samples)
    body.outputs.extend([body_op.Identity(condition), *(body_values[y] for y in outputs)])

    scan_outputs = op.Loop(op.Squeeze(trip_count), None, body=body, outputs=len(outputs))
    for old, stacked in zip(outputs, scan_outputs, strict=True):
        sizes = (get_dims(old) or ())[1:]
        stacked.type = old.type
        refine_shape(stacked, (None, None, *sizes))
        op.layers = get_layers(old.producer() or nodes[0])
        replace_value(old, op.Slice(op.Reshape(stacked, [-1, *sizes]), [0], batch_size, [0]), op)


def _clone_into_body(
    op: Builder, nodes: list[ir.Node], inputs: list[ir.Value], samples: ir.Value
) -> dict[ir.Value, ir.Value]:
    """Clone `nodes` to run on `samples` of `inputs`, and return the clone of each value."""
    clones: dict[ir.Value, ir.Value] = {}

    def register_clone(old: ir.Value, new: ir.Value) -> None:
        new.shape = ir.Shape([_CHUNK_DIM, *(get_dims(old) or ())[1:]])
        clones[old] = new

    for value in inputs:
        register_clone(value, op.Gather(value, samples, axis=0))
    for node in nodes:
        # onnxruntime converts a Conv to NCHWc only if its weights belong to the same graph.
        constants = (x for x in node.inputs if x is not None and x not in clones)
        clones |= {x: op.constant(get_constant(x)) for x in constants}
        op.layers = get_layers(node)
        args = (x and clones[x] for x in node.inputs)
        outputs = op.call(node.op_type, *args, outputs=len(node.outputs), **get_attributes(node))
        for old, new in zip(node.outputs, outputs, strict=True):
            register_clone(old, new)
    return clones
