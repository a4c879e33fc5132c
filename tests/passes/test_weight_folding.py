"""Tests of the rules that fold arithmetic or padding into an adjacent node."""

import numpy as np
import pytest

from cnnx.graphs.provenance import get_layers
from tests.passes.graph_builder import (
    NCHW_SHAPE,
    NHWC_SHAPE,
    TO_NCHW,
    TO_NHWC,
    add_conv,
    build_optimized_model,
    draw_weights,
    get_optimized_ops,
)

CHANNEL_SCALES = draw_weights(4, 1, 1)


@pytest.mark.parametrize(
    ("linear", "shape", "constant", "expected"),
    [
        (add_conv, NCHW_SHAPE, CHANNEL_SCALES, "Conv"),
        (
            lambda op, x: op.Conv(x, draw_weights(4, 2, 1), draw_weights(4), group=2),
            ("n", 4, 7),
            draw_weights(4, 1),
            "Conv",
        ),
        (
            lambda op, x: op.ConvTranspose(x, draw_weights(4, 3, 2, 2), group=2),
            NCHW_SHAPE,
            draw_weights(6, 1, 1),
            "ConvTranspose",
        ),
        (lambda op, x: op.MatMul(x, draw_weights(5, 3)), ("n", 5), draw_weights(3), "Gemm"),
        (
            lambda op, x: op.MatMul(x, draw_weights(5, 3)),
            ("n", 2, 5),
            draw_weights(3),
            "MatMul Add",
        ),
    ],
)
def test_folds_scale_and_shift_into_preceding_weights(linear, shape, constant, expected):
    def build(op, x):
        return op.Sub(2, op.Div(op.Mul(op.Add(linear(op, x), constant), constant), 3))

    assert get_optimized_ops(build, shape) == expected


def test_does_not_fold_spatially_varying_constant():
    ops = get_optimized_ops(lambda op, x: op.Add(add_conv(op, x), draw_weights(4, 1)))
    assert ops == "Conv Add"


def test_does_not_fold_into_conv_with_another_consumer():
    ops = get_optimized_ops(lambda op, x: [y := add_conv(op, x), op.Mul(y, CHANNEL_SCALES)])
    assert ops == "Conv Mul"


def test_fused_node_lists_all_layers_with_conv_first():
    def build(op, x):
        op.layers = ["conv"]
        y = op.Transpose(add_conv(op, op.Transpose(x, perm=TO_NCHW)), perm=TO_NHWC)
        op.layers = ["norm"]
        y = op.Add(op.Mul(y, draw_weights(4)), draw_weights(4))
        op.layers = ["act"]
        return op.Relu(y)

    nodes = {node.op_type: node for node in build_optimized_model(build, NHWC_SHAPE).graph}
    assert get_layers(nodes["Conv"]) == ["conv", "norm"]
    assert (nodes["Conv"].name, nodes["Relu"].name) == ("conv/Conv", "act/Relu")


@pytest.mark.parametrize(
    ("shape", "expected"), [((4, 1, 1), "BatchNormalization"), ((5,), "Mul Add")]
)
def test_converts_unfolded_per_channel_affine_to_batch_norm(shape, expected):
    def build(op, x):
        return op.Add(op.Mul(x, draw_weights(*shape)), draw_weights(*shape))

    assert get_optimized_ops(build) == expected


def test_does_not_create_batch_norm_after_matmul():
    def build(op, x):
        product = op.MatMul(x, draw_weights(5, 4))
        return op.Add(op.Mul(product, draw_weights(4, 1, 1)), draw_weights(4, 1, 1))

    assert get_optimized_ops(build) == "MatMul Mul Add"


@pytest.mark.parametrize(("bias", "expected"), [((3,), "Gemm"), ((2, 1), "MatMul Add")])
def test_fuses_gemm_only_with_per_column_bias(bias, expected):
    def build(op, x):
        return op.Add(op.MatMul(x, draw_weights(5, 3)), draw_weights(*bias))

    assert get_optimized_ops(build, (2, 5)) == expected


def test_fuses_gemm_before_unsqueeze():
    def build(op, x):
        return op.Unsqueeze(op.Add(op.MatMul(x, draw_weights(5, 3)), draw_weights(3)), [0])

    assert get_optimized_ops(build, ("n", 5)) == "Gemm Reshape"


