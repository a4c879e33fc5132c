"""Cases for TensorFlow ops and arguments that Keras layers do not use."""

import itertools
from functools import partial

import numpy as np
import tensorflow as tf

from tools.cases.builders import (
    IMAGE_SHAPE,
    SEQUENCE_SHAPE,
    VECTOR_SHAPE,
    VOLUME_SHAPE,
    ExportCaseTable,
    draw_integers,
    draw_normal,
    draw_pixels,
    draw_uniform,
)

CASES = ExportCaseTable()
DYNAMIC_IMAGE_SHAPE = (None, None, None, 4)
raw = tf.raw_ops


def resize_to_all_sizes(x, method, **options):
    """Resize `x` up, down, both ways, by an integer factor and to 1x1; sizes static or computed."""
    sizes = [(13, 19), (4, 3), (5, 11), (1, 1), tf.shape(x)[1:3] * 2, tf.shape(x)[1:3] * 2 // 3]
    return [method(x, size, **options) for size in sizes]


for size, shape in (("static", None), ("dynamic", DYNAMIC_IMAGE_SHAPE)):
    table = {
        f"resize_{method}_{size}" + "_antialias" * antialias: partial(
            resize_to_all_sizes, method=partial(tf.image.resize, method=method), antialias=antialias
        )
        for method in (
            "nearest",
            "bilinear",
            "bicubic",
            "area",
            "lanczos3",
            "lanczos5",
            "gaussian",
            "mitchellcubic",
        )
        for antialias in (False, True)[: 1 if method in ("nearest", "area") else 2]
    }
    for method, flag in itertools.product(
        ("nearest_neighbor", "bilinear", "bicubic", "area"), (False, True)
    ):
        function = getattr(tf.compat.v1.image, f"resize_{method}")
        table[f"resize_v1_{method}_{size}" + "_aligned" * flag] = partial(
            resize_to_all_sizes, method=function, align_corners=flag
        )
    windows = {
        "patches": lambda x, p: tf.image.extract_patches(
            x, [1, 2, 3, 1], [1, 3, 2, 1], [1, 2, 1, 1], p
        ),
        "dilation": lambda x, p: tf.nn.dilation2d(
            x, np.float32(np.arange(24).reshape(2, 3, 4) / 9), [1, 3, 1, 1], p, "NHWC", [1, 2, 2, 1]
        ),
        "max_pool": lambda x, p: tf.nn.max_pool2d(x, (2, 3), (4, 2), p),
        "average_pool": lambda x, p: tf.nn.avg_pool2d(x, (2, 3), (4, 2), p),
        "dilated_pool": lambda x, p: tf.nn.pool(x, (2, 2), "MAX", None, "VALID", dilations=(2, 3)),
        "argmax_pool": lambda x, p: tf.nn.max_pool_with_argmax(
            x, 3, 2, p, include_batch_in_index=True
        ),
        "atrous": lambda x, p: tf.nn.atrous_conv2d(
            x, np.float32(np.arange(32).reshape(2, 2, 4, 2)), 3, p
        ),
    }
    for name, function in windows.items():
        table[f"{name}_{size}"] = lambda x, f=function: [f(x, "SAME"), f(x, "VALID")]
    CASES.add_functions(lambda: draw_normal(*IMAGE_SHAPE), shape, **table)

CASES.add_functions(
    lambda: draw_normal(*IMAGE_SHAPE),
    explicit_pads=lambda x: tf.nn.conv2d(
        x, tf.ones((2, 2, 4, 1)), 2, [[0, 0], [3, 0], [1, 2], [0, 0]]
    ),
    computed_kernel=lambda x: tf.nn.depthwise_conv2d(x, x[0, :2, :3, :, None], [1] * 4, "SAME"),
    conv_extra_batch=lambda x: tf.nn.conv2d(tf.stack([x, -x], 1), tf.ones((2, 2, 4, 1)), 1, "SAME"),
    channel_pool=lambda x: tf.nn.max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"),
    lrn=lambda x: tf.nn.lrn(x, 1, 2.0, 0.5, 0.6),
    blocks=lambda x: tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2), 2),
    space_to_batch=lambda x: tf.space_to_batch(x, [2, 3], [[1, 0], [0, 1]]),
    batch_to_space=lambda x: tf.batch_to_space(tf.tile(x, [6, 1, 1, 1]), [2, 3], [[1, 0], [0, 2]]),
    standardise=tf.image.per_image_standardization,
    central_crop=lambda x: tf.image.central_crop(x, 0.6),
    resize_with_pad=lambda x: tf.image.resize_with_pad(x, 6, 11),
    crop_or_pad=lambda x: tf.image.resize_with_crop_or_pad(x, 6, 11),
    flips=lambda x: tf.image.rot90(tf.image.flip_up_down(x), 3),
    image_gradients=tf.image.image_gradients,
    contrast=lambda x: tf.image.adjust_contrast(x, 1.7),
    fake_quant=lambda x: [
        tf.quantization.fake_quant_with_min_max_args(x, -1.3, 2.0),
        tf.quantization.fake_quant_with_min_max_vars(x, -1.0, 0.7, 4, narrow_range=True),
        tf.quantization.fake_quant_with_min_max_vars_per_channel(
            x, [-1.0, -2, 0, -1], [1.0, 2, 3, 0.5]
        ),
    ],
)
CASES.add_functions(
    lambda: draw_uniform(9, 8, 3),
    hue=lambda x: tf.image.adjust_hue(x, 0.3),
    saturation=lambda x: tf.image.adjust_saturation(x, 1.6),
    colour_spaces=lambda x: [
        tf.image.rgb_to_yuv(x),
        tf.image.rgb_to_hsv(x),
        tf.image.hsv_to_rgb(x),
    ],
)
CASES.add_functions(
    lambda: draw_pixels(9, 8, 4, dtype="uint8"),
    uint8_images=lambda x: [
        tf.image.resize(x, (5, 11), "nearest"),
        tf.image.resize(x, (5, 11)),
        tf.nn.max_pool2d(x, 2, 2, "SAME"),
        tf.image.convert_image_dtype(x, tf.float32),
        tf.nn.depth_to_space(x, 2),
        tf.pad(x, [[0, 0]] + [[1, 2]] * 3),
    ],
)


