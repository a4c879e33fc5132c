"""Test MediaPipe's operators and the less common builtin ones against LiteRT."""

import struct

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

import cnnx
from tests.helpers import run_onnxruntime
from tests.sources.model_files import to_tflite, write_file
from tests.sources.tflite.model_builder import run_litert

SAME, VALID = 1, 2


def assert_matches_litert(source, out, *arrays, uses_xnnpack=False):
    cnnx.export(source, out)
    expected = run_litert(source, *arrays, uses_xnnpack=uses_xnnpack)
    for actual, y in zip(run_onnxruntime(out, *arrays), expected, strict=True):
        np.testing.assert_allclose(actual, y, atol=1e-5, strict=True)


@pytest.mark.parametrize(("padding", "size"), [(SAME, (10, 12)), (VALID, (11, 13))])
def test_transpose_convolution_with_bias(builder, padding, size, tmp_path, out):
    inputs = [builder.add_input((1, 5, 4, 3)), *map(builder.add_weights, [(2, 3, 4, 3), (2,)])]
    options = struct.pack("<3i", padding, 3, 2)
    outputs = [builder.add_output((1, *size, 2))]
    builder.add_operator("Convolution2DTransposeBias", inputs, outputs, options)
    x = builder.rng.normal(size=(1, 5, 4, 3)).astype("float32")
    assert_matches_litert(builder.write_model(tmp_path), out, x, uses_xnnpack=True)