@pytest.mark.parametrize(("scale", "expected"), [(1 / 255, "Add Conv"), (1e-9, "Mul Sub Conv")])
def test_folds_input_scale_but_not_shift(scale, expected):
    ops = get_optimized_ops(lambda op, x: add_conv(op, op.Sub(op.Mul(x, scale), 1), pads=[1] * 4))
    assert ops == expected


@pytest.mark.parametrize(
    ("order", "expected"), [(TO_NHWC, "Reshape MatMul"), ([1, 0, 2, 3], "Transpose Reshape MatMul")]
)
def test_folds_transpose_before_flatten_into_weights(order, expected):
    def build(op, x):
        return op.MatMul(op.Reshape(op.Transpose(x, perm=order), [4, 120]), draw_weights(120, 3))

    assert get_optimized_ops(build, (4, 4, 6, 5)) == expected


def add_max_pool(op, x):
    return op.MaxPool(x, kernel_shape=[3, 3])


@pytest.mark.parametrize(
    ("before", "pad", "window", "expected"),
    [
        ("Sin", {}, add_conv, "Sin Conv"),
        ("Sin", {"mode": "reflect"}, add_conv, "Sin Pad Conv"),
        ("Sin", {"value": 1.0}, add_conv, "Sin Pad Conv"),
        ("Sin", {}, add_max_pool, "Sin Pad MaxPool"),
        ("Relu", {}, add_max_pool, "Relu MaxPool"),
        ("Relu", {}, lambda op, x: op.MaxPool(x, kernel_shape=[2, 2]), "Relu Pad MaxPool"),
        ("Sin", {}, lambda op, x: op.AveragePool(x, kernel_shape=[3, 3]), "Sin AveragePool"),
        (
            "Sin",
            {},
            lambda op, x: op.AveragePool(x, kernel_shape=[4, 4], pads=[1] * 4),
            "Sin Pad AveragePool",
        ),
    ],
)
def test_folds_padding_only_if_border_values_are_preserved(before, pad, window, expected):
    def build(op, x):
        widths = [0, 0, 1, 2, 0, 0, 0, 1]
        return window(
            op, op.Pad(op.call(before, x), widths, pad.get("value"), mode=pad.get("mode"))
        )

    assert get_optimized_ops(build) == expected


@pytest.mark.parametrize(
    ("rows", "expected"), [((0, 6, 3), "MatMul"), ((0, 2, 9), "Reshape MatMul Reshape")]
)
def test_removes_reshape_pair_around_matmul(rows, expected):
    def build(op, x):
        y = op.MatMul(op.Reshape(x, [-1, 5]), draw_weights(5, 3))
        return op.Reshape(y, np.array([2, *rows[1:]]))

    assert get_optimized_ops(build, (2, 6, 5)) == expected


def test_converts_matmul_between_convs_to_conv():
    def build(op, x):
        y = op.MatMul(op.Relu(op.Transpose(add_conv(op, x), perm=TO_NHWC)), draw_weights(4, 4))
        return op.Transpose(op.Add(y, draw_weights(4)), perm=TO_NCHW)

    assert get_optimized_ops(build) == "Conv Relu Conv"
    assert get_optimized_ops(lambda op, x: op.MatMul(x, draw_weights(4, 4)), NHWC_SHAPE) == "MatMul"


def test_converts_matmul_after_layer_norm_to_conv():
    def build(op, x):
        y = op.LayerNormalization(
            op.Transpose(add_conv(op, x), perm=TO_NHWC), draw_weights(4), draw_weights(4)
        )
        y = op.MatMul(op.Transpose(y, perm=[0, 1, 2, 3]), draw_weights(4, 4))
        return op.Transpose(op.Add(y, draw_weights(4)), perm=TO_NCHW)

    assert get_optimized_ops(build) == "Conv Transpose LayerNormalization Transpose Conv"


def test_pad_before_pool_uses_negative_zero():
    pad, _ = build_optimized_model(
        lambda op, x: add_max_pool(op, op.Pad(x, [0, 0, 1, 1] * 2)), NCHW_SHAPE
    ).graph
    assert pad.inputs[2].const_value.numpy().tobytes() == np.float32(-0.0).tobytes()