def apply_integer_ops(a, b):
    b = tf.where(b == 0, tf.ones_like(b), b)
    return [
        a // b,
        a % b,
        a * b - a,
        tf.truncatediv(a, b),
        tf.maximum(a, b),
        a < b,
        tf.reduce_sum(a, 1),
        tf.reduce_max(a, 1),
        tf.argmin(a, 1),
        tf.cumsum(a, 1),
        tf.math.top_k(a, 2).values,
        tf.clip_by_value(a, 1, 3),
        tf.bitwise.bitwise_xor(a, b),
        tf.tensor_scatter_nd_add(a, [[0, 1], [0, 1]], b[0, :2]),
        tf.one_hot(tf.cast(a, "int32"), 3, dtype=a.dtype),
    ]


for dtype in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"):
    draw = partial(draw_integers, 6, low=0 if dtype[0] == "u" else -20, high=20, dtype=dtype)
    CASES.add_functions(
        lambda draw=draw: (draw(), draw()), **{f"arithmetic_{dtype}": apply_integer_ops}
    )


def shift_and_divide(x, y):
    shifted = tf.bitwise.left_shift(x, y), tf.bitwise.right_shift(x, y)
    return *shifted, x // tf.where(y == 0, tf.ones_like(y), tf.where(y + 1 == 0, y - 1, y))


def create_boundary_inputs(dtype):
    limits, shift_counts = np.iinfo(dtype), np.array([-3, 0, 1, 3, 7, 8, 31, 63, 100]).astype(dtype)
    values = np.array([limits.min, limits.min + 1, 0, 5, limits.max], dtype)
    return tuple(np.meshgrid(values, shift_counts))


for dtype in ("int8", "uint8", "int32", "int64"):
    CASES.add_functions(
        partial(create_boundary_inputs, dtype), **{f"whole_range_{dtype}": shift_and_divide}
    )

