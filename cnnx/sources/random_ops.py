"""Classify TensorFlow's random ops, and identify each one across traces of a model."""

import enum
import zlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from cnnx.random_draws import DRAW_KEY

_SEED_ARGUMENTS = ("seed", "key", "counter", "alg")


class Distribution(enum.Enum):
    """Each value lists the op types that draw from the distribution."""

    NORMAL = "RandomStandardNormal StatelessRandomNormal StatelessRandomNormalV2"
    UNIFORM = "RandomUniform StatelessRandomUniform StatelessRandomUniformV2"
    TRUNCATED_NORMAL = "TruncatedNormal StatelessTruncatedNormal StatelessTruncatedNormalV2"
    INTEGER = "RandomUniformInt StatelessRandomUniformInt StatelessRandomUniformIntV2"
    CATEGORICAL = "Multinomial StatelessMultinomial"


DISTRIBUTIONS = {op_type: kind for kind in Distribution for op_type in kind.value.split()}


def list_parameter_indices(op_def: Any) -> list[int]:
    """Return the indices of the inputs that are not seeds."""
    return [i for i, formal in enumerate(op_def.input_arg) if formal.name not in _SEED_ARGUMENTS]


def draws_anew(operation: tf.Operation) -> bool:
    """Return whether `operation` is stateful, or has a seed from a variable or a stateful op."""
    if operation.type not in DISTRIBUTIONS:
        return False
    parameters = list_parameter_indices(operation.op_def)
    pending = [x for index, x in enumerate(operation.inputs) if index not in parameters]
    visited = set()
    while pending:
        tensor = pending.pop()
        if not tf.is_symbolic_tensor(tensor) or tensor.op in visited:
            continue
        if tensor.op.op_def.is_stateful:  # Reading a variable is stateful too.
            return True
        visited.add(tensor.op)
        captures = getattr(tensor.graph, "captures", ()) if tensor.op.type == "Placeholder" else ()
        pending += [*tensor.op.inputs, *(outer for outer, inner in captures if inner is tensor)]
    return operation.op_def.is_stateful


def get_draw_key(node_def: Any) -> int:
    has_key = DRAW_KEY in node_def.attr
    return node_def.attr[DRAW_KEY].i if has_key else zlib.crc32(node_def.name.encode())


def iterate_random_nodes(graph_def: Any) -> Iterator[Any]:
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    return (node for body in bodies for node in body if node.op in DISTRIBUTIONS)


def record_draw_keys(graph_def: Any) -> None:
    """Store each key in an attribute, because importing a graph renames its nodes."""
    for node in iterate_random_nodes(graph_def):
        node.attr[DRAW_KEY].i = get_draw_key(node)
