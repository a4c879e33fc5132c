"""Execute ONNX models in NumPy, as the oracle for verifying conversions and runtimes."""

from typing import TYPE_CHECKING, Any

from cnnx.reference import ops
from cnnx.reference.errors import UnsupportedOpError
from cnnx.reference.executor import Executor, run
from cnnx.reference.op_binding import supported_ops

if TYPE_CHECKING:
    from cnnx.reference.backend import Backend

__all__ = ["Backend", "Executor", "UnsupportedOpError", "ops", "run", "supported_ops"]


def __getattr__(name: str) -> Any:
    if name == "Backend":
        from cnnx.reference.backend import Backend

        return Backend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