_UNARY = (
    tf.acos,
    tf.asinh,
    tf.atan,
    tf.cos,
    tf.cosh,
    tf.tan,
    tf.math.erf,
    tf.nn.elu,
    tf.nn.selu,
    tf.nn.softplus,
    tf.nn.softsign,
    tf.nn.relu6,
    tf.nn.leaky_relu,
    tf.nn.softmax,
    tf.round,
    tf.math.ceil,
    tf.math.is_inf,
    tf.math.is_nan,
    tf.math.expm1,
    tf.math.log1p,
    tf.sign,
    tf.sigmoid,
    tf.sin,
    tf.reduce_prod,
    tf.reduce_min,
    tf.math.reduce_euclidean_norm,
    tf.argmax,
    tf.cumsum,
    tf.math.cumprod,
    tf.sort,
)
CASES.add_functions(
    lambda: draw_uniform(*VECTOR_SHAPE, dtype="float64"),
    float64_ops=lambda x: [f(x) for f in _UNARY] + [x % 0.3, x**x, tf.where(x > 0.5, x, 0)],
)
CASES.add_functions(
    lambda: draw_uniform(*VECTOR_SHAPE, dtype="float16"), float16_io=lambda x: tf.nn.softmax(x * x)
)
CASES.add_functions(
    lambda: draw_integers(*SEQUENCE_SHAPE, high=2, dtype="bool"),
    booleans=lambda x: [
        tf.where(x, x[:, ::-1], ~x),
        tf.reduce_any(x, 1),
        tf.pad(x, [[0, 0], [1, 2], [0, 0]]),
        x == x[:, :1],
        tf.tile(x, [1, 1, 2]),
        tf.transpose(x),
        tf.where(x),
        tf.pad(x, [[0, 0], [1, 2], [0, 0]], "REFLECT"),
    ],
)
CASES.add_functions(
    lambda: np.float32([[1e-7, -1e-4, 0.2, 0.3, -0.9, 3.0, 5.0]]),
    relative_precision=lambda x: [tf.math.expm1(x) / x, tf.math.log1p(x) / x],
    erfc_tail=lambda x: tf.math.log(tf.math.erfc(x)),
)


def reduce_segments(x):
    x, ids = tf.transpose(x, [1, 0, 2]), tf.constant([0, 0, 1, 1, 1, 3, 3, 4, 4])
    reductions = (
        tf.math.segment_sum,
        tf.math.segment_mean,
        tf.math.segment_max,
        tf.math.segment_min,
        tf.math.segment_prod,
    )
    sparse = (tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n)
    return [reduction(x, ids) for reduction in reductions] + [
        reduction(x, ids[::-1], ids, 6) for reduction in sparse
    ]


def reduce_unsorted_segments(x):
    reductions = (
        tf.math.unsorted_segment_sum,
        tf.math.unsorted_segment_mean,
        tf.math.unsorted_segment_max,
        tf.math.unsorted_segment_min,
        tf.math.unsorted_segment_prod,
    )
    # Empty segments contain the dtype's extreme values, which would dominate the tolerance.
    return [
        tf.clip_by_value(reduction(x, tf.argmax(x, -1) - 1, 4), -99, 99) for reduction in reductions
    ]


def partition_and_stitch(x):
    flat = tf.reshape(x, [-1])
    part = tf.cast(flat > 0, tf.int32)
    low, high = tf.dynamic_partition(flat, part, 2)
    return tf.dynamic_stitch(
        tf.dynamic_partition(tf.range(tf.size(flat)), part, 2), [-low, 2 * high]
    )


def extract_boxes(x):
    return tf.concat([x[0, :, :2], x[0, :, :2] + 2], 1), tf.sigmoid(x[0, :, 3])


