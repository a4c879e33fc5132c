"""The scale and zero point of a quantized tensor."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class QuantizationParameters:
    """real = (quantized - zero_point) * scale, per tensor or per index of `axis`."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int = 0

    def to_real(self, quantized: np.ndarray) -> np.ndarray:
        shape = [-1 if axis == self.axis else 1 for axis in range(quantized.ndim)]
        centered = quantized.astype("float32") - self.zero_point.reshape(shape)
        return centered * self.scale.reshape(shape)

    def to_quantized_units(self, real: np.ndarray | float) -> np.ndarray:
        """Apply per-tensor parameters to `real`, without rounding or clipping."""
        return np.asarray(real, "float64") / self.scale + self.zero_point
