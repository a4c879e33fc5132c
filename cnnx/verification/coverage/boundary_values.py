"""Generate arrays with values at and beyond the constants of a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.random import Generator

from cnnx.graphs import SOURCE_DTYPE_KEY
from cnnx.graphs.op_traits import DATA_MOVEMENT_OPS
from cnnx.graphs.values import get_input, get_producer

# A rewrite may rely on the range of an op's result, so test inputs stay within it.
_BOUNDED_OPS = ("Sigmoid", "Softmax", "Tanh", "HardSigmoid", "Clip", "Sin", "Cos", "LSTM", "GRU")
_SIGNED_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Add", "Sub"}
_SIGNED_OPS |= {"BatchNormalization", "LayerNormalization", "InstanceNormalization"}
_PEAKS = (8.0, 64.0, 512.0, 4096.0, 1e-3)
_RELATIVE_OFFSET = 2**-7  # The distance of a constant's neighbors, which 16-bit floats resolve.


@dataclass(frozen=True)
class Domain:
    """The valid elements of an array like `sample`."""

    sample: np.ndarray
    low: float = -np.inf
    high: float = np.inf
    precision: np.dtype | None = None  # The source's dtype, if it is narrower.

    @classmethod
    def from_value(cls, value: ir.Value, sample: np.ndarray) -> Domain:
        precision = value.meta.get(SOURCE_DTYPE_KEY)
        if sample.dtype.kind != "f":
            limits = np.iinfo(sample.dtype)
            return cls(sample, limits.min if sample.min() < 0 else 0, limits.max)
        while node := get_producer(value, *DATA_MOVEMENT_OPS):
            value = get_input(node, 0)
        if get_producer(value, *_BOUNDED_OPS):
            return cls(sample, sample.min(), sample.max(), precision)
        is_signed = (
            value.producer() is None or get_producer(value, *_SIGNED_OPS) or sample.min() < 0
        )
        return cls(sample, -np.inf if is_signed else 0, np.inf, precision)

    def convert_array(self, x: np.ndarray) -> np.ndarray:
        x = np.clip(x, self.low, self.high).astype(self.precision or self.sample.dtype)
        return np.asarray(x, self.sample.dtype)

    def draw_uniform(self, rng: Generator, low: float, high: float) -> np.ndarray:
        if self.sample.dtype.kind != "f":  # Other integers may be invalid indices.
            return self.sample
        unit = rng.random(self.sample.shape, np.float32)
        return self.convert_array(low + (high - low) * unit)

    def insert_constants(
        self, rng: Generator, constants: Sequence[float], has_neighbors: bool = True
    ) -> np.ndarray:
        """Set whole steps to `constants`, like padding, and single elements to their neighbors."""
        x = self.sample.astype("float64")
        steps = x.reshape(int(np.prod(x.shape[:2])), -1)
        if has_neighbors and x.size > 1:
            neighbors = [n for constant in constants for n in self.list_neighbors(constant)]
            indices = rng.choice(x.size, min(2 * len(neighbors), x.size // 2), replace=False)
            x.flat[indices] = np.resize(neighbors, len(indices))
        length = x.shape[1] if x.ndim > 1 else x.size
        # The first sample ends in padding. In the others, random steps are set.
        is_set = rng.random(len(steps)) < 0.3
        is_set[:length] = np.arange(length) >= length - max(length // 3, 1)
        is_set[1 % length :: length] &= length < 3
        steps[is_set] = np.resize(constants, (is_set.sum(), 1))
        return self.convert_array(steps.reshape(x.shape))

    def list_neighbors(self, constant: float) -> list[float]:
        is_float = self.sample.dtype.kind == "f"
        offset = _RELATIVE_OFFSET * (abs(constant) or 1) if is_float else 1
        return [constant - offset, constant + offset]


def iterate_boundary_arrays(
    domains: Sequence[Domain], constants: Sequence[float], rng: Generator
) -> Iterator[tuple[list[np.ndarray], bool]]:
    """Yield an array for each domain, and whether they have steps of zeros. Mild ones are first."""
    yield [domain.draw_uniform(rng, -_PEAKS[0], _PEAKS[0]) for domain in domains], False
    for constant in dict.fromkeys([0, *constants]):
        yield [domain.insert_constants(rng, [constant]) for domain in domains], constant == 0
    for peak in _PEAKS:
        for low, high in ((-peak, peak), (0, peak), (-peak, 0)):
            yield [domain.draw_uniform(rng, low, high) for domain in domains], False
    for constant in constants:
        fills = zip(*([constant, *d.list_neighbors(constant)] for d in domains), strict=True)
        for values in fills:
            pairs = zip(domains, values, strict=True)
            yield [d.convert_array(np.full(d.sample.shape, value)) for d, value in pairs], False
