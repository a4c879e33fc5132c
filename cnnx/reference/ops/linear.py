"""Linear algebra."""

import numpy as np

from cnnx.reference.ops.arguments import preserve_dtype, upcast_half
from cnnx.reference.ops.registry import Array, op


@op()
@preserve_dtype
def MatMul(a: Array, b: Array) -> Array:
    b = upcast_half(b)
    if a.ndim > 2 and b.ndim == 2 and a.size:
        # Compute one large product; NumPy would compute a small product for each leading index.
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


@op()
@preserve_dtype
def Gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if b.ndim != 2:
        raise ValueError("B must be a matrix")
    y = MatMul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    if alpha != 1:
        y = alpha * y
    if c is None or beta == 0:
        return y
    return y + np.broadcast_to(c if beta == 1 else beta * c, y.shape)


@op()
@preserve_dtype
def Einsum(*inputs: Array, equation: str) -> Array:
    return np.einsum(equation.replace(" ", ""), *map(upcast_half, inputs), optimize=True)


@op()
@preserve_dtype
def Det(x: Array) -> Array:
    return np.linalg.det(x)
