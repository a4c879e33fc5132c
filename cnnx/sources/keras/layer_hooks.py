"""Instrument a Keras model's layers to record the ops and the outputs of each call."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status

from cnnx.sources.activation_capture import Calls
from cnnx.sources.keras.center_crop import get_center_crop_call
from cnnx.sources.keras.layer_copies import LayerCopier
from cnnx.sources.keras.recurrent import get_native_call

_autograph = tf.__internal__.autograph
# Attributes of an activation's output that store its input: for softmax and sigmoid, and for ReLU.
_LOGITS, _RELU_INPUT = "_keras_logits", "_cnnx_relu_input"
type _Hook = Callable[[str, Callable[[], Any]], Any]


class TracedLayers(dict[tf.Operation, str]):
    """Maps each op to a layer path, `block/conv`. `outputs` has the layer calls of each graph."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[tf.Graph, Calls] = defaultdict(list)


@contextmanager
def instrument_layers(models: list[Any], keras: ModuleType) -> Iterator[tuple[Any, TracedLayers]]:
    """Yield copies of `models` to trace, and a mapping that is filled on exit.

    TensorFlow's name scopes are ambiguous: `conv_1` is another layer or the second call of `conv`.
    """
    spans: list[tuple[tf.Graph, int, int, str]] = []
    status = _autograph.control_status_ctx()
    names = TracedLayers()

    def get_traceable_call(layer: Any) -> Callable[..., Any]:
        call = get_native_call(layer, keras) or get_center_crop_call(layer, keras) or layer.call
        return _convert_user_code(call, status)

    def record_call(path: str, call: Callable[[], Any]) -> Any:
        graph = tf.compat.v1.get_default_graph()
        start = graph.num_operations()
        try:
            result = call()
        finally:
            spans.append((graph, start, graph.num_operations(), path))
        names.outputs[graph].append((path, _collect_tensors(result)))
        return result

    yield _copy_with_hook(record_call, models, keras, get_traceable_call), names
    operations = {graph: graph.get_operations() for graph in {span[0] for span in spans}}
    for graph, start, end, name in reversed(spans):  # Inner layers overwrite outer ones.
        names.update(dict.fromkeys(operations[graph][start:end], name))


def copy_for_recording(models: list[Any], keras: ModuleType) -> tuple[list[Any], Calls]:
    """Return copies of `models`, and the list to which their calls in the current graph append."""
    calls: Calls = []
    graph, status = tf.compat.v1.get_default_graph(), ControlStatusCtx(Status.UNSPECIFIED)

    def get_call(layer: Any) -> Callable[..., Any]:
        return layer.call if tf.executing_eagerly() else _convert_user_code(layer.call, status)

    def record_call(path: str, call: Callable[[], Any]) -> Any:
        result = call()
        if tf.compat.v1.get_default_graph() is graph:
            calls.append((path, _collect_tensors(result)))
        return result

    return _copy_with_hook(record_call, models, keras, get_call), calls


def _convert_user_code(call: Callable[..., Any], status: Any) -> Callable[..., Any]:
    """Apply AutoGraph, because user code may branch on tensors."""
    is_library = getattr(call, "__module__", "").startswith(("keras.", "tf_keras.", "cnnx."))
    return call if is_library else _autograph.tf_convert(call, status)


def _collect_tensors(result: Any) -> list[tf.Tensor]:
    """Return the tensors in `result` and their pre-activations, which saturation would mask."""
    tensors = []
    for item in tf.nest.flatten(result):
        tensors += [getattr(item, _LOGITS, None), getattr(item, _RELU_INPUT, None), item]
    return [tensor for tensor in tensors if isinstance(tensor, tf.Tensor)]


def _has_fused_relu(layer: Any) -> bool:
    name = getattr(vars(layer).get("activation"), "__name__", None)
    is_cell = hasattr(layer, "recurrent_initializer")
    return name in ("relu", "relu6") and "use_bias" in vars(layer) and not is_cell


def _wrap_activation(activation: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(activation)
    def apply_activation(x: Any) -> Any:
        result = activation(x)
        setattr(result, _RELU_INPUT, x)
        return result

    return tf.autograph.experimental.do_not_convert(apply_activation)


def _copy_with_hook(
    hook: _Hook, models: list[Any], keras: ModuleType, get_call: Callable[[Any], Any]
) -> list[Any]:
    """Return copies of `models` in which every layer call goes through `hook(path, call)`."""
    copier = LayerCopier(keras)
    copies = copier.copy(models)
    path: list[str] = []

    def wrap_call(layer: Any) -> Callable[..., Any]:
        call = get_call(layer)
        name = [] if any(layer is model for model in copies) else [layer.name]

        def call_layer(*args: Any, **kwargs: Any) -> Any:
            path.extend(name)
            try:
                return hook("/".join(path) or layer.name, lambda: call(*args, **kwargs))
            finally:
                del path[len(path) - len(name) :]

        unconverted = tf.autograph.experimental.do_not_convert(call_layer)
        return tf.__internal__.decorator.make_decorator(layer.call, unconverted)

    layers = [layer for model in copies for layer in model._flatten_layers()]
    # Arithmetic between layers, such as `x + skip`, is an operation and not a layer.
    layers += [op for layer in layers for op in getattr(layer, "operations", ())]
    layer_ids = set(map(id, layers))
    layers = [layer for layer in copier.copies.values() if id(layer) in layer_ids]
    for layer, call in [(layer, wrap_call(layer)) for layer in layers]:
        vars(layer)["call"] = call
        if _has_fused_relu(layer):
            vars(layer)["activation"] = _wrap_activation(layer.activation)
    return copies