CASES.add_functions(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    select_rows=lambda x: tf.compat.v1.where(x[:, 0, 0] > 0, x, -x),
    select_nan=lambda x: [
        tf.where(x > 0, tf.math.log(x), x),
        tf.math.xlogy(tf.nn.relu(x), x),
        tf.math.xlog1py(tf.nn.relu(x), x),
    ],
    float_floor_div=lambda x: [x // -0.7, x % -0.7],
    scatters=lambda x: [
        f(x, [[0, 1], [0, 1], [0, 3]], x[0, :3])
        for f in (
            tf.tensor_scatter_nd_add,
            tf.tensor_scatter_nd_sub,
            tf.tensor_scatter_nd_max,
            tf.tensor_scatter_nd_min,
        )
    ],
    slices=lambda x: [
        x[..., None, -1],
        x[None, :, -20:20:2],
        x[:, -20::-1],
        x[:, 20:-20:-3],
        x[:, 3:1],
        x[:, tf.shape(x)[0]],
    ],
    computed_stride=lambda x: x[:, :: tf.shape(x)[0]],
    gathers=lambda x: [
        tf.gather(x, tf.argmax(x, 1), axis=1, batch_dims=1),
        tf.gather(x, tf.argmax(x, 2), axis=2, batch_dims=1),
        tf.gather_nd(x, tf.argmax(x, 1)[..., None], batch_dims=1),
    ],
    splits=lambda x: [*tf.split(x, [2, -1, 3], 1), *tf.split(x, 1, 2), *tf.unstack(x, axis=-1)],
    boolean_mask=lambda x: [tf.boolean_mask(x, x[..., 0] > 0), tf.boolean_mask(x, x[..., 0] > 9)],
    empty=lambda x: [
        tf.reshape(x[:, :0], [tf.shape(x)[0], 0]),
        tf.reduce_sum(x[:, :0], 1),
        tf.concat([x[:, :0], x], 1),
    ],
    repeats=lambda x: [tf.repeat(x, [1, 0, 2, 3], 2), tf.repeat(x, 3, 0)],
    rolls=lambda x: [tf.roll(x, [-2, 7], [1, -1]), tf.roll(x, tf.shape(x)[0], 1)],
    reverse_sequence=lambda x: tf.reverse_sequence(x, tf.argmax(x[..., 0], 1), 1, 0),
    reverse_sequence_inner=lambda x: tf.reverse_sequence(x, tf.constant([1, 9, 0, 4]), 1, 2),
    sequence_mask=lambda x: tf.sequence_mask(tf.argmax(x, 1)),
    one_hot=lambda x: tf.one_hot(tf.argmax(x, 2) - 1, 2, 3.0, -1.0, axis=1),
    running=lambda x: [f(x, 1, exclusive=True, reverse=True) for f in (tf.cumsum, tf.math.cumprod)],
    bands=lambda x: [tf.linalg.band_part(x, *band) for band in ((0, -1), (-1, 0), (1, 2), (0, 0))],
    diagonals=lambda x: [
        tf.linalg.diag(x),
        tf.linalg.diag_part(x),
        tf.linalg.diag_part(x, k=-7),
        tf.linalg.set_diag(x, x[:, 0]),
    ],
    einsums=lambda x: [
        tf.einsum("...i,...i->...", x, x),
        tf.einsum("bij,bik,bil->bl", x, x, x),
        tf.einsum("bii->bi", x[:, :4]),
    ],
    unique=lambda x: tf.unique_with_counts(tf.argmax(x[0], 1)),
    bincount=lambda x: [
        tf.math.bincount(tf.argmax(x, 1, tf.int32)),
        tf.math.bincount(tf.argmax(x, 1, tf.int32), x[:, 0], maxlength=5, axis=-1),
    ],
    invert_permutation=lambda x: tf.math.invert_permutation(tf.argsort(x[0, :, 0])),
    cross_entropy=lambda x: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(-x), x),
    searchsorted=lambda x: [
        tf.searchsorted(tf.sort(x), x[..., ::-1], side) for side in ("left", "right")
    ],
    segments=reduce_segments,
    unsorted_segments=reduce_unsorted_segments,
    partition_and_stitch=partition_and_stitch,
    nms=lambda x: tf.image.non_max_suppression(*extract_boxes(x), 5, 0.2, 0.3),
    nms_scores=lambda x: tf.image.non_max_suppression_with_scores(*extract_boxes(x), 5, 0.2, 0.3),
    nms_padded=lambda x: raw.NonMaxSuppressionV4(
        **dict(zip(("boxes", "scores"), extract_boxes(x), strict=True)),
        max_output_size=8,
        iou_threshold=0.2,
        score_threshold=0.3,
        pad_to_max_output_size=True,
    ),
    nms_soft=lambda x: tf.image.non_max_suppression_with_scores(
        *extract_boxes(x), 5, 0.2, 0.3, 0.5
    ),
    crop_nearest=lambda x: tf.image.crop_and_resize(
        x[..., None], tf.sigmoid(x[0]) * 1.2, [0] * 9, (3, 1), "nearest", 2.0
    ),
    ctc_greedy=lambda x: tf.sparse.to_dense(
        tf.nn.ctc_greedy_decoder(tf.transpose(x, [1, 0, 2]), tf.fill(tf.shape(x)[:1], 8))[0][0], -1
    ),
    gamma_noise=lambda x: x + tf.random.gamma(tf.shape(x), 2.0),
    fixed_seed=lambda x: x + tf.random.stateless_normal(tf.shape(x), [1, 2]),
    assertions=lambda x: tf.debugging.check_numerics(tf.ensure_shape(x, [None, 9, 4]), ""),
)


def split_complex(z):
    return [tf.math.real(z), tf.math.imag(z)]


def apply_to_spectrum(function):
    return lambda x: [
        part for z in tf.nest.flatten(function(tf.signal.rfft(x))) for part in split_complex(z)
    ]


