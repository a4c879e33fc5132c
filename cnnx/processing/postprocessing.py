"""Convert a network's class scores to probabilities, the top classes and their names."""

import numpy as np
import onnx_ir as ir

from cnnx import reference
from cnnx.data.pixel_scale import ImageLayout
from cnnx.data.processing_record import INDICES, LABELS, SCORES, ProcessingRecord
from cnnx.errors import CnnxError
from cnnx.graphs.builder import Builder
from cnnx.graphs.io_specs import get_feed_inputs, get_spec
from cnnx.graphs.op_traits import QUANTIZATION_OPS, REARRANGING_OPS, WEIGHTED_OPS
from cnnx.graphs.sorted_outputs import find_sorting_topk
from cnnx.graphs.values import get_dims, get_producer, is_float
from cnnx.messages import format_option
from cnnx.processing.step_model import NETWORK_OUTPUT, POSTPROCESSING_LAYER, build_step_model
from cnnx.runtime.synthetic_inputs import DEFAULT_SIZE, generate_feeds, resolve_input_shapes
from cnnx.state import parse_state

_SUM_TOLERANCE = 5e-3  # It admits a softmax in float16.


def plan_postprocessing(
    network: ir.Model, softmax: bool, top: int | None, classes: tuple[str, ...] | None
) -> ProcessingRecord:
    option = format_option("softmax" if softmax else "top" if top else "classes")
    scores = _select_scores(network, option)
    spec, axis = get_spec(scores), _find_class_axis(network, scores)
    size = (spec.shape or ())[axis]
    count = size if isinstance(size, int) else None
    if find_sorting_topk(scores):
        raise CnnxError(f"Output {spec} is already sorted by a TopK. Omit {option}.")
    if count == 1 and _find_last_op(scores) != "Sigmoid":
        raise CnnxError(f"Output {spec} has one score, which is not a sigmoid. Omit {option}.")
    if count == 1 and softmax:
        raise CnnxError(f"Output {spec} is a sigmoid, and its softmax would be 1. Omit {option}.")
    count = 2 if count == 1 else count
    if classes and count not in (None, len(classes)):
        raise CnnxError(
            f"There are {len(classes)} class names, but output {spec} has {count} classes. "
            "Provide one name per class, in the model's order."
        )
    if top and count and top > count:
        raise CnnxError(
            f"{format_option('top', top)} exceeds the {count} classes of output {spec}. "
            f"Pass at most {count}."
        )
    is_softmax_added = softmax and not _is_normalized(network, scores, axis)
    if is_softmax_added and not is_float(scores):
        raise CnnxError(f"Output {spec} is not floating-point. Omit {option}.")
    return ProcessingRecord(
        softmax=softmax,
        top=top,
        classes=classes,
        class_count=count if top or classes else None,
        scores_output=spec.name,
        class_axis=axis,
        is_softmax_added=is_softmax_added,
    )


def _select_scores(network: ir.Model, option: str) -> ir.Value:
    """Return the only output that can be class scores, or else the only float32[batch, classes]."""
    state_names = {variable.output for variable in parse_state(network.metadata_props)}
    outputs = [value for value in network.graph.outputs if value.name not in state_names]
    candidates = [y for y in outputs if get_dims(y) and get_spec(y).dtype.kind in "fiu"]
    for is_preferred in (
        is_float,
        lambda y: len(get_dims(y) or ()) == 2 and (get_dims(y) or ())[1] != 1,
        lambda y: _find_last_op(y) == "Softmax",
    ):
        candidates = list(filter(is_preferred, candidates)) or candidates
    if len(candidates) != 1:
        specs = "; ".join(str(get_spec(value)) for value in outputs)
        raise CnnxError(
            f"{option} requires exactly one output of class scores, but the model has "
            f"{len(candidates)}: {specs}. Export one of them with {format_option('outputs')}."
        )
    return candidates[0]


def _find_class_axis(network: ir.Model, scores: ir.Value) -> int:
    """Return the last axis, except in a channels-first feature map."""
    dims = get_dims(scores) or ()
    if len(axes := [axis for axis in range(1, len(dims)) if dims[axis] != 1]) == 1:
        return axes[0] - len(dims)
    layouts = [ImageLayout.from_spec(get_spec(value)) for value in get_feed_inputs(network)]
    is_channels_first = any(layout and layout.channel_axis == -3 for layout in layouts)
    return -3 if is_channels_first and len(dims) == 4 else -1


def _find_last_op(value: ir.Value | None) -> str | None:
    while node := get_producer(value, *REARRANGING_OPS, *QUANTIZATION_OPS):
        value = node.inputs[0]
    return (value and (node := value.producer()) and node.op_type) or None


def _is_normalized(network: ir.Model, scores: ir.Value, axis: int) -> bool:
    """Run the network if necessary: a softmax may be decomposed, or averaged over several heads."""
    if (op_type := _find_last_op(scores)) == "Softmax" or op_type in WEIGHTED_OPS:
        return op_type == "Softmax"
    try:
        feeds = generate_feeds(network, resolve_input_shapes(network, 2, DEFAULT_SIZE))
        y = reference.Executor(network, None).run(feeds)[str(scores.name)].astype(np.float64)
    except CnnxError:
        return False
    return bool(y.size and y.min() >= 0 and abs(y.sum(axis) - 1).max() < _SUM_TOLERANCE)


def list_output_names(network: ir.Model, record: ProcessingRecord) -> list[str]:
    """Return the file's output names, before renaming."""
    steps = [SCORES, INDICES] if record.top else [str(record.scores_output)]
    steps += [LABELS] * bool(record.classes)
    names = (str(value.name) for value in network.graph.outputs)
    return [new for name in names for new in (steps if name == record.scores_output else [name])]


def build_postprocessing(scores: ir.Value, record: ProcessingRecord, opset: int) -> ir.Model:
    """Return a model whose input, NETWORK_OUTPUT, has the type of `scores`."""
    x = ir.Value(name=NETWORK_OUTPUT, type=scores.type, shape=scores.shape and scores.shape.copy())
    axis, dims = record.class_axis, list(get_dims(scores) or ())

    def emit_outputs(op: Builder) -> dict[str, ir.Value]:
        y = op.Softmax(x, axis=axis) if record.is_softmax_added else op.Identity(x)
        outputs = {} if record.top else {str(record.scores_output): y}
        if not record.top and not record.classes:
            return outputs
        # Logits keep their order where a softmax rounds them to equal probabilities.
        keys = x if x.dtype == ir.DataType.DOUBLE else op.cast(x, ir.DataType.FLOAT)
        if dims[axis] == 1:  # The sigmoid of a binary classifier is the score of class 1.
            keys = op.Concat(op.Sub(1, keys), keys, axis=axis)
        top_scores, indices = op.TopK(keys, [record.top or 1], axis=axis, outputs=2)
        if record.top:
            if record.is_softmax_added:
                top_scores = op.GatherElements(y, indices, axis=axis)
            outputs = {SCORES: top_scores, INDICES: indices}
        if record.classes:
            outputs[LABELS] = op.Gather(np.array(record.classes, object), indices)
        return outputs

    def emit_renamed(op: Builder) -> dict[str, ir.Value]:
        return {record.get_file_name(name): y for name, y in emit_outputs(op).items()}

    return build_step_model(POSTPROCESSING_LAYER, x, emit_renamed, opset)
