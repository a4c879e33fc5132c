"""A TensorFlow copy of a Keras model, whose original runs on another backend in another process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cnnx.sources.keras.backends.model_server import GraphNode, TensorId
from cnnx.sources.keras.backends.model_transfer import SEED_STATE_NAME, deserialize_model
from cnnx.sources.keras.predict import PredictSteps
from cnnx.sources.traced_source import TracedSource


class RemoteModel:
    """`send_request` calls `ModelServer.handle_request` in the process that has the original."""

    def __init__(self, payload: bytes, backend: str, send_request: Callable[..., Any]):
        self.backend, self._send_request = backend, send_request
        self.objects = deserialize_model(payload)
        self.model = self.objects[0]
        self._indices = {id(item): index for index, item in enumerate(self.objects)}
        self._state: dict[int, Any] = {}  # The variables that inference assigns.
        self.request_count = 0
        # The largest relative difference between the two backends' outputs, and a function that
        # runs the copy on the same inputs again.
        self.max_difference = 0.0
        self.rerun_worst_case: Callable[[], object] | None = None

    def track_state(self, source: TracedSource) -> bool:
        """Send the variables that `source` assigns with each request; return whether it has any."""
        assigned = set(map(id, source.assigned_variables))
        for index, item in enumerate(self.objects):
            is_assigned = isinstance(item, keras.Variable) and id(item.value) in assigned
            if is_assigned and item.name != SEED_STATE_NAME:
                self._state[index] = item
        return bool(self._state)

    def call_operation(self, operation: Any, args: Any, kwargs: Any, *, update: bool = True) -> Any:
        """Call the original of `operation`. `update` assigns the resulting state to the copy."""
        index = self._indices[id(operation)]
        return self._call_remote("call_operation", index, args, kwargs, update=update)

    def _call_remote(self, method_name: str, *arguments: Any, update: bool = True) -> Any:
        state = {index: variable.numpy() for index, variable in self._state.items()}
        result, state = self._send_request(method_name, state, *arguments)
        self.request_count += 1
        for index, array in state.items() if update else ():
            self._state[index].assign(array)
        return tf.nest.map_structure(_convert_array, result)

    @contextmanager
    def redirect_calls(self, traced: Any, steps: PredictSteps, call_only: bool) -> Iterator[None]:
        """Make the methods that tracing called run on the original. `traced` may be a submodel."""

        def call_model(_: Any, *args: Any, **kwargs: Any) -> Any:
            if traced is not self.model:
                return self._run_submodel(traced, *args)
            if isinstance(traced, keras.Model) and len(args) == 1 and not call_only:
                return self._call_remote("predict", args[0], False)
            return self.call_operation(traced, args, kwargs)

        def preprocess_samples(inputs: Any) -> Any:
            if traced is self.model:  # The original's `predict` includes this step.
                return keras.utils.pack_x_y_sample_weight(inputs)
            return self._call_remote("preprocess_samples", inputs)

        def predict_step(data: Any) -> Any:
            inputs = keras.utils.unpack_x_y_sample_weight(data)[0]
            return self._call_remote("predict", inputs, steps.has_preprocessor)

        with ExitStack() as stack:
            stack.enter_context(override_method(self.model, preprocess_samples))
            stack.enter_context(override_method(self.model, predict_step))
            model_class = type(traced)  # Python looks up `__call__` in the class only.
            stack.callback(object.__setattr__, traced, "__class__", model_class)
            subclass = type(model_class.__name__, (model_class,), {"__call__": call_model})
            object.__setattr__(traced, "__class__", subclass)
            yield

    def _run_submodel(self, submodel: Any, inputs: list[Any]) -> Any:
        def replace_tensors(structure: Any) -> Any:
            return keras.tree.map_structure(
                lambda x: TensorId(id(x)) if isinstance(x, keras.KerasTensor) else x, structure
            )

        nodes = [
            GraphNode(
                self._indices[id(node.operation)],
                replace_tensors((node.arguments.args, node.arguments.kwargs)),
                replace_tensors(node.outputs),
            )
            for _, level in sorted(submodel._nodes_by_depth.items(), reverse=True)
            for node in level
            if not node.is_input
        ]
        feeds = list(zip(replace_tensors(submodel.inputs), inputs, strict=True))
        return self._call_remote("run_graph", nodes, feeds, replace_tensors(submodel.outputs))


@contextmanager
def override_method(layer: Any, method: Callable[..., Any]) -> Iterator[None]:
    attributes, name = vars(layer), method.__name__
    saved = {name: attributes[name]} if name in attributes else {}
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(saved)


def _convert_array(value: Any) -> Any:
    return tf.convert_to_tensor(value) if isinstance(value, np.ndarray) else value
