"""Cases for `keras.ops`. Each case is named after the function that it calls."""

from functools import partial
from operator import attrgetter

import numpy as np
from keras import ops as K

from tools.cases.builders import (
    IMAGE_SHAPE,
    SEQUENCE_SHAPE,
    ExportCaseTable,
    draw_integers,
    draw_normal,
    draw_uniform,
)

CASES = ExportCaseTable()


def add_ops(draw_inputs, names, *arguments, **options):
    for name in names.split():
        function = partial(attrgetter(name)(K), **options)
        CASES.add_functions(draw_inputs, **{name: lambda *xs, f=function: f(*xs, *arguments)})


def draw_special_values():
    x = draw_normal(*SEQUENCE_SHAPE)
    x[:, 0], x[:, 1, 1] = [np.nan, np.inf, -np.inf, -0.0], np.nan
    return x


def draw_with_nan():
    return np.where(
        draw_uniform(*SEQUENCE_SHAPE) < 0.2, np.float32("nan"), draw_normal(*SEQUENCE_SHAPE)
    )


add_ops(
    lambda: 3 * draw_normal(*SEQUENCE_SHAPE),
    """abs angle arcsinh arctan argmax argsort cbrt ceil copy cos cosh count_nonzero deg2rad
    diagonal diff erf erfc exp exp2 expm1 flip floor i0 lgamma negative nonzero ones_like ptp
    ravel reciprocal rot90 round sign signbit sin sinc sinh size sort square tan tanh trace
    transpose tril triu trunc normalize rms_normalization layer_normalization trapezoid rfft
    unique""",
)
add_ops(
    lambda: draw_uniform(*SEQUENCE_SHAPE),
    "arccos arcsin arctanh erfinv log log10 log1p log2 rsqrt sqrt",
)
add_ops(lambda: 1 + draw_uniform(*SEQUENCE_SHAPE), "arccosh")
add_ops(draw_special_values, "isfinite isinf isnan isneginf isposinf nan_to_num")
add_ops(
    draw_with_nan,
    "nanargmax nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd nansum",
    axis=1,
)
add_ops(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    """argmin average cumprod cumsum expand_dims logsumexp max mean median min norm prod std sum
    unstack var""",
    axis=1,
)
add_ops(lambda: draw_integers(*SEQUENCE_SHAPE, high=2), "all any", axis=-1)
add_ops(lambda: draw_integers(*SEQUENCE_SHAPE), "bitwise_not logical_not")
add_ops(
    lambda: (3 * draw_normal(*SEQUENCE_SHAPE), draw_normal(*SEQUENCE_SHAPE)),
    """add append arctan2 copysign divide divide_no_nan floor_divide fmax fmin fmod heaviside hypot
    isclose logaddexp logaddexp2 maximum minimum mod multiply subtract vdot inner cdist""",
)
add_ops(
    lambda: (draw_integers(*SEQUENCE_SHAPE, high=20), draw_integers(*SEQUENCE_SHAPE, low=1)),
    """bitwise_and bitwise_or bitwise_xor equal greater greater_equal left_shift less
    less_equal logical_and logical_or logical_xor not_equal right_shift""",
)
add_ops(
    lambda: (draw_uniform(*SEQUENCE_SHAPE), draw_uniform(*SEQUENCE_SHAPE)),
    "binary_crossentropy categorical_crossentropy power",
)
add_ops(lambda: (draw_normal(3), draw_normal(3)), "cross outer")
add_ops(lambda: draw_normal(3, 3) + 4 * np.eye(3, dtype="float32"), "cholesky det inv qr svd")
add_ops(lambda: draw_normal(3, 3) + 4 * np.eye(3, dtype="float32"), "cholesky_inverse slogdet")
add_ops(lambda: (draw_normal(5, 5), draw_normal(5, 2)), "solve solve_triangular")
add_ops(lambda: draw_uniform(9, 8, 3), "image.hsv_to_rgb image.rgb_to_hsv image.rgb_to_grayscale")
add_ops(lambda: draw_uniform(9, 8, 3), "image.gaussian_blur image.sobel_edges")
add_ops(
    lambda: draw_normal(*IMAGE_SHAPE),
    "image.extract_patches image.resize max_pool average_pool",
    (3, 2),
)
add_ops(lambda: draw_normal(8, 6, 4), "depth_to_space space_to_depth top_k repeat roll", 2)
add_ops(lambda: draw_normal(*SEQUENCE_SHAPE), "array_split split", 3, 1)
add_ops(lambda: draw_normal(*SEQUENCE_SHAPE), "moveaxis swapaxes", 0, 2)
add_ops(lambda: draw_normal(*SEQUENCE_SHAPE), "quantile", 0.3, 1)
add_ops(lambda: draw_normal(*SEQUENCE_SHAPE), "moments", [1])
add_ops(lambda: draw_normal(*SEQUENCE_SHAPE), "clip", -0.5, 0.7)
add_ops(lambda: draw_normal(*SEQUENCE_SHAPE), "tile", (1, 2, 3))
add_ops(lambda: draw_normal(*SEQUENCE_SHAPE), "pad", ((0, 0), (3, 2), (1, 2)), "symmetric")
add_ops(lambda: draw_normal(*SEQUENCE_SHAPE), "digitize", np.float32([-1, 0, 1]))
add_ops(lambda: draw_normal(*SEQUENCE_SHAPE), "rearrange", "b t c -> (b c) t")
add_ops(lambda: 200 * draw_normal(*SEQUENCE_SHAPE), "saturate_cast", "uint8")
add_ops(lambda: draw_integers(6), "one_hot multi_hot", 5)
add_ops(lambda: draw_integers(6), "bincount", minlength=5)
add_ops(lambda: draw_normal(40), "extract_sequences", 8, 3)
add_ops(lambda: draw_normal(40), "stft", 8, 3, 16)

