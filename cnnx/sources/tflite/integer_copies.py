"""The operators whose kernels copy, select or average integers without rescaling them.

Old converters may give the output of one its own scale, which then changes the real values.
"""

import copy
from dataclasses import replace

from cnnx.sources.tflite.flatbuffer_model import TfliteTensor

COPYING_OPERATORS = {"RESHAPE", "SQUEEZE", "TRANSPOSE", "REVERSE_V2", "TILE"}
COPYING_OPERATORS |= {"SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "GATHER", "PAD"}
COPYING_OPERATORS |= {"SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "MAXIMUM", "MINIMUM"}
COPYING_OPERATORS |= {"RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"}
COPYING_OPERATORS |= {"MAX_POOL_2D", "AVERAGE_POOL_2D"}


def reinterpret_tensor(tensor: TfliteTensor | None, output: TfliteTensor) -> TfliteTensor | None:
    """Return the input `tensor` with the quantization of `output`, or itself if that is equal."""
    if tensor is None or not (tensor.quantization and output.quantization):
        return tensor
    own, other = tensor.quantization, output.quantization
    if tensor.dtype != output.dtype or own.scale.ndim or other.scale.ndim:
        return tensor
    if (own.scale, own.zero_point) == (other.scale, other.zero_point):
        return tensor
    raw = copy.copy(tensor.raw)
    raw.quantization = output.raw.quantization
    return replace(tensor, raw=raw)
