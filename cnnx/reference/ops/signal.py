"""Fourier transforms. The last axis has size 1 for real values and 2 for complex values.

The window ops have no kernel here and run from their ONNX function bodies.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cnnx.reference.ops.arguments import preserve_dtype, to_numpy_dtype
from cnnx.reference.ops.registry import Array, op


@op(since=20)
@preserve_dtype
def DFT(
    x: Array,
    dft_length: Array | None = None,
    axis: Array | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    fft_axis = (-2 if axis is None else np.asarray(axis).item()) % x.ndim
    length = None if dft_length is None else dft_length.item()
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    if inverse and onesided:
        return np.fft.irfft(signal, length, fft_axis)[..., None]
    transform = np.fft.ifft if inverse else np.fft.rfft if onesided else np.fft.fft
    spectrum = transform(signal, length, fft_axis)
    return np.stack([spectrum.real, spectrum.imag], -1)


@op("DFT", since=17)
def DFT17(
    x: Array, dft_length: Array | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    return DFT(x, dft_length, axis, inverse=inverse, onesided=onesided)


@op()
@preserve_dtype
def STFT(
    signal: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    # PyTorch exports a real signal without its last axis.
    signal = np.atleast_3d(signal)
    if window is None:
        length = signal.shape[1] if frame_length is None else frame_length.item()
        window = np.ones(length, signal.dtype)
    frames = sliding_window_view(signal, len(window), axis=1)[:, :: frame_step.item()]
    return DFT((frames * window).swapaxes(-1, -2), onesided=onesided)


@op()
def MelWeightMatrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    *,
    output_datatype: int = 1,
) -> Array:
    """Return triangular filters with mel-spaced corners, rounded down to integer DFT bins."""
    low, high = 2595 * np.log10(1 + np.array([lower_edge_hertz, upper_edge_hertz], float) / 700)
    mels = np.linspace(low.item(), high.item(), num_mel_bins.item() + 2, endpoint=False)
    corners = (dft_length.item() + 1) * 700 * (10 ** (mels / 2595) - 1) // sample_rate.item()
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(dft_length.item() // 2 + 1)[:, None]
    width = np.where(bins < peak, peak - left, right - peak)
    weights = np.maximum(1 - np.abs(bins - peak) / np.maximum(width, 1), 0)
    return weights.astype(to_numpy_dtype(output_datatype))
