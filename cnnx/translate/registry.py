"""The handler registry, and the view of a TensorFlow op that a handler receives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.graphs.values import Dims, get_constant, get_dims
from cnnx.translate.dtype_mapping import to_onnx_dtype

if TYPE_CHECKING:
    import tensorflow as tf

type Handler = Callable[..., Any]

HANDLERS: dict[str, Handler] = {}
# The `Value.meta` key for the eager TensorFlow handle of a captured resource.
RESOURCE_KEY = "cnnx.resource"


class Untranslatable(CnnxError):
    """Raised by a handler, with the reason, if it does not support an op's inputs or attributes."""


class TranslationScope(Protocol):
    """The translator of one graph, through which a handler accesses other tensors and functions."""

    values: dict[str, ir.Value]

    def translate(self, graph: Any, inputs: Any, outputs: Any = None) -> list[ir.Value]: ...

    def create_child(self, caller: Any, target: ir.Graph | None = None) -> TranslationScope: ...


@dataclass(frozen=True)
class TfNode:
    operation: tf.Operation
    translator: TranslationScope

    @property
    def type(self) -> str:
        return self.operation.type

    @property
    def dtype(self) -> ir.DataType:
        """The ONNX dtype of the first output."""
        return self.get_output_dtype(0)

    def get_output_dtype(self, index: int) -> ir.DataType:
        return to_onnx_dtype(self.operation.outputs[index].dtype)

    def attr(self, name: str, default: Any = None) -> Any:
        try:
            value = self.operation.get_attr(name)
        except ValueError:
            return default
        return value.decode() if isinstance(value, bytes) else value


def register_handler[H: Handler](*op_types: str) -> Callable[[H], H]:
    """Register the decorated function for TensorFlow's `op_types`, replacing any other handler.

    It is called as `handler(op, node, *inputs)` and returns the ONNX value of each output.
    `op` emits ONNX nodes, as in `op.Mul(x, 0.5)`, and `node.attr(name)` reads an attribute.
    """
    if not op_types or not all(isinstance(name, str) for name in op_types):
        raise CnnxError('Pass the names of TensorFlow ops, as in @register_handler("Lgamma").')

    def add_handler(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(op_types, handler))
        return handler

    return add_handler


def require_constant(value: ir.Value, description: str) -> np.ndarray:
    if (array := get_constant(value)) is None:
        raise Untranslatable(f"its {description} must be constant")
    return array


def require_dims(value: ir.Value) -> Dims:
    if (shape := get_dims(value)) is None:
        raise Untranslatable("the rank of its input must be known")
    return shape


def require_static_shape(value: ir.Value, description: str) -> list[int]:
    sizes = [size for size in require_dims(value) if isinstance(size, int)]
    if len(sizes) != len(require_dims(value)):
        raise Untranslatable(f"its {description} must have a static shape")
    return sizes