def compute_mfcc(x):
    weights = tf.signal.linear_to_mel_weight_matrix(6, 17, 8000)
    power = tf.abs(tf.signal.stft(x, 24, 10, pad_end=True))
    return tf.signal.mfccs_from_log_mel_spectrograms(
        tf.math.log(tf.tensordot(power, weights, 1) + 1e-3)
    )


CASES.add_functions(
    lambda: draw_normal(4, 10),
    complex_moves=apply_to_spectrum(
        lambda z: [
            tf.reshape(z, [-1, 3]),
            tf.transpose(z, [2, 0, 1]),
            tf.concat([z, z], -1),
            tf.stack([z, z], -1),
            tf.squeeze(tf.expand_dims(z, -1), -1),
            z[..., ::-2],
            tf.pad(z, [[0, 0], [1, 0], [0, 2]]),
            tf.gather(z, [1, 0], axis=-1),
            tf.split(z, 2, -1),
            tf.tile(z, [1, 1, 2]),
            tf.signal.fftshift(z, -1),
            tf.reverse(z, [-1]),
            tf.unstack(z, axis=-2),
            tf.where(tf.abs(z) > 2, z, tf.zeros_like(z)),
        ]
    ),
    complex_arithmetic=apply_to_spectrum(
        lambda z: [
            z * z[:, :1],
            z / (z[:, ::-1] + 9j),
            -z - tf.math.conj(z),
            tf.exp(z / 9),
            tf.square(z),
            tf.reduce_mean(z, -1),
            tf.matmul(z, z, adjoint_b=True),
        ]
    ),
    complex_transforms=apply_to_spectrum(lambda z: [tf.signal.fft(z), tf.signal.ifft2d(z)]),
    real_transforms=lambda x: [
        tf.signal.irfft(tf.signal.rfft(x, [15]), [7]),
        tf.signal.irfft2d(tf.signal.rfft2d(x)),
        tf.math.angle(tf.signal.rfft(x))[..., 1:-1],
    ],
    cosine_transforms=lambda x: [tf.signal.dct(x, norm="ortho"), tf.signal.idct(x)],
    complex_output=tf.signal.rfft,
)
CASES.add_functions(
    lambda: draw_normal(100),
    (None, None),
    mfcc=compute_mfcc,
    stft_round_trip=lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 16, 6), 16, 6),
    transform_of_dynamic_length=lambda x: tf.abs(tf.signal.rfft(x)),
)


def concat_in_loop(x):
    y = x
    for _ in tf.range(tf.shape(x)[0]):
        tf.autograph.experimental.set_loop_options(
            shape_invariants=[(y, tf.TensorShape([None, None, 4]))]
        )
        y = tf.concat([y, x], 1)
    return y


def append_in_loop(x):
    items = tf.TensorArray(x.dtype, 0, dynamic_size=True)
    for step in tf.range(9):
        if step % 3 != 1:
            items = items.write(items.size(), x[:, step])
    return items.stack(), items.concat()


def sum_in_nested_loops(x):
    total = tf.zeros_like(x[:, 0])
    for i in tf.range(tf.shape(x)[0] - 1):
        for j in tf.range(4):
            if j > i + 1:
                break
            total += x[:, i + j]
    return total


def access_tensor_array(x):
    items = tf.TensorArray(x.dtype, 9, clear_after_read=False).unstack(tf.transpose(x, [1, 0, 2]))
    items = items.write(2, items.read(3)).scatter([5, 0], items.gather([1, 4]))
    return items.stack()


CASES.add_functions(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    cond_shapes=lambda x: tf.cond(
        tf.shape(x)[0] > 1, lambda: (x, 1.0), lambda: (x[:, :2] * 2, 3.0)
    ),
    cond_conv=lambda x: tf.cond(
        tf.shape(x)[0] > 1, lambda: tf.nn.conv1d(x, tf.ones((3, 4, 4)), 1, "SAME"), lambda: x
    ),
    switch_case=lambda x: tf.switch_case(tf.shape(x)[0], [lambda: x, lambda: -x], lambda: x * x),
    bounded_loop=lambda x: tf.while_loop(
        lambda y: True, lambda y: [y * x], [x], maximum_iterations=3
    ),
    map_fn=lambda x: tf.map_fn(
        lambda y: (y[0], tf.argmax(y)), x, fn_output_signature=(tf.float32, tf.int64)
    ),
    map_fn_nested=lambda x: tf.map_fn(lambda y: tf.map_fn(tf.sort, y), x),
    map_fn_over_nothing=lambda x: tf.map_fn(tf.tanh, x[1:]),
    scans=lambda x: [tf.scan(tf.add, x, reverse=True), tf.foldl(tf.multiply, x)],
    growing_loop=concat_in_loop,
    appending_loop=append_in_loop,
    nested_loops=sum_in_nested_loops,
    array_access=access_tensor_array,
)


