"""Run the caller's model on its own backend, on request from the process that exports its copy."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from cnnx.errors import CnnxError, summarize_error
from cnnx.sources.keras.backends.model_transfer import SEED_STATE_NAME, serialize_model
from cnnx.sources.keras.backends.pickling import convert_to_numpy, is_backend_tensor

# Both processes identify an operation or a variable by its index in the transferred objects.
type VariableValues = dict[int, np.ndarray]


@dataclass(frozen=True)
class TensorId:
    value: int


@dataclass(frozen=True)
class GraphNode:
    operation_index: int
    arguments: tuple[Any, Any]  # Positional and keyword arguments, with a `TensorId` per tensor.
    outputs: list[TensorId]


class ModelServer:
    def __init__(self, model: Any):
        self._model = model
        self.payload, self._objects = serialize_model(model)

    def handle_request(
        self, method_name: str, state: VariableValues, *arguments: Any
    ) -> tuple[Any, VariableValues]:
        """Call a method with the variables set to `state`; return its result and the next state."""
        try:
            with self._override_state(state), _configure_backend():
                result = getattr(self, method_name)(*arguments)
                result = keras.tree.map_structure(_copy_tensor, result)
                return result, {index: np.array(self._objects[index].numpy()) for index in state}
        except Exception as error:
            backend = keras.backend.backend()
            raise CnnxError(f"On the {backend} backend: {summarize_error(error)}") from error

    def predict(self, inputs: Any, has_preprocessor: bool) -> Any:
        if not has_preprocessor:  # The same function as `predict`, without the data pipeline.
            return self._model.predict_on_batch(inputs)
        return self._model.predict(inputs, batch_size=len(keras.tree.flatten(inputs)[0]), verbose=0)

    def preprocess_samples(self, inputs: Any) -> Any:
        return self._model.preprocess_samples(inputs)

    def call_operation(self, index: int, args: Any, kwargs: Any) -> Any:
        args, kwargs = keras.tree.map_structure(_convert_array, (args, kwargs))
        operation = self._objects[index]
        if isinstance(operation, keras.Layer) and kwargs.get("training") is None:
            kwargs["training"] = False  # Random augmentation layers default to training mode.
        return operation(*args, **kwargs)

    def run_graph(self, nodes: list[GraphNode], feeds: Any, outputs: list[TensorId]) -> Any:
        """Call the model's layers in another graph, which starts or ends at inner layers."""
        values = {key: _convert_array(array) for key, array in feeds}
        for node in nodes:
            args, kwargs = keras.tree.map_structure(
                lambda item: values[item] if isinstance(item, TensorId) else item, node.arguments
            )
            result = self.call_operation(node.operation_index, args, kwargs)
            values.update(zip(node.outputs, keras.tree.flatten(result), strict=False))
        return [values[key] for key in outputs]

    @contextmanager
    def _override_state(self, state: VariableValues) -> Iterator[None]:
        variables = self._model.variables
        changing = [self._objects[index] for index in state]
        changing += [variable for variable in variables if variable.name == SEED_STATE_NAME]
        saved = [(variable, np.array(variable.numpy())) for variable in changing]
        tensors = [variable.value for variable in variables]
        try:
            for index, array in state.items():
                self._objects[index].assign(array)
            yield
        finally:
            for variable, tensor in zip(variables, tensors, strict=True):
                if variable._value is None:  # On JAX, a failed `predict` leaves them empty.
                    variable._value = tensor
            for variable, array in saved:
                variable.assign(array)


@contextmanager
def _configure_backend() -> Iterator[None]:
    """Disable gradients, and TF32 on a GPU, which is too imprecise for a float32 reference."""
    with ExitStack() as stack:
        if keras.backend.backend() == "jax":
            stack.enter_context(sys.modules["jax"].default_matmul_precision("highest"))
        elif keras.backend.backend() == "torch":
            torch = sys.modules["torch"]
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


def _convert_array(value: Any) -> Any:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"
    return keras.ops.convert_to_tensor(value) if is_numeric else value


def _copy_tensor(value: Any) -> Any:
    is_tensor = is_backend_tensor(value) or isinstance(value, np.ndarray)
    return np.array(convert_to_numpy(value)) if is_tensor else value
