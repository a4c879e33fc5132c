"""Ops that run a subgraph."""

from itertools import count
from typing import Any, Protocol

import numpy as np

from cnnx.reference.ops.arguments import get_axis_values
from cnnx.reference.ops.registry import Array, Ints, op

type Outputs = tuple[Any, ...]


class CallableSubgraph(Protocol):
    def __call__(self, *inputs: Any) -> list[Any]: ...

    def make_loop_counter(self, iteration: int) -> Array: ...

    def make_empty_scan_outputs(self) -> list[Array]: ...


@op()
def If(cond: Array, *, then_branch: CallableSubgraph, else_branch: CallableSubgraph) -> Outputs:
    return tuple(then_branch() if cond.item() else else_branch())


@op()
def Loop(
    trip_count: Array | None = None,
    condition: Array | None = None,
    *initial: Any,
    body: CallableSubgraph,
) -> Outputs:
    should_continue = np.array(True) if condition is None else condition
    state, history = list(initial), []
    for iteration in count() if trip_count is None else range(trip_count.item()):
        if not should_continue.item():
            break
        should_continue, *results = body(body.make_loop_counter(iteration), should_continue, *state)
        state = results[: len(state)]
        history.append(results[len(state) :])
    return (*state, *_stack_outputs(history, body, offset=1 + len(state)))


@op(since=9)
def Scan(
    *inputs: Array,
    body: CallableSubgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Array, ...]:
    state, history = list(inputs[:-num_scan_inputs]), []
    scanned = []
    axes = get_axis_values(scan_input_axes, num_scan_inputs, 0)
    directions = get_axis_values(scan_input_directions, num_scan_inputs, 0)
    for x, axis, is_reversed in zip(inputs[-num_scan_inputs:], axes, directions, strict=True):
        scanned.append(np.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1])
    for elements in zip(*scanned, strict=True):
        results = body(*state, *map(np.asarray, elements))
        state = results[: len(state)]
        history.append(results[len(state) :])
    stacks = _stack_outputs(history, body, offset=len(state))
    axes = get_axis_values(scan_output_axes, len(stacks), 0)
    directions = get_axis_values(scan_output_directions, len(stacks), 0)
    return *state, *(
        np.moveaxis(stack[:: -1 if is_reversed else 1], 0, axis)
        for stack, axis, is_reversed in zip(stacks, axes, directions, strict=True)
    )


@op()
def SequenceMap(sequence: list[Array], *others: Any, body: CallableSubgraph) -> Outputs:
    columns = [other if isinstance(other, list) else [other] * len(sequence) for other in others]
    results = [body(*elements) for elements in zip(sequence, *columns, strict=True)]
    output_count = len(body.make_empty_scan_outputs())
    return tuple([row[index] for row in results] for index in range(output_count))


def _stack_outputs(history: list[list[Any]], body: CallableSubgraph, offset: int) -> list[Array]:
    if not history:
        return body.make_empty_scan_outputs()[offset:]
    return [np.stack(values) for values in zip(*history, strict=True)]
