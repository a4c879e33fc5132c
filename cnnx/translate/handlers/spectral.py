"""Handlers for FFTs and complex parts. A complex tensor is real, with a last axis of size 2."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.shape_inference import refine_shape
from cnnx.translate.dtype_mapping import COMPLEX_AWARE_OPS
from cnnx.translate.handlers.complex_numbers import join_complex, split_complex
from cnnx.translate.handlers.elementwise import translate_atan2
from cnnx.translate.handlers.shapes import emit_dim, pad_axis_end
from cnnx.translate.registry import TfNode, register_handler, require_constant, require_dims

_PARTS = ("Real", "Imag", "ComplexAbs", "Angle", "Conj")
_TRANSFORMS = {"FFT": 1, "FFT2D": 2, "FFT3D": 3}
_FORWARD_REAL = ["R" + name for name in _TRANSFORMS]
_INVERSE = ["I" + name for name in _TRANSFORMS]
_INVERSE_REAL = ["IR" + name for name in _TRANSFORMS]
COMPLEX_AWARE_OPS.update(["Complex"], _PARTS, _TRANSFORMS, _FORWARD_REAL, _INVERSE, _INVERSE_REAL)
# Up to this length, which covers audio frames, MatMul is faster and more accurate than DFT.
_MAX_MATMUL_LENGTH = 2048


@register_handler("Complex")
def translate_complex(op: Builder, node: TfNode, real: ir.Value, imaginary: ir.Value) -> ir.Value:
    shape = op.Shape(op.Add(real, imaginary))
    return join_complex(op, op.Expand(real, shape), op.Expand(imaginary, shape))


@register_handler(*_PARTS)
def translate_complex_unary(op: Builder, node: TfNode, z: ir.Value) -> ir.Value:
    if node.type == "Conj":
        return op.Mul(z, [1, -1])
    real, imaginary = split_complex(op, z)
    if node.type == "ComplexAbs":
        return _compute_hypotenuse(op, op.Abs(real), op.Abs(imaginary))
    if node.type == "Angle":
        return translate_atan2(op, node, imaginary, real)
    return real if node.type == "Real" else imaginary


def _compute_hypotenuse(op: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Return sqrt(a**2 + b**2) for non-negative `a` and `b`, without overflow or underflow."""
    assert a.dtype is not None
    limits = np.finfo(a.dtype.numpy())
    larger = op.Max(a, b)
    ratio = op.Div(op.Min(a, b), op.Clip(larger, limits.tiny, limits.max))
    return op.Mul(larger, op.Sqrt(op.Add(op.Mul(ratio, ratio), 1)))


def _emit_dft(op: Builder, z: ir.Value, axes: list[int], inverse: bool) -> ir.Value:
    z = op.Unsqueeze(z, [0])  # DFT requires a batch axis.
    for axis in axes:
        z = op.DFT(z, axis=axis + 1, inverse=inverse)
    return op.Squeeze(z, [0])


def _fit_axes(op: Builder, x: ir.Value, axes: list[int], lengths: list[int]) -> ir.Value:
    """Truncate or zero-pad `axes` of `x` to `lengths`."""
    for axis, length in zip(axes, lengths, strict=True):
        if require_dims(x)[axis] != length:
            shape = (*require_dims(x)[:axis], length, *require_dims(x)[axis + 1 :])
            x = op.Slice(x, [0], [length], [axis])
            x = pad_axis_end(op, x, axis, op.Sub(length, emit_dim(op, x, axis)))
            refine_shape(x, shape)
    return x


def _get_axes(node: TfNode, x: ir.Value, is_complex: bool) -> list[int]:
    rank = len(require_dims(x)) - is_complex
    return list(range(rank - _TRANSFORMS[node.type.lstrip("IR")], rank))


def _build_dft_matrix(length: int) -> np.ndarray:
    """Return the (real, imaginary) DFT coefficients of the `length // 2 + 1` unique frequencies."""
    turns = np.outer(np.arange(length), np.arange(length // 2 + 1)) % length / length
    return np.stack([np.cos(2 * np.pi * turns), -np.sin(2 * np.pi * turns)], -1).round(15)


@register_handler(*_TRANSFORMS, *_INVERSE)
def translate_fft(op: Builder, node: TfNode, z: ir.Value) -> ir.Value:
    return _emit_dft(op, z, _get_axes(node, z, is_complex=True), inverse=node.type in _INVERSE)


@register_handler(*_FORWARD_REAL)
def translate_rfft(op: Builder, node: TfNode, x: ir.Value, length: ir.Value) -> ir.Value:
    lengths = require_constant(length, "length").tolist()
    axes = _get_axes(node, x, is_complex=False)
    x, last = _fit_axes(op, x, axes, lengths), lengths[-1]
    if last <= _MAX_MATMUL_LENGTH:
        z = op.MatMul(x, _build_dft_matrix(last).reshape(last, -1))
        z = op.Reshape(z, [0] * axes[-1] + [last // 2 + 1, 2])
    else:
        z = _emit_dft(op, op.Unsqueeze(x, [-1]), axes[-1:], inverse=False)
        z = op.Slice(z, [0], [last // 2 + 1], axes[-1:])
    return _emit_dft(op, z, axes[:-1], inverse=False)


@register_handler(*_INVERSE_REAL)
def translate_irfft(op: Builder, node: TfNode, z: ir.Value, length: ir.Value) -> ir.Value:
    lengths, axes = require_constant(length, "length").tolist(), _get_axes(node, z, is_complex=True)
    last = lengths[-1]
    z = _fit_axes(op, z, axes, [*lengths[:-1], last // 2 + 1])
    z = _emit_dft(op, z, axes[:-1], inverse=True)
    # Each frequency also represents its conjugate, except for the DC and Nyquist terms.
    counts = np.where(2 * np.arange(last // 2 + 1) % last == 0, 1, 2)[:, None]
    z = op.Mul(z, counts)
    if last <= _MAX_MATMUL_LENGTH:
        flat = op.Reshape(z, [0] * axes[-1] + [2 * len(counts)])
        return op.MatMul(flat, _build_dft_matrix(last).reshape(last, -1).T / last)
    signal = _emit_dft(op, _fit_axes(op, z, axes[-1:], [last]), axes[-1:], inverse=True)
    return op.Gather(signal, 0, axis=-1)
