"""Convolutions, pools, resizing, normalization, colors and detection."""

from functools import partial

import numpy as np
import tensorflow as tf

from tools.boundaries.arithmetic import bind_ops, call_op
from tools.boundaries.operands import Operand, ValueDomain
from tools.boundaries.table import CaseTable

CASES = CaseTable()
IMAGES, FINITE_IMAGES = Operand("n,H,W,4"), Operand("n,H,W,4", values=ValueDomain.FINITE)
VOLUMES = Operand("N,D,H,3,2", values=ValueDomain.FINITE)
STRIDES = [1, 2, 3, 1]


def create_weights(*shape):
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype("float32")


def convolve_transposed(padding, x):
    size = tf.shape(x)[1:3] * 2 + (padding == "VALID")
    shape = tf.concat([tf.shape(x)[:1], size, [2]], 0)
    kernel, strides = create_weights(3, 3, 2, 4), [1, 2, 2, 1]
    return [
        call_op("Conv2DBackpropInput", shape, kernel, x, strides, padding),
        call_op("DepthwiseConv2dNativeBackpropInput", shape, kernel[..., :2], x, strides, padding),
    ]


for padding in ("SAME", "VALID"):
    convolutions = {
        **bind_ops("Conv2D", create_weights(3, 2, 4, 16), STRIDES, padding),
        **bind_ops("DepthwiseConv2dNative", create_weights(3, 2, 4, 2), [1, 2, 2, 1], padding),
        **bind_ops("AvgPool", [1, 3, 2, 1], STRIDES, padding),
        **bind_ops("ExtractImagePatches", [1, 2, 3, 1], STRIDES, [1, 2, 1, 1], padding),
        "atrous": partial(
            tf.nn.atrous_conv2d, filters=create_weights(2, 2, 4, 2), rate=3, padding=padding
        ),
        "transposed": partial(convolve_transposed, padding),
    }
    CASES.add([IMAGES], {f"{name}_{padding}": f for name, f in convolutions.items()})
    # TensorFlow's maximum of a window with a NaN depends on its kernel and on the position.
    pools = {
        **bind_ops("MaxPool MaxPoolV2", [1, 3, 2, 1], STRIDES, padding),
        **bind_ops("MaxPoolWithArgmax", [1, 3, 3, 1], [1, 2, 2, 1], padding),
        **bind_ops("Dilation2D", create_weights(2, 3, 4), STRIDES, [1, 2, 1, 1], padding),
    }
    CASES.add([FINITE_IMAGES], {f"{name}_{padding}": f for name, f in pools.items()})
    windows = {
        **bind_ops("Conv3D", create_weights(2, 2, 2, 2, 3), [1, 2, 1, 1, 1], padding),
        **bind_ops("MaxPool3D AvgPool3D", [1, 2, 3, 1, 1], [1, 2, 1, 1, 1], padding),
        **bind_ops("ExtractVolumePatches", [1, 2, 3, 2, 1], [1, 2, 1, 3, 1], padding),
    }
    CASES.add([VOLUMES], {f"{name}_{padding}": f for name, f in windows.items()})
CASES.add(
    [VOLUMES],
    {
        "Conv3DBackpropInputV2": lambda x: tf.nn.conv3d_transpose(
            x, create_weights(2, 2, 2, 2, 2), tf.shape(x) * [1, 2, 2, 2, 1], 2
        )
    },
)


def normalize_batch(op_type, is_training, x):
    statistics = np.abs(create_weights(4, 4)) + 0.5
    return call_op(op_type, x, *statistics, is_training=is_training)[0]


CASES.add(
    [IMAGES],
    {
        "global_pools": lambda x: [
            reduce(tf.nn.conv2d(x, create_weights(1, 1, 4, 16), 1, "SAME"), (1, 2))
            for reduce in (tf.reduce_mean, tf.reduce_max)
        ],
        **bind_ops("DepthToSpace", 2),
        "SpaceToDepth": lambda x: tf.nn.space_to_depth(tf.tile(x, [1, 2, 2, 1]), 2),
        "SpaceToBatchND": lambda x: tf.space_to_batch(
            x, [2, 1], [[get_height_parity(x), 0], [0, 1]]
        ),
        "BatchToSpaceND": lambda x: tf.batch_to_space(
            tf.tile(x, [2, 1, 1, 1]), [2, 1], [[1, 0], [0, 0]]
        ),
        **{
            f"FusedBatchNorm{version}": partial(normalize_batch, f"FusedBatchNorm{version}", False)
            for version in ("", "V2", "V3")
        },
        **bind_ops("AdjustContrastv2", 1.7),
    },
)


