"""The registry of ops by ONNX name and opset version.

An op is a function: inputs are positional, and attributes are keywords with the spec's defaults.
An attribute that a later opset turned into an input is one parameter for both. Multiple outputs
are a tuple, a sequence is a list, and an absent value is None. A `num_outputs` parameter receives
the node's output count. An op raises `NotImplementedError` for valid but unsupported arguments.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

type Array = np.ndarray
type Ints = Sequence[int] | Array


@dataclass(frozen=True)
class OpDefinition:
    function: Callable[..., Any]

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters)

    def accepts_attribute(self, attribute: str) -> bool:
        """Return whether the op has the parameter `attribute` or forwards `**attributes`."""
        return not self.parameters.isdisjoint((attribute, "attributes"))


_VERSIONS: dict[tuple[str, str], dict[int, OpDefinition]] = {}


def op[Function: Callable[..., Any]](
    name: str | None = None, *, since: int = 1, domain: str = ""
) -> Callable[[Function], Function]:
    """Register a function as an op, from opset `since` until its next registered version."""

    def register_function(function: Function) -> Function:
        key = domain, name or function.__name__
        _VERSIONS.setdefault(key, {})[since] = OpDefinition(function)
        return function

    return register_function


def find_op(name: str, opset: int | None = None, domain: str = "") -> OpDefinition | None:
    """Return the newest version of the op `name` that is not above `opset`."""
    versions = _VERSIONS.get((domain, name), {})
    candidates = [since for since in versions if opset is None or since <= opset]
    return versions[max(candidates)] if candidates else None


def list_op_names() -> list[str]:
    return sorted(name for _, name in _VERSIONS)
