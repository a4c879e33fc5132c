"""Activation functions."""

import math
from collections.abc import Callable

import numpy as np

from cnnx.reference.ops.arguments import preserve_dtype
from cnnx.reference.ops.elementwise import Clip
from cnnx.reference.ops.erf import Erf
from cnnx.reference.ops.reduction import ReduceMax, ReduceSum
from cnnx.reference.ops.registry import Array, op
from cnnx.reference.ops.shape import Flatten


@op()
def Relu(x: Array) -> Array:
    return Clip(x, 0)


@op()
@preserve_dtype
def LeakyRelu(x: Array, *, alpha: float = 0.01) -> Array:
    return PRelu(x, np.asarray(alpha, x.dtype))


@op(since=7)
def PRelu(x: Array, slope: Array) -> Array:
    y = Clip(x, max=0) * slope
    y += Relu(x)
    return y


@op()
@preserve_dtype
def ThresholdedRelu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@op()
@preserve_dtype
def Elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


@op()
@preserve_dtype
def Selu(
    x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Array:
    return gamma * Elu(x, alpha=alpha)


@op()
@preserve_dtype
def Celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.maximum(x, 0) + np.minimum(0, alpha * np.expm1(x / alpha))


@op()
@preserve_dtype
def Sigmoid(x: Array) -> Array:
    """y = 1 / (1 + exp(-x)), computed in place because allocation dominates the run time."""
    y = np.asarray(-x)
    np.exp(y, out=y)
    y += 1
    return np.divide(1, y, out=y)


@op()
@preserve_dtype
def HardSigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    y = np.asarray(alpha * x)
    y += beta
    return y.clip(0, 1, out=y)


@op()
@preserve_dtype
def HardSwish(x: Array) -> Array:
    y = HardSigmoid(x, alpha=1 / 6, beta=0.5)
    y *= x
    return y


@op()
@preserve_dtype
def Softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@op()
@preserve_dtype
def Softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@op()
@preserve_dtype
def Mish(x: Array) -> Array:
    return x * np.tanh(Softplus(x))


@op()
@preserve_dtype
def Gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + Erf(x * math.sqrt(0.5)))


@op()
@preserve_dtype
def Shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


@op(since=13)
def Softmax(x: Array, *, axis: int = -1) -> Array:
    weights = np.exp(x - ReduceMax(x, [axis]))
    return weights / ReduceSum(weights, [axis])


@op(since=13)
@preserve_dtype
def LogSoftmax(x: Array, *, axis: int = -1) -> Array:
    shifted = x - ReduceMax(x, [axis])
    # Subtract the maximum's term, exp(0) = 1, so that log1p is accurate for probabilities near 1.
    is_max = shifted == 0
    remainder = ReduceSum(np.exp(shifted) - is_max, [axis])
    return shifted - np.log1p(remainder + (is_max.sum(axis, x.dtype, keepdims=True) - 1))


@op(since=13)
def Hardmax(x: Array, *, axis: int = -1) -> Array:
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def _register_legacy_version(function: Callable[..., Array]) -> None:
    """Register the pre-13 version of `function`, which flattens all axes from `axis` onward."""

    @op(function.__name__)
    def apply_flattened(x: Array, *, axis: int = 1) -> Array:
        return function(Flatten(x, axis=axis)).reshape(x.shape)


for _function in (Softmax, LogSoftmax, Hardmax):
    _register_legacy_version(_function)


@op()
def Dropout(
    x: Array,
    ratio: Array | float | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
    num_outputs: int = 1,
) -> Array | tuple[Array, Array]:
    if training_mode and (ratio is None or ratio != 0):
        raise NotImplementedError("dropout in training mode is random")
    return x if num_outputs == 1 else (x, np.ones(x.shape, bool))
