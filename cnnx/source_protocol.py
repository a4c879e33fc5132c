"""The interface of a loaded source model, for the stages after loading."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from cnnx.quantization_parameters import QuantizationParameters
from cnnx.state import StateVariable
from cnnx.tensor_spec import Arrays, TensorSpec

# In the unoptimized translation's `Graph.meta`: a map from source tensor names to ONNX values.
TENSOR_MAP_KEY = "cnnx.tensors"


@dataclass(frozen=True, eq=False)
class LayerActivation:
    """One float output of one layer call, or of an op if the graph has no layers."""

    layer: str
    tensor_name: str  # The name in the source graph, which is the key in the tensor map.
    array: np.ndarray


class Source(Protocol):
    """The user's unmodified model, in inference mode."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    def outputs(self) -> tuple[TensorSpec, ...]: ...

    def run(self, feeds: Arrays) -> Arrays:
        """Return the outputs by name, or raise a `CnnxError` if the model rejects `feeds`."""


@runtime_checkable
class ActivationSource(Protocol):
    def capture_activations(self, feeds: Arrays) -> tuple[Arrays, list[LayerActivation]]:
        """Return the outputs, and the observable layer activations in execution order."""


@runtime_checkable
class TensorSource(Protocol):
    def compute_tensor(self, name: str, feeds: Arrays) -> np.ndarray | None:
        """Compute the tensor `name` from the tensors in `feeds`, by their names in the tensor map.

        Return None if the ops between them cannot run alone; raise if they reject `feeds`.
        """


@runtime_checkable
class StatefulSource(Protocol):
    """A source whose last inputs and outputs carry its state from one call to the next."""

    state: tuple[StateVariable, ...]


@runtime_checkable
class RandomSource(Protocol):
    def fix_draws(self, keys: Collection[int]) -> Source:
        """Return a copy whose random ops with `keys` return the draws of `cnnx.random_draws`."""

    def repeat_run(self, feeds: Arrays, count: int) -> list[Arrays]:
        """Return the outputs of `count` consecutive calls, between which seeds advance."""


@dataclass(frozen=True, eq=False)
class QuantizedActivation:
    layer: str
    quantization: QuantizationParameters
    array: np.ndarray
    kernel_error: float = 0  # In LSB: the error of the source's kernel, beyond its rounding.
    is_sequence: bool = False  # Axis 0 of `array` is the iteration of a loop.


@runtime_checkable
class QuantizedSource(Protocol):
    """A source that quantizes its activations to 8 or 16 bits."""

    def capture_quantized_activations(self, feeds: Arrays) -> list[QuantizedActivation]:
        """Return the activations in execution order."""
