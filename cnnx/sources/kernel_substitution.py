"""Replace TensorFlow's faulty CPU kernels, so that a correct ONNX file matches its source.

A substitute is a TensorFlow function that calls the same op with arguments that it computes
correctly. It shares no code with the translation.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from cnnx.sources.graphdef.graph import CALL_OPS

_WINDOW_OPS = {"Conv3D", "MaxPool3D", "AvgPool3D", "ExtractVolumePatches"}
# Conv2D, MatMul, BiasAdd, the resize ops and the sparse segment ops need no substitute.
_ACCUMULATING_OPS = {
    *("AvgPool", "AvgPool3D", "LRN", "AddN", "Einsum", "Prod", "Softmax", "LogSoftmax"),
    *("Cumsum", "Cumprod", "CumulativeLogsumexp"),
    *("Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2"),
    *("DepthwiseConv2dNative", "DepthwiseConv2dNativeBackpropInput"),
    *("SegmentSum", "SegmentMean", "SegmentProd", "UnsortedSegmentSum", "UnsortedSegmentProd"),
    *("ScatterNd", "TensorScatterAdd", "TensorScatterSub"),
}
_ACCUMULATING_OPS_BY_DTYPE = {
    tf.float16: _ACCUMULATING_OPS | {"Sum", "Mean"},
    tf.bfloat16: _ACCUMULATING_OPS,
}
_PADDED_CONV_OPS = {"FusedPadConv2D", "FusedResizeAndPadConv2D"}
_CANDIDATE_OPS = _WINDOW_OPS | _PADDED_CONV_OPS | _ACCUMULATING_OPS_BY_DTYPE[tf.float16]


class KernelDefect(Enum):
    """Each value describes the defect and its substitute."""

    WINDOW_OFFSET = (
        "offsets the windows of 'same' padding if the stride exceeds the kernel size by 2 or more",
        "its 'valid' kernel with explicit padding",
    )
    ACCUMULATION = "accumulates in 16 bits", "its float32 kernel with one rounding"
    BATCH = "computes only the first sample of a batch correctly", "its unfused kernels"


type Substitutions = set[tuple[KernelDefect, str]]  # Each defect with an op type that has it.


def has_faulty_kernel(graph: Any) -> bool:
    """Return whether an op of `graph`, or of a function that it calls, needs a substitute."""
    graphs = [graph, *(function.graph for function in graph._functions.values())]
    operations = (op for item in graphs for op in item.get_operations())
    return any(
        find_defects(op.node_def, op.inputs[1].shape if op.type == "Conv3D" else None)
        for op in operations
        if op.type in _CANDIDATE_OPS
    )


def find_defects(node: Any, filter_shape: tf.TensorShape | None = None) -> Substitutions:
    """Return the defects of the NodeDef's CPU kernel. An unknown filter size counts as 1."""
    if node.op not in _CANDIDATE_OPS:
        return set()
    dtype = _get_dtype(node, "T")
    defects = set()
    if node.op in _ACCUMULATING_OPS_BY_DTYPE.get(dtype, ()):
        defects.add((KernelDefect.ACCUMULATION, node.op))
    if node.op in _PADDED_CONV_OPS:
        defects.add((KernelDefect.BATCH, node.op))
    if node.op in _WINDOW_OPS and node.attr["padding"].s == b"SAME":
        filter_sizes = [size or 1 for size in filter_shape or [1] * 5]
        sizes = _get_window_sizes(node.attr, filter_sizes)
        pairs = zip(sizes, node.attr["strides"].list.i, strict=True)
        has_gaps = any(stride - size >= 2 for size, stride in pairs)
        # oneDNN has no kernel for ExtractVolumePatches.
        if has_gaps and (node.op == "ExtractVolumePatches" or _has_window_offset(dtype)):
            defects.add((KernelDefect.WINDOW_OFFSET, node.op))
    return defects


def format_substitutions(substitutions: Substitutions) -> list[str]:
    notes = []
    for defect in KernelDefect:
        if op_types := ", ".join(sorted(op for item, op in substitutions if item is defect)):
            description, substitute = defect.value
            notes.append(
                f"On this machine, TensorFlow's own kernel for {op_types} {description}, so its "
                f"results can differ from the file's. Verification used {substitute} instead."
            )
    return notes


def get_substitute(node: Any) -> Any:
    """Return a concrete function with the inputs and the output of the NodeDef `node`."""
    attributes = {key: value for key, value in node.attr.items() if not key.startswith("_")}
    unnamed = tf.compat.v1.NodeDef(op=node.op, attr=attributes)
    return _trace_substitute(unnamed.SerializeToString(deterministic=True))


def substitute_kernels(nodes: Sequence[Any], library: Any) -> Substitutions:
    """Turn each faulty NodeDef, in `nodes` or in `library`, into a call of its substitute."""
    substitutions: Substitutions = set()
    definitions = {}
    # The graph optimizer fuses Log(Softmax(x)), which would underflow after a substitution.
    excluded_op = "Softmax" if may_have_log_softmax(nodes, library) else None
    for node in itertools.chain(nodes, *(function.node_def for function in library.function)):
        if node.op != excluded_op and (defects := find_defects(node)):
            substitutions |= defects
            definition = _get_definition(get_substitute(node), node.op)
            definitions[definition.signature.name] = definition
            node.op = definition.signature.name
            node.attr.clear()
    library.function.extend(definitions.values())
    return substitutions


