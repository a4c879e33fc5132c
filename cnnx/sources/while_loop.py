"""Rebuild a saved graph's loop in the function that is being traced."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

type _StateMap = Callable[[list[Any]], list[Any]]


def build_while_loop(cond: _StateMap, body: _StateMap, starts: list[Any], name: str) -> list[Any]:
    """Build a loop that carries only the non-invariant `starts`, with the tightest shapes."""
    shapes = {i: start.shape for i, start in enumerate(starts) if start.dtype != tf.resource}

    def fill_state(carried: Sequence[Any]) -> list[Any]:
        by_index = dict(zip(shapes, carried, strict=True))
        return [by_index.get(i, start) for i, start in enumerate(starts)]

    while True:
        with tf.__internal__.FuncGraph("probe").as_default():
            inputs = [tf.compat.v1.placeholder(starts[i].dtype, shapes[i]) for i in shapes]
            before = fill_state(inputs)
            after = body(before)
        changed = {i: shape for i, shape in shapes.items() if after[i] is not before[i]}
        widened = {i: s.most_specific_compatible_shape(after[i].shape) for i, s in changed.items()}
        if repr(widened) == repr(shapes):
            break
        shapes = widened

    def run_body(*carried: Any) -> list[Any]:
        results = body(fill_state(carried))
        return [results[i] for i in shapes]

    results = tf.while_loop(
        lambda *carried: cond(fill_state(carried))[0],
        run_body,
        [starts[i] for i in shapes],
        shape_invariants=list(shapes.values()),
        name=name or None,
    )
    return fill_state(results)
