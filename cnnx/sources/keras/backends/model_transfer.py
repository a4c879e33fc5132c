"""Copy a Keras model to a process with another backend, attribute by attribute.

`model.save` would be insufficient: it requires a complete `get_config` in every custom layer, and
drops the globals of a Lambda.
"""

import io
import pickle
import sys
from collections import deque
from typing import Any

import keras
from keras.src.backend.common.variables import Variable as BaseVariable
from keras.src.models.functional import Functional
from keras.src.models.model import inject_functional_model_class
from keras.src.utils import tracking
from keras.src.utils.backend_utils import DynamicBackend

from cnnx.errors import CnnxError, summarize_error
from cnnx.sources.keras.backends.pickling import (
    PortablePickler,
    convert_to_numpy,
    is_backend_tensor,
)

SEED_STATE_NAME = "seed_generator_state"
_CONTAINERS = {tracking.TrackedList: list, tracking.TrackedDict: dict, tracking.TrackedSet: set}
_WRAPPER_LAYERS = (keras.layers.JaxLayer, keras.layers.TorchModuleWrapper)
_LOOKUP_LAYERS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
_TRAINING_CLASSES = (keras.Optimizer, keras.callbacks.Callback)
# The copy creates these attributes for its own backend, or does not need them for inference.
_LAYER_ATTRIBUTES = ("build", "_outbound_nodes", "_torch_params")
_TRAINER_ATTRIBUTES = """ddp_model _jax_state _jax_state_synced train_function test_function
    predict_function compiled _compile_loss _compile_metrics _compile_config _eval_epoch_iterator
    _compiled_trainable_state""".split()  # noqa: SIM905


def serialize_model(model: Any) -> tuple[bytes, list[Any]]:
    """Return the pickled `model`, and its operations and variables, starting with `model`."""
    _check_model(model)
    pickler = _ModelPickler(buffer := io.BytesIO())
    owner = model
    try:
        pickler.dump(model)
        while pickler.pending:  # Iterate instead of recursing, because the layers form a chain.
            owner = pickler.pending.popleft()
            pickler.dump((owner, _get_attributes(owner)))
        pickler.dump((None, pickler.objects))
    except Exception as error:
        raise CnnxError(
            f"Cannot copy {describe_layer(owner)} to Keras's TensorFlow backend: "
            f"{summarize_error(error)}\nRemove that object from the layer's attributes and from "
            "the globals that its methods use."
        ) from error
    return buffer.getvalue(), pickler.objects


def deserialize_model(payload: bytes) -> list[Any]:
    """Return the copies of the objects that `serialize_model` returned, in the same order."""
    unpickler = pickle.Unpickler(io.BytesIO(payload))
    unpickler.load()
    while (entry := unpickler.load())[0] is not None:
        vars(entry[0]).update(entry[1])
    return list(entry[1])


def describe_layer(layer: Any) -> str:
    return f"layer {layer.name!r} ({type(layer).__name__})"


def _check_model(model: Any) -> None:
    for layer in model._flatten_layers():
        if isinstance(layer, _WRAPPER_LAYERS):
            raise CnnxError(
                f"Cannot export {describe_layer(layer)}: it runs {keras.backend.backend()} code "
                "directly. Rewrite it with Keras layers and keras.ops."
            )
    if not model.built and not model.weights:
        raise CnnxError("The model was never built. Add a keras.Input, or call the model once.")


def _get_attributes(operation: Any) -> dict[str, Any]:
    attributes = dict(vars(operation))
    if type(operation) in _LOOKUP_LAYERS:
        return {"_inbound_nodes": operation._inbound_nodes}
    omitted = {*_LAYER_ATTRIBUTES, *_TRAINER_ATTRIBUTES * isinstance(operation, keras.Model)}
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(operation, torch.nn.Module):
        omitted |= vars(torch.nn.Module()).keys() - {"training"}
        attributes |= operation._modules | operation._parameters | operation._buffers
    return {name: value for name, value in attributes.items() if name not in omitted}


class _ModelPickler(PortablePickler):
    """Pickles an operation without its attributes, and appends it to `pending`."""

    def __init__(self, file: io.BytesIO):
        super().__init__(file)
        self.objects: list[Any] = []
        self.pending: deque[Any] = deque()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (keras.Operation, keras.Metric)):
            self.objects.append(value)
            self.pending.append(value)
            if type(value) in _LOOKUP_LAYERS:  # Its table is a TensorFlow resource.
                return type(value).from_config, (_get_lookup_config(value),)
            return _create_operation, (type(value), isinstance(value, Functional))
        if isinstance(value, BaseVariable):
            self.objects.append(value)
            options = {name: getattr(value, name) for name in ("name", "trainable", "dtype")}
            return _create_variable, (convert_to_numpy(value.value), value._autocast, options)
        if is_backend_tensor(value):
            return keras.ops.convert_to_tensor, (convert_to_numpy(value),)
        if isinstance(value, _TRAINING_CLASSES):
            return type(None), ()
        if isinstance(value, DynamicBackend):
            return DynamicBackend, ()
        if (container := _CONTAINERS.get(type(value))) is not None:
            return container, (container(value),)
        return super().reducer_override(value)


def _get_lookup_config(layer: Any) -> dict[str, Any]:
    config = layer.get_config() | {"vocabulary": layer.get_vocabulary()}
    if layer.output_mode == "tf_idf":
        config["idf_weights"] = convert_to_numpy(layer.idf_weights_const)
    return dict(config)


def _create_operation(operation_class: Any, is_functional: bool) -> Any:
    """Return an instance with only the attributes of Keras's base classes for this backend."""
    if is_functional and not issubclass(operation_class, Functional):
        inject_functional_model_class(operation_class)  # The constructor would change the bases.
    for base in (keras.Model, keras.Layer, keras.Operation):
        if issubclass(operation_class, base):
            operation = base.__new__(operation_class)
            base.__init__(operation)
            return operation
    return object.__new__(operation_class)


def _create_variable(array: Any, autocast: bool, options: dict[str, Any]) -> Any:
    if options["name"] == SEED_STATE_NAME:  # Each backend has its own dtype for seeds.
        options["dtype"] = "int64"
    return keras.Variable(array.astype(options["dtype"]), autocast=autocast, **options)
