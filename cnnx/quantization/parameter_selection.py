"""Select scales and zero points: uint8 per tensor for activations, int8 per channel for weights."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto
from onnxruntime.quantization.quant_utils import compute_scale_zp, quantize_nparray

from cnnx.quantization.calibration import Interval

UINT8_MAX = 255
MAX_INT8_WEIGHT = 127
_MAX_BIAS = 2**30  # The other half of the int32 range is reserved for the accumulated products.
_MIN_SCALE = 1e-30


class Uint8Parameters(NamedTuple):
    """The quantized value q represents (q - zero_point) * scale."""

    scale: np.float32
    zero_point: np.uint8

    @classmethod
    def from_range(cls, interval: Interval) -> Uint8Parameters:
        low, high = (np.array(bound, "float32") for bound in interval)
        limits = np.array(0, "uint8"), np.array(UINT8_MAX, "uint8")
        # An all-zero tensor gets a tiny scale, so that saturation still implements a fused clamp.
        zero_point, scale = compute_scale_zp(low, high, *limits, min_real_range=1e-20)
        return cls(np.float32(scale), np.uint8(zero_point))

    def quantize_array(self, array: np.ndarray) -> np.ndarray:
        return quantize_nparray(TensorProto.UINT8, array, self.scale, self.zero_point)


class Int8Weights(NamedTuple):
    values: np.ndarray
    scales: np.ndarray
    bias: np.ndarray  # In units of the input scale times the channel's scale.

    @classmethod
    def from_float(
        cls, weights: np.ndarray, bias: np.ndarray, scale: np.float32, means: np.ndarray, limit: int
    ) -> Int8Weights:
        """Quantize `weights` of shape (filters, channels per group, *kernel) to +-`limit`.

        `scale` and `means` describe the input. The bias cancels the rounding error times `means`.
        """
        filters, channels = weights.shape[:2]
        rows = weights.reshape(filters, channels, -1)
        scales = np.maximum(abs(rows).max((1, 2)) / limit, abs(bias) / scale / _MAX_BIAS)
        scales = np.maximum(scales, _MIN_SCALE / scale).astype("float32")
        values = np.rint(rows / scales[:, None, None]).clip(-limit, limit)
        errors = (values * scales[:, None, None] - rows).sum(2)
        group_means = means.reshape(-1, 1, channels)
        shift = (errors.reshape(len(group_means), -1, channels) * group_means).sum(2).ravel()
        int32_bias = np.rint((bias - shift) / (scales * scale)).astype("int32")
        return cls(values.astype("int8").reshape(weights.shape), scales, int32_bias)
