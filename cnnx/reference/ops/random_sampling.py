"""Random ops. The specification fixes no generator, so only their distributions are comparable."""

from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.reference.ops.arguments import to_numpy_dtype
from cnnx.reference.ops.registry import Array, Ints, op


@op()
def RandomNormal(
    *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    return _create_generator(seed).normal(mean, scale, tuple(shape)).astype(to_numpy_dtype(dtype))


@op()
def RandomUniform(
    *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Array:
    draws = _create_generator(seed).uniform(low, high, tuple(shape)).astype(to_numpy_dtype(dtype))
    limit = np.nextafter(*np.array([high, low], draws.dtype))  # Rounding may reach `high`.
    return np.minimum(draws, limit)


@op()
def RandomNormalLike(x: Array, *, dtype: int | None = None, **attributes: Any) -> Array:
    return RandomNormal(shape=x.shape, dtype=dtype or ir.DataType.from_numpy(x.dtype), **attributes)


@op()
def RandomUniformLike(x: Array, *, dtype: int | None = None, **attributes: Any) -> Array:
    dtype = dtype or ir.DataType.from_numpy(x.dtype)
    return RandomUniform(shape=x.shape, dtype=dtype, **attributes)


def _create_generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))