def warp_images(x, interpolation):
    """Warp `x` with a shared matrix, per-sample matrices, and one that maps a column to inf."""
    shared = np.float32([[1.7, 0.83, -9.13, -0.91, 2.3, -3.37, 0.013, 0.021]])
    per_sample = shared * (1 + x[:, 0, :, 0] / 4)
    singular = np.float32([[1, 0, 0.3, 0, 1, 0.1, -0.25, 0]])
    return [
        raw.ImageProjectiveTransformV3(
            images=x,
            transforms=matrices,
            output_shape=[11, 13],
            fill_value=0.7,
            interpolation=interpolation,
            fill_mode=mode,
        )
        for matrices, mode in zip(
            (shared, per_sample, shared, per_sample, singular),
            ("REFLECT", "WRAP", "NEAREST", "CONSTANT", "CONSTANT"),
            strict=True,
        )
    ]


CASES.add_functions(
    lambda: draw_normal(*IMAGE_SHAPE),
    (None, None, 8, 4),
    **{
        f"warp_{method.lower()}": partial(warp_images, interpolation=method)
        for method in ("NEAREST", "BILINEAR")
    },
)
CASES.add_functions(lambda: draw_normal(*VECTOR_SHAPE, dtype="float64"), float64_swish=tf.nn.silu)
CASES.add_functions(
    lambda: draw_normal(*VOLUME_SHAPE),
    volume_patches=lambda x: tf.extract_volume_patches(x, [1, 2, 3, 2, 1], [1, 2, 1, 3, 1], "SAME"),
)
CASES.add_functions(
    lambda: draw_integers(*IMAGE_SHAPE, low=-99),
    dilation_int32=lambda x: tf.nn.dilation2d(x, x[0, :2, :3], [1] * 4, "SAME", "NHWC", [1] * 4),
    scatter_bool=lambda x: tf.scatter_nd([[1], [1], [2]], x[0, :3] > -50, [4, 8, 4]),
    l2_loss=lambda x: tf.nn.l2_loss(tf.cast(x, "float32")),
    quantised_dtype=lambda x: tf.quantization.dequantize(
        tf.quantization.quantize(tf.cast(x, "float32"), -99, 5, tf.quint8)[0], -99, 5
    ),
)
CASES.add_functions(
    lambda: draw_normal(64, 64, dtype="float64"),
    largest_inverse=tf.linalg.inv,
    oversized_inverse=lambda x: tf.linalg.inv(tf.tile(x, [1, 2, 2])),
)
CASES.add_functions(lambda: (draw_normal(7, 3), draw_normal(7, 2)), least_squares=tf.linalg.lstsq)
CASES.add_functions(
    lambda: draw_integers(6, high=3),
    ragged_embedding_mean=lambda x: tf.reduce_mean(
        tf.gather(tf.eye(3), tf.ragged.boolean_mask(x, tf.sequence_mask(x[:, 0] + 1, 6))), 1
    ),
    ragged_from_lengths=lambda x: tf.RaggedTensor.from_tensor(x, x[:, 0]).to_tensor(
        shape=[None, 6]
    ),
    ragged_stack=lambda x: tf.ragged.stack([x, tf.ragged.range(x[:, 0])], 1).to_tensor(),
    ragged_tile=lambda x: tf.tile(tf.ragged.range(x[:, 0]), [2, 2]).to_tensor(),
    ragged_broadcast=lambda x: (tf.ragged.range(x[:, 0]) + x[:, :1]).to_tensor(),
)
CASES.expected_errors |= {
    "oversized_inverse": "a static size from 1 to 64",
    "quantised_dtype": "QuantizeV2",
    "complex_output": "must be real numbers",
    "computed_stride": "its strides must be constant",
    "fixed_seed": "its seed is fixed",
    "gamma_noise": "only normal, uniform and categorical",
    "nms_soft": "soft_nms_sigma must be 0",
    "transform_of_dynamic_length": "its length must be constant",
}