def may_have_log_softmax(nodes: Sequence[Any], library: Any) -> bool:
    """Return whether a Log reads a Softmax, or a value that may be forwarded from one."""
    producer_types = set()
    for body in (nodes, *(function.node_def for function in library.function)):
        op_types = {node.name: node.op for node in body}
        producer_types |= {op_types.get(n.input[0].split(":")[0]) for n in body if n.op == "Log"}
    return not producer_types.isdisjoint((None, "Softmax", "Identity", *CALL_OPS))


def _get_definition(substitute: Any, op_type: str) -> Any:
    """Name the result like the output of `op_type`, since nodes in a function refer to it so."""
    definition = type(substitute.function_def)()
    definition.CopyFrom(substitute.function_def)
    (output,) = definition.signature.output_arg
    result = definition.ret.pop(output.name)
    output.name = op_def_registry.get(op_type).output_arg[0].name
    definition.ret[output.name] = result
    return definition


@functools.lru_cache(maxsize=256)
def _trace_substitute(serialized_node: bytes) -> Any:
    node = tf.compat.v1.NodeDef.FromString(serialized_node)
    defects = {defect for defect, _ in find_defects(node)}
    dtype = _get_dtype(node, "T")
    wide_dtype = tf.float32 if KernelDefect.ACCUMULATION in defects else dtype
    attributes = {**node.attr, "T": tf.compat.v1.AttrValue(type=wide_dtype.as_datatype_enum)}
    run_op = _run_with_explicit_padding if KernelDefect.WINDOW_OFFSET in defects else _run_op
    run_op = _run_unfused if KernelDefect.BATCH in defects else run_op

    def run_substitute(*arguments: tf.Tensor) -> tf.Tensor:
        with tf.name_scope("cnnx_substitute"):  # Inlined names must not collide with the model's.
            inputs = [tf.cast(x, wide_dtype) if x.dtype == dtype else x for x in arguments]
            return tf.cast(run_op(node.op, inputs, attributes), dtype)

    specs = []
    for formal in op_def_registry.get(node.op).input_arg:
        spec = tf.TensorSpec(None, formal.type or _get_dtype(node, formal.type_attr))
        specs += [spec] * (node.attr[formal.number_attr].i if formal.number_attr else 1)
    with tf.init_scope():
        return tf.function(run_substitute, autograph=False).get_concrete_function(*specs)


def _run_op(op_type: str, inputs: list[tf.Tensor], attributes: Mapping[str, Any]) -> tf.Tensor:
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(op_type, inputs, attrs=attributes).outputs[0]


def _run_unfused(op_type: str, inputs: list[tf.Tensor], attributes: Mapping[str, Any]) -> tf.Tensor:
    x, *size, paddings, weights = inputs
    if size:
        is_aligned = "resize_align_corners" in attributes and attributes["resize_align_corners"].b
        x = tf.cast(tf.compat.v1.image.resize_bilinear(x, size[0], is_aligned), x.dtype)
    x = _run_op("MirrorPad", [x, paddings], {"mode": attributes["mode"]})
    return _run_op("Conv2D", [x, weights], {key: attributes[key] for key in ("strides", "padding")})


def _run_with_explicit_padding(
    op_type: str, inputs: list[tf.Tensor], attributes: Mapping[str, Any]
) -> tf.Tensor:
    x, *weights = inputs
    sizes = tf.stack(_get_window_sizes(attributes, tf.shape(weights[0]) if weights else None))
    total = tf.maximum(sizes - 1 - (tf.shape(x) - 1) % [*attributes["strides"].list.i], 0)
    attributes = {**attributes, "padding": tf.compat.v1.AttrValue(s=b"VALID")}

    def run_padded(tensor: tf.Tensor, fill_value: float) -> tf.Tensor:
        paddings = tf.stack([total // 2, total - total // 2], 1)
        padded = tf.pad(tensor, paddings, constant_values=tf.constant(fill_value, x.dtype))
        return _run_op(op_type, [padded, *weights], attributes)

    if op_type == "AvgPool3D":  # The average excludes the padding.
        return run_padded(x, 0) / run_padded(tf.ones_like(x), 0)
    return run_padded(x, float("-inf") if op_type == "MaxPool3D" else 0)


def _get_window_sizes(attributes: Mapping[str, Any], filter_shape: Any) -> list[Any]:
    """Return the window's size on all five axes, including a Conv3D's dilation."""
    for name in ("ksize", "ksizes"):
        if name in attributes:
            return [*attributes[name].list.i]
    sizes = [filter_shape[axis] for axis in range(3)]
    is_channels_first = "data_format" in attributes and attributes["data_format"].s == b"NCDHW"
    sizes = [1, 1, *sizes] if is_channels_first else [1, *sizes, 1]
    dilations = attributes["dilations"].list.i if "dilations" in attributes else [1] * 5
    return [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]


def _get_dtype(node: Any, attribute: str) -> tf.DType:
    """Read a type attribute, which a saved graph omits if it has the default value."""
    defaults = {formal.name: formal.default_value for formal in op_def_registry.get(node.op).attr}
    return tf.as_dtype((node.attr if attribute in node.attr else defaults)[attribute].type)


@functools.cache
def _has_window_offset(dtype: tf.DType) -> bool:
    """Probe the kernel: oneDNN's is correct, but depends on the CPU and on `dtype`."""
    with tf.init_scope(), tf.device("/CPU:0"):
        x, weights = tf.constant([0, 1, 2], dtype, [1, 3, 1, 1, 1]), tf.ones([1] * 5, dtype)
        return bool(tf.nn.conv3d(x, weights, [1, 3, 1, 1, 1], "SAME").numpy().item() != 0)
