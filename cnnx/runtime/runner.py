"""The interface that `Session` and `ReferenceSession` share."""

from typing import Protocol

from cnnx.tensor_spec import Arrays, TensorSpec


class ModelRunner(Protocol):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: dict[str, str]

    @property
    def notes(self) -> list[str]: ...
    def check_shapes(self, feeds: Arrays) -> None: ...
    def run(self, feeds: Arrays) -> Arrays: ...