CASES.add_functions(
    lambda: (draw_normal(4, 8), draw_normal(4, 8)),
    fft=lambda a, b: K.fft((a, b)),
    fft2=lambda a, b: K.fft2((a, b)),
    ifft2=lambda a, b: K.ifft2((a, b)),
    irfft=lambda a, b: K.irfft((a, b)),
    istft=lambda a, b: K.istft((a, b), 14, 7, 14),
    concatenate=lambda a, b: K.concatenate([a, b], 1),
    stack=lambda a, b: K.stack([a, b], -1),
    einsum=lambda a, b: K.einsum("bij,bkj->bik", a, b),
    matmul=lambda a, b: K.matmul(a, K.swapaxes(b, 1, 2)),
    tensordot=lambda a, b: K.tensordot(a, b[0], [[2], [1]]),
    where=lambda a, b: K.where(a > b, a, 0),
    select=lambda a, b: K.select([a > 1, b > 0], [a, b], 2.0),
    take=lambda a, b: K.take(a, [0, -1], 2),
    take_along_axis=lambda a, b: K.take_along_axis(a, K.argsort(b), -1),
    slice=lambda a, b: K.slice(a, (0, 1, 2), (1, 2, 3)),
    slice_update=lambda a, b: K.slice_update(a, (0, 1, 2), b[:, :2, :3]),
    scatter_update=lambda a, b: K.scatter_update(a, [[0, 1], [0, 3]], b[0, :2]),
    searchsorted=lambda a, b: K.searchsorted(K.sort(a[0, 0]), b[0, 0]),
    segment_sum=lambda a, b: K.segment_sum(a[0], K.array([2, 0, 2, 0]), 4),
    segment_max=lambda a, b: K.segment_max(a[0], K.array([1, 0, 1, 0]), 2),
    diag=lambda a, b: K.diag(a[0, 0], 1),
    meshgrid=lambda a, b: K.meshgrid(a[0, 0], b[0, 1]),
    linspace=lambda a, b: K.linspace(a[0, 0, 0], b[0, 0, 0], 5),
    arange=lambda a, b: K.arange(K.shape(a)[0]),
    eye=lambda a, b: K.eye(K.shape(a)[0]),
    correlate=lambda a, b: K.correlate(a[0, 0], b[0, 0, :3]),
    histogram=lambda a, b: K.histogram(a[0, 0], 4, (-2, 2)),
    in_top_k=lambda a, b: K.in_top_k(K.argmax(a[:, 0], 1), b[:, 0], 4),
    sparse_categorical_crossentropy=lambda a, b: K.sparse_categorical_crossentropy(
        K.argmax(a, -1), b, True
    ),
    cond=lambda a, b: K.cond(K.shape(a)[0] > 1, lambda: a + b, lambda: a * b),
    switch=lambda a, b: K.switch(K.shape(a)[0] - 1, [K.add, K.subtract, K.multiply], a, b),
    fori_loop=lambda a, b: K.fori_loop(0, 3, lambda _, x: x * b, a),
    while_loop=lambda a, b: K.while_loop(lambda x: K.max(x) > 0.1, lambda x: (x / 2,), (a,)),
    map=lambda a, b: K.map(K.tanh, a),
    vectorized_map=lambda a, b: K.vectorized_map(K.tanh, a),
    scan=lambda a, b: K.scan(lambda c, x: (c + x, c * x), b[0, 0], a[0]),
    associative_scan=lambda a, b: K.associative_scan(K.add, a, axis=1),
)
CASES.add_functions(
    lambda: draw_normal(*IMAGE_SHAPE),
    **{
        "image.crop_images": lambda x: K.image.crop_images(x, 1, 2, 1, 0),
        "image.pad_images": lambda x: K.image.pad_images(x, 1, 2, 1, 0),
        "image.affine_transform": lambda x: K.image.affine_transform(
            x, np.float32([0.9, 0.2, 0.3, -0.1, 1.1, 0.6, 0, 0])
        ),
        "image.map_coordinates": lambda x: K.image.map_coordinates(
            x[0, ..., 0], 3 + 2 * x[0, :2], 1
        ),
    },
)
CASES.expected_errors |= {
    "erfinv": "Erfinv",
    "i0": "BesselI0",
    "lgamma": "Lgamma",
    "qr": "Qr",
    "svd": "Svd",
}