def get_height_parity(x):
    return tf.shape(x)[1] % 2


CASES.add(
    [FINITE_IMAGES],
    {
        "batch_statistics": partial(normalize_batch, "FusedBatchNormV3", True),
        **bind_ops("LRN", 1, 2.0, 0.5, 0.6),
        "per_channel_quantization": lambda x: call_op(
            "FakeQuantWithMinMaxVarsPerChannel", x, [-1.0, -2, 0, -1], [1.0, 2, 3, 0.5]
        ),
    },
)


def resize_to_sizes(resize, x):
    sizes = [(1, 1), (7, 3), tf.shape(x)[1:3], tf.shape(x)[1:3] * 2, tf.shape(x)[1:3] // 2 + 1]
    return [resize(x, tf.convert_to_tensor(size)) for size in sizes]


RESIZES = {
    **{
        f"{op_type}_{flag}": partial(call_op, op_type, **{flag: True} if flag != "legacy" else {})
        for op_type in ("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic", "ResizeArea")
        for flag in ("legacy", "align_corners", "half_pixel_centers")[: 3 - ("Area" in op_type)]
    },
    "antialiased": partial(tf.image.resize, antialias=True),
    "lanczos": partial(tf.image.resize, method="lanczos3"),
}
CASES.add(
    [Operand("N,H,W,2", values=ValueDomain.FINITE)],
    {name: partial(resize_to_sizes, resize) for name, resize in RESIZES.items()},
)


def warp_image(x, fill_mode, interpolation):
    arguments = x, [[1.7, 0.83, -2.13, -0.91, 2.3, -3.37, 0.013, 0.021]], [4, 5]
    options = {"interpolation": interpolation, "fill_mode": fill_mode}
    return [
        call_op("ImageProjectiveTransformV2", *arguments, **options),
        call_op("ImageProjectiveTransformV3", *arguments, 0.7, **options),
    ]


CASES.add(
    [FINITE_IMAGES],
    {
        f"warp_{mode}_{interpolation}": partial(
            warp_image, fill_mode=mode, interpolation=interpolation
        )
        for mode in ("REFLECT", "WRAP", "NEAREST", "CONSTANT")
        for interpolation in ("NEAREST", "BILINEAR")
    },
)
CASES.add(
    [Operand("N,H,W,2", values=ValueDomain.FINITE), Operand("k,4", values=ValueDomain.UNIT)],
    {
        f"CropAndResize_{method}": lambda x, boxes, method=method: tf.image.crop_and_resize(
            x, boxes * 1.25, tf.zeros(tf.shape(boxes)[:1], "int32"), (3, 1), method, 2.0
        )
        for method in ("bilinear", "nearest")
    },
)
CASES.add(
    [Operand("n,H,W,3", values=ValueDomain.UNIT)],
    bind_ops("RGBToHSV HSVToRGB") | bind_ops("AdjustHue", 0.3) | bind_ops("AdjustSaturation", 1.6),
)
CASES.add(
    [Operand("n,4", values=ValueDomain.UNIT), Operand("n", values=ValueDomain.DISTINCT)],
    {
        **bind_ops("NonMaxSuppressionV2", 3, 0.3),
        **bind_ops("NonMaxSuppressionV3", 3, 0.3, -0.5),
        **bind_ops("NonMaxSuppressionV4", 4, 0.3, -0.5, True),
        **bind_ops("NonMaxSuppressionV5", 4, 0.3, -0.5, 0.0),
    },
)
CASES.add(
    [Operand("N,K,1,4", values=ValueDomain.UNIT), Operand("N,K,2", values=ValueDomain.DISTINCT)],
    {
        **bind_ops("CombinedNonMaxSuppression", 2, 3, 0.3, -0.5),
        "padded_per_class": lambda boxes, scores: call_op(
            "CombinedNonMaxSuppression", boxes * 2, scores, 2, 9, 0.3, 0.5, True, False
        ),
    },
)
CASES.add(
    [Operand("T,N,3", values=ValueDomain.DISTINCT)],
    {
        "CTCGreedyDecoder": lambda x: call_op(
            "CTCGreedyDecoder", x, tf.fill(tf.shape(x)[1:2], tf.shape(x)[0]), True
        )[:3]
    },
)


def run_lstm_cell(x, state):
    weights = [create_weights(5, 8), *create_weights(3, 2), create_weights(8)]
    return call_op("LSTMBlockCell", x, state, -state, *weights, cell_clip=-1)


CASES.add(
    [Operand("N,3"), Operand("N,2", values=ValueDomain.FINITE)], {"LSTMBlockCell": run_lstm_cell}
)
