"""Run ONNX files on onnxruntime."""

from cnnx.errors import ProviderError
from cnnx.runtime.providers import check_provider
from cnnx.runtime.session import Session

__all__ = ["ProviderError", "Session", "check_provider"]
