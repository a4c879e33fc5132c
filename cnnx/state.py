"""The state of a streaming model: inputs that receive an output of the previous call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cnnx.errors import CnnxError, summarize_error
from cnnx.metadata_keys import STATE_KEY
from cnnx.tensor_spec import Arrays, TensorSpec

_MAX_STATE_BYTES = 1 << 31
_STRING_OR_INFINITY = re.compile(r'"(?:[^"\\]|\\.)*"|Infinity')


@dataclass(frozen=True)
class StateVariable:
    """`output` is the next call's `input`. `initial` is a fill value or a nested list."""

    input: str
    output: str
    initial: float | list[Any]


def parse_state(metadata: Mapping[str, str]) -> tuple[StateVariable, ...]:
    """Return the state variables in a file's `metadata`, or () for a stateless file."""
    try:
        entries = json.loads(metadata.get(STATE_KEY, "[]"))
        if not isinstance(entries, list):
            raise TypeError
        state = tuple(StateVariable(e["input"], e["output"], e["initial"]) for e in entries)
        is_numeric = all(np.asarray(v.initial).dtype.kind in "biuf" for v in state)
    except ValueError, TypeError, KeyError, RecursionError:
        raise _make_error('expected a JSON list of {"input", "output", "initial"}') from None
    if not is_numeric:
        raise _make_error('"initial" must be a number or a nested list of numbers')
    for names in ([v.input for v in state], [v.output for v in state]):
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise _make_error('each "input" and each "output" must be a unique name')
    return state


def serialize_state(state: Sequence[StateVariable]) -> dict[str, str]:
    """Return the metadata that records `state`, which is empty if `state` is."""
    text = json.dumps(list(map(asdict, state)))
    # JSON has no infinity, but its parsers round 1e999 to one.
    text = _STRING_OR_INFINITY.sub(lambda m: "1e999" if m[0] == "Infinity" else m[0], text)
    return {STATE_KEY: text} if state else {}


def create_initial_state(
    state: Sequence[StateVariable], input_specs: Sequence[TensorSpec]
) -> Arrays:
    """Return a new array for the input of each variable in `state`."""
    specs = {spec.name: spec for spec in input_specs}
    feeds, byte_count = {}, 0.0
    for variable in state:
        if (spec := specs.get(variable.input)) is None:
            raise _make_error(f"the model has no input {variable.input!r}")
        shape = [size for size in spec.shape or () if isinstance(size, int)]
        if spec.shape is None or len(shape) < len(spec.shape):
            raise _make_error(f"input {spec} must have a static shape")
        byte_count += np.prod(shape, dtype=float) * spec.dtype.itemsize
        if byte_count > _MAX_STATE_BYTES:
            raise _make_error(f"input {spec} exceeds the limit of {_MAX_STATE_BYTES >> 30} GiB")
        try:
            initial = np.array(variable.initial, spec.dtype)
            if initial.ndim and initial.shape != spec.shape:
                raise ValueError(f"its shape is {list(initial.shape)}")
            feeds[spec.name] = np.full(shape, initial)
        except (ValueError, OverflowError) as error:
            raise _make_error(f'"initial" does not fit {spec}: {summarize_error(error)}') from None
    return feeds


def get_next_state(state: Sequence[StateVariable], outputs: Arrays) -> Arrays:
    """Return the state feeds of the call that follows the one which returned `outputs`."""
    if missing := [variable.output for variable in state if variable.output not in outputs]:
        raise _make_error(f"the model has no output {missing[0]!r}")
    return {variable.input: outputs[variable.output] for variable in state}


def _make_error(reason: str) -> CnnxError:
    return CnnxError(f"The metadata {STATE_KEY} is invalid: {reason}. Export the model again.")
