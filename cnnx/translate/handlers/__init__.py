"""Our own handlers, one family of ops to a file. Every other op goes to tf2onnx's."""

from cnnx.translate.handlers import (
    control_flow,
    convolution,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    reduction,
    resize,
    shapes,
    spectral,
    tensor_lists,
)

__all__ = [
    "control_flow",
    "convolution",
    "elementwise",
    "indexing",
    "linear",
    "normalization",
    "pooling",
    "reduction",
    "resize",
    "shapes",
    "spectral",
    "tensor_lists",
]