@pytest.mark.parametrize(
    ("window", "size", "padding"),
    [((2, 2), (6, 4), SAME), ((2, 3), (5, 8), SAME), ((2, 2), (5, 3), VALID)],
)
def test_unpooling_restores_argmax_positions(builder, window, size, padding, tmp_path, out):
    def write_model(unpooling_padding):
        builder.graph.operators[-1].customOptions[0] = unpooling_padding
        return builder.write_model(tmp_path)

    options = struct.pack("<10i", padding, *window[::-1] * 2, *[0] * 5)
    counts = -(-np.array(size) // window) if padding == SAME else np.array(size) // window
    maxima, indices, negated = (builder.add_tensor((1, *counts, 3)) for _ in range(3))
    inputs, outputs = (
        [builder.add_input((1, *size, 3))],
        [builder.add_output((1, *counts * window, 3))],
    )
    builder.add_operator("MaxPoolingWithArgmax2D", inputs, [maxima, indices], options)
    builder.add_operator("NEG", [maxima], [negated])
    builder.add_operator("MaxUnpooling2D", [negated, indices], outputs, options)
    x = builder.rng.integers(-2, 3, (1, *size, 3)).astype("float32")  # It has equal maxima.
    (expected,) = run_litert(write_model(VALID), x, uses_xnnpack=True)
    cnnx.export(write_model(padding), out)
    np.testing.assert_array_equal(run_onnxruntime(out, x)[0], expected)


def test_converted_operators(builder, tmp_path, out):
    kernel = builder.rng.normal(size=(2, 3, 2, 2, 1)).astype("float32")
    ids = np.int32([2, 0, 0, 1, 2, 1])

    def apply_operators(x):
        integers = tf.cast(x * 100, tf.int32)
        volume = tf.reshape(x, (1, 2, 3, 4, 1))
        boxes = tf.concat([x[:, :2], x[:, :2] + 1 + x[:, 2:] ** 2], 1)
        return [
            tf.nn.conv3d_transpose(volume, kernel, (1, 4, 3, 8, 2), (2, 1, 2)),
            tf.raw_ops.Bucketize(input=x, boundaries=[-0.5, 0, 0.3]),
            tf.bitwise.right_shift(integers, 2),
            tf.unique(tf.reshape(integers // 40, [-1])).idx,
            tf.raw_ops.SparseToDense(
                sparse_indices=[[0, 1], [2, 0], [2, 2], [3, 1]],
                output_shape=[4, 3],
                sparse_values=x[0],
                default_value=7.0,
            ),
            *tf.raw_ops.NonMaxSuppressionV5(
                boxes=boxes,
                scores=x[:, 3],
                max_output_size=5,
                iou_threshold=0.3,
                score_threshold=-0.2,
                soft_nms_sigma=0.0,
                pad_to_max_output_size=True,
            ),
            *(
                getattr(tf.math, f"unsorted_segment_{name}")(x, ids, 3)
                for name in ("max", "min", "prod", "sum")
            ),
        ]

    x = builder.rng.uniform(-1, 1, (6, 4)).astype("float32")
    content = to_tflite(apply_operators, tf.TensorSpec(x.shape, name="x"))
    assert_matches_litert(write_file(tmp_path / "model.tflite", content), out, x)


def test_composite_of_l2_pool_and_dynamic_update_slice(builder, tmp_path, out):
    shapes = [((1, 6, 5, 2), "float32"), ((4,), "int32")]
    builder.add_operator(
        "STABLEHLO_COMPOSITE",
        [builder.add_input(*shape) for shape in shapes],
        [builder.add_output(*shapes[0])],
        builtinOptions2Type=schema.BuiltinOptions2.StableHLOCompositeOptions,
        builtinOptions2=schema.StableHLOCompositeOptionsT("test.update", 1, [0]),
    )
    builder.add_subgraph()
    x, starts = (builder.add_input(*shape) for shape in shapes)
    pooled = builder.add_tensor((1, 3, 3, 2))
    options = schema.Pool2DOptionsT(schema.Padding.SAME, 2, 2, 3, 3)
    builder.add_operator("L2_POOL_2D", [x], [pooled], options)
    builder.add_operator(
        "DYNAMIC_UPDATE_SLICE", [x, pooled, starts], [builder.add_output(*shapes[0])]
    )
    array = builder.rng.normal(size=shapes[0][0]).astype("float32")
    assert_matches_litert(builder.write_model(tmp_path), out, array, np.int32([0, 1, 9, -1]))


def test_integer_copies_ignore_different_scales(builder, tmp_path, out):
    """Old converters give such an operator's output its own scale, and LiteRT does not rescale."""
    shape, scales = (1, 4, 4, 4), iter(np.linspace(0.11, 0.3, 40))
    x, other = (builder.add_input(shape, "uint8", scale, 100) for scale in (0.1, 0.07))

    def add_integers(*values):
        return builder.add_constant(values, "int32")

    pool, axis = schema.Pool2DOptionsT(1, 2, 2, 2, 2), builder.add_constant(1, "int32")
    paddings = add_integers([0, 0], [1, 0], [0, 1], [0, 0])
    bounds = [add_integers(0, 1, 0, 0), add_integers(1, 3, 4, 4)]
    for op_type, inputs, shapes, options in [
        ("RESHAPE", [x, add_integers(8, 8)], [(8, 8)], None),
        ("SQUEEZE", [x], [(4, 4, 4)], schema.SqueezeOptionsT()),
        ("TRANSPOSE", [x, add_integers(0, 2, 1, 3)], [shape], None),
        ("REVERSE_V2", [x, add_integers(1)], [shape], None),
        ("SLICE", [x, *bounds], [(1, 3, 4, 4)], None),
        (
            "STRIDED_SLICE",
            [x, *bounds, add_integers(1, 1, 1, 1)],
            [(1, 2, 4, 4)],
            schema.StridedSliceOptionsT(),
        ),
        ("GATHER", [x, add_integers(3, 0)], [(1, 2, 4, 4)], schema.GatherOptionsT(1)),
        ("TILE", [x, add_integers(1, 2, 1, 1)], [(1, 8, 4, 4)], None),
        ("SPLIT", [axis, x], [(1, 2, 4, 4)] * 2, schema.SplitOptionsT(2)),
        ("PAD", [x, paddings], [(1, 5, 5, 4)], None),
        ("SPACE_TO_DEPTH", [x], [(1, 2, 2, 16)], schema.SpaceToDepthOptionsT(2)),
        ("DEPTH_TO_SPACE", [x], [(1, 8, 8, 1)], schema.DepthToSpaceOptionsT(2)),
        (
            "RESIZE_NEAREST_NEIGHBOR",
            [x, add_integers(8, 8)],
            [(1, 8, 8, 4)],
            schema.ResizeNearestNeighborOptionsT(),
        ),
        (
            "RESIZE_BILINEAR",
            [x, add_integers(8, 8)],
            [(1, 8, 8, 4)],
            schema.ResizeBilinearOptionsT(),
        ),
        ("MAX_POOL_2D", [x], [(1, 2, 2, 4)], pool),
        ("AVERAGE_POOL_2D", [x], [(1, 2, 2, 4)], pool),
        ("MAXIMUM", [x, other], [shape], None),
        ("MINIMUM", [x, other], [shape], None),
    ]:
        outputs = [builder.add_output(sizes, "uint8", next(scales), 90) for sizes in shapes]
        builder.add_operator(op_type, inputs, outputs, options)
    cnnx.export(source := builder.write_model(tmp_path), out)
    arrays = builder.rng.integers(0, 256, (2, *shape)).astype("uint8")
    for actual, y in zip(run_onnxruntime(out, *arrays), run_litert(source, *arrays), strict=True):
        np.testing.assert_allclose(actual.astype(int), y, atol=1)
