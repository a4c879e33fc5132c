"""Build a Keras model without advancing its state, and find the batch size of that state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf


@contextmanager
def preserve_variable_values(model: Any) -> Iterator[None]:
    """Restore the variables of `model` on exit, and reset those that the block creates."""
    layers = [layer for layer in model._flatten_layers() if layer.built]
    variables = [getattr(v, "_value", v) for layer in layers for v in layer.variables]
    variables += [v for layer in layers for v in tf.nest.flatten(getattr(layer, "states", None))]
    # A read shares the variable's buffer until the next write.
    saved = [(v, v.read_value()) for v in variables if isinstance(v, tf.Variable)]

    def create_variable(next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        variable = next_creator(**options)
        if tf.executing_eagerly():
            saved.append((variable, variable.read_value()))
        return variable

    try:
        with tf.variable_creator_scope(create_variable):
            yield
    finally:
        for variable, value in saved:
            variable.assign(value)


def has_stateful_layer(model: Any) -> bool:
    return any(getattr(layer, "stateful", False) for layer in model._flatten_layers())


def get_built_batch_size(model: Any) -> int | None:
    """Return the batch size for which `model` created its state variables, if it is known."""
    shapes = list((getattr(model, "_build_shapes_dict", None) or {}).values())
    if hasattr(model, "save_spec") and (saved := model.save_spec(dynamic_batch=False)):
        shapes = [spec.shape.as_list() for spec in tf.nest.flatten(saved[0])]
    if getattr(model, "inputs", None):
        shapes = [list(model.inputs[0].shape)]
    for layer in model._flatten_layers():
        if getattr(layer, "stateful", False) and layer.built and getattr(layer, "states", None):
            shapes.append(list(tf.nest.flatten(layer.states)[0].shape))
    return next((sizes[0] for sizes in map(tf.nest.flatten, shapes) if sizes and sizes[0]), None)
