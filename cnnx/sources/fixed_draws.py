"""Copy a source, with its random ops replaced by functions that return fixed draws."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import function_deserialization

from cnnx.random_draws import generate_draws
from cnnx.source_protocol import LayerActivation
from cnnx.sources.random_ops import (
    DISTRIBUTIONS,
    Distribution,
    get_draw_key,
    iterate_random_nodes,
    list_parameter_indices,
)
from cnnx.sources.state.stateless_source import expose_state
from cnnx.sources.traced_source import TracedSource, wrap_tracing_errors
from cnnx.tensor_spec import Arrays

_DRAW_SCOPE = "cnnx_draws"
_TRUNCATED_TAIL = NormalDist().cdf(-2)


@dataclass
class _FixedDrawSource(TracedSource):
    """It reports only the activations that the random source has, under the same names."""

    layer_outputs: Mapping[str, str] = field(default_factory=dict)  # Keras layers, by tensor name.

    def capture_activations(
        self, feeds: Mapping[str, np.ndarray]
    ) -> tuple[Arrays, list[LayerActivation]]:
        outputs, activations = super().capture_activations(feeds)
        if names := self.layer_outputs:
            activations = [
                replace(x, layer=names[x.tensor_name])
                for x in activations
                if x.tensor_name in names
            ]
        return outputs, [x for x in activations if _DRAW_SCOPE not in x.tensor_name]


def fix_source_draws(source: TracedSource, keys: Collection[int]) -> TracedSource:
    """Return a copy of `source` in which the ops with the draw keys `keys` are deterministic."""
    rewrite = partial(_replace_random_nodes, keys=keys)
    if source.retrace_graph is not None:
        return _copy_source(expose_state(source.retrace_graph(rewrite)))
    placeholders = source.function.inputs[: len(source.inputs)]
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in placeholders]
    with wrap_tracing_errors(specs), tf.device("/CPU:0"):
        functions = source.function, tf.function(source.original).get_concrete_function(*specs)
        traced, original = (
            _import_function(f, rewrite(f.graph.as_graph_def(add_shapes=True)), specs)
            for f in functions
        )
    calls = getattr(source.layers, "outputs", {}).get(source.function.graph, [])
    names = {tensor.name: path for path, tensors in reversed(calls) for tensor in tensors}
    copy = replace(source, function=traced, original=original, compiled=original, layers={})
    return _copy_source(copy, layer_outputs=names)


def _copy_source(source: TracedSource, **extra: Any) -> _FixedDrawSource:
    values = {f.name: getattr(source, f.name) for f in fields(TracedSource) if f.init}
    return _FixedDrawSource(**values, **extra)


def _import_function(function: Any, graph_def: Any, specs: list[tf.TensorSpec]) -> Any:
    """Trace `graph_def`, a rewritten graph of `function`, and keep its tensor names."""
    # This renames the functions. TensorFlow would otherwise run the unmodified ones.
    callees = function_deserialization.load_function_def_library(graph_def.library)
    graph_def.ClearField("library")
    for node in graph_def.node:
        function_deserialization.fix_node_def(node, callees, "")

    def call_graph(*cnnx_inputs: tf.Tensor) -> list[tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        for callee in callees.values():
            callee.add_to_graph(graph)
        for variable in function.variables:
            graph.watch_variable(variable)
        with graph.name_scope("cnnx_captures"):
            arguments = [*cnnx_inputs, *map(graph.capture, function.captured_inputs)]
        feeds = {tensor.name: x for tensor, x in zip(function.inputs, arguments, strict=True)}
        fetches = [tensor.name for tensor in function.outputs]
        return tf.graph_util.import_graph_def(graph_def, feeds, fetches, name="")

    return tf.function(call_graph, autograph=False).get_concrete_function(*specs)


def _replace_random_nodes(graph_def: Any, keys: Collection[int]) -> Any:
    result = tf.compat.v1.GraphDef()
    result.CopyFrom(graph_def)
    for node in [node for node in iterate_random_nodes(result) if get_draw_key(node) in keys]:
        result.library.function.append(_replace_with_call(node))
    return result


def _replace_with_call(node: Any) -> Any:
    """Turn `node` into a call that ignores its seeds, and return the called FunctionDef."""
    op_def = op_def_registry.get(node.op)
    attributes = {formal.name: formal.default_value for formal in op_def.attr} | {**node.attr}
    indices = list_parameter_indices(op_def)
    *dtypes, output_dtype = (
        formal.type or attributes[formal.type_attr].type
        for formal in (*(op_def.input_arg[i] for i in indices), op_def.output_arg[0])
    )
    distribution, key = DISTRIBUTIONS[node.op], get_draw_key(node)

    def draw_fixed(*parameters: tf.Tensor) -> tf.Tensor:
        with tf.name_scope(_DRAW_SCOPE):
            return tf.cast(_compute_samples(distribution, key, *parameters), output_dtype)

    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    function = tf.function(draw_fixed, autograph=False).get_concrete_function(*specs).function_def
    node.op = "PartitionedCall"
    node.input[:] = [*(node.input[i] for i in indices), *node.input[len(op_def.input_arg) :]]
    for name in set(node.attr) - {"_output_shapes"}:
        del node.attr[name]
    node.attr["f"].func.name = function.signature.name
    node.attr["Tin"].list.type.extend(dtypes)
    node.attr["Tout"].list.type.append(output_dtype)
    return function


def _compute_samples(distribution: Distribution, key: int, *parameters: tf.Tensor) -> tf.Tensor:
    """Transform the draws by the inverse of the distribution function, in float64."""
    table = generate_draws(key, distribution is Distribution.NORMAL).astype("float64")

    def read_draws(shape: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.gather(table, tf.range(tf.reduce_prod(shape)) % table.size), shape)

    if distribution is Distribution.CATEGORICAL:
        logits, count = parameters
        cumulative = tf.cumsum(
            tf.nn.softmax(tf.cast(tf.ensure_shape(logits, [None, None]), tf.float64)), 1
        )
        draws = read_draws(tf.stack([tf.shape(logits)[0], count]))
        return tf.raw_ops.LowerBound(
            sorted_inputs=cumulative, values=(1 - draws) * cumulative[:, -1:]
        )
    draws = read_draws(parameters[0])
    if distribution is Distribution.INTEGER:
        low, high = parameters[1:]
        return low + tf.cast(draws * tf.cast(high - low, tf.float64), low.dtype)
    if distribution is Distribution.TRUNCATED_NORMAL:
        return tf.math.ndtri(_TRUNCATED_TAIL + draws * (1 - 2 * _TRUNCATED_TAIL))
    return draws
