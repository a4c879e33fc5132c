"""Tests of the rules that fuse a decomposed function into one op."""

import keras
import numpy as np
import pytest

import cnnx
from tests.helpers import count_file_ops
from tests.passes.graph_builder import NCHW_SHAPE, NHWC_SHAPE, draw_weights, get_optimized_ops


@pytest.mark.parametrize(
    ("low", "expected"), [(-1, "Clip"), (3, "Min Max"), (draw_weights(5), "Min Max")]
)
def test_fuses_clip_only_with_ordered_scalar_bounds(low, expected):
    assert get_optimized_ops(lambda op, x: op.Max(op.Min(x, 2), low)) == expected


@pytest.mark.parametrize(
    ("shift", "divisor", "expected"),
    [(3, 6, "HardSwish"), (2, 6, "HardSigmoid Mul"), (3, 6.0001, "Add Clip Mul Div")],
)
def test_fuses_hard_swish_only_with_exact_constants(shift, divisor, expected):
    def build(op, x):
        return op.Div(op.Mul(x, op.Clip(op.Add(x, shift), 0, 6)), divisor)

    assert get_optimized_ops(build) == expected


@pytest.mark.parametrize(
    ("scale", "expected"), [(-(0.5**0.5), "Div Erf Add Mul Mul"), (-0.7071, "Mul Mul Erf Sub Mul")]
)
def test_canonicalizes_gelu_only_with_exact_constants(scale, expected):
    def build(op, x):
        return op.Mul(op.Mul(x, 0.5), op.Sub(1, op.Erf(op.Mul(x, scale))))

    assert get_optimized_ops(build) == expected


@pytest.mark.parametrize(
    ("unary", "expected"), [("Neg", "PRelu"), ("Sin", "Relu Sin Relu Mul Add")]
)
def test_fuses_prelu_only_with_negated_input(unary, expected):
    def build(op, x):
        return op.Add(op.Relu(x), op.Mul(draw_weights(4, 1, 1), op.Relu(op.call(unary, x))))

    assert get_optimized_ops(build) == expected


@pytest.mark.parametrize(
    ("reduction", "axes", "expected"),
    [
        ("ReduceMean", [2, -1], "GlobalAveragePool"),
        ("ReduceMax", [2, 3], "GlobalMaxPool"),
        ("ReduceMean", [2], "ReduceMean"),
        ("ReduceMax", [1, 2, 3], "ReduceMax"),
    ],
)
def test_fuses_spatial_reduction_into_global_pool(reduction, axes, expected):
    assert get_optimized_ops(lambda op, x: op.call(reduction, x, axes)) == expected


@pytest.mark.parametrize(("new_axis", "expected"), [(3, "Resize"), (2, "Reshape Tile Reshape")])
def test_fuses_repeat_but_not_tile_into_resize(new_axis, expected):
    def build(op, x):
        repeats = [2 if axis == new_axis else 1 for axis in range(5)]
        return op.Reshape(op.Tile(op.Unsqueeze(x, [new_axis]), repeats), [0, 4, 12, 5])

    assert get_optimized_ops(build) == expected


def add_norm(op, x, axes, shape, variance_axes=None):
    mean = op.ReduceMean(x, axes)
    centered = op.Sub(x, mean)
    variance = op.ReduceMean(op.Mul(centered, centered), variance_axes or axes)
    factor = op.Mul(op.Reciprocal(op.Sqrt(op.Add(variance, 0.01))), draw_weights(*shape))
    return op.Add(op.Mul(x, factor), op.Sub(draw_weights(*shape), op.Mul(mean, factor)))


def test_folds_affine_into_layer_norm():
    def build(op, x):
        return op.Add(op.Mul(add_norm(op, x, [2, 3], [5]), 2), draw_weights(6, 1))

    assert get_optimized_ops(build) == "LayerNormalization"


@pytest.mark.parametrize(
    ("axes", "shape", "variance_axes"),
    [([1], [5], None), ([3], [6, 1], None), ([3], [5], [2]), ([2, 3], [4, 6, 1], None)],
)
def test_skips_unsupported_normalization(axes, shape, variance_axes):
    assert "Normalization" not in get_optimized_ops(
        lambda op, x: add_norm(op, x, axes, shape, variance_axes)
    )


def test_fuses_instance_norm_in_both_layouts():
    assert (
        get_optimized_ops(lambda op, x: add_norm(op, x, [2, 3], [4, 1, 1]), NCHW_SHAPE)
        == "InstanceNormalization"
    )
    nhwc_ops = get_optimized_ops(lambda op, x: add_norm(op, x, [1, 2], [4]), ("n", "h", "w", 4))
    assert nhwc_ops == "Transpose InstanceNormalization Transpose"


@pytest.mark.parametrize(
    ("split", "is_match"), [((6, 5, 2, 2), True), ((6, 5, 4, 1), True), ((6, 2, 5, 2), False)]
)
def test_fuses_group_norm_only_for_channel_split(split, is_match):
    def build(op, x):
        y = add_norm(op, op.Reshape(x, [0, *split]), [1, 2, 4], split[2:])
        return op.Reshape(y, [0, 6, 5, 4])

    assert ("InstanceNormalization" in get_optimized_ops(build, NHWC_SHAPE)) == is_match


def add_einsum(op, x, equation):
    first, second = equation.split("->")[0].split(",")
    other = op.Transpose(op.Sin(x), perm=[first.find(axis.replace("j", "i")) for axis in second])
    return op.Einsum(x, other, equation=equation)


@pytest.mark.parametrize("seed", range(24))
def test_converts_einsum_with_any_axis_order_to_matmul(seed):
    rng = np.random.default_rng(seed)
    shared = "ab"[: seed % 3]
    first, second, result = (
        "".join(rng.permutation([*shared, *axes])) for axes in ("ik", "kj", "ij")
    )
    shape = ("n", 4, 6, 5)[: len(first)]
    ops = get_optimized_ops(lambda op, x: add_einsum(op, x, f"{first},{second}->{result}"), shape)
    assert "MatMul" in ops
    assert "Einsum" not in ops


@pytest.mark.parametrize("result", ["ai", "abijk", "abi", "ij", "abik"])
def test_skips_einsum_that_is_not_matmul(result):
    assert "Einsum" in get_optimized_ops(lambda op, x: add_einsum(op, x, f"abik,abjk->{result}"))


def test_skips_einsum_that_broadcasts_summed_axis():
    def build(op, x):
        return op.Einsum(x, draw_weights(1, 3), equation="ik,kj->ij")

    assert get_optimized_ops(build, ("n", 4)) == "Einsum"


@pytest.mark.parametrize("groups", [2, -1])
@pytest.mark.parametrize("centered", [True, False])
def test_fuses_keras_group_norm_with_random_weights(groups, centered, tmp_path):
    attributes = {"beta_initializer": "normal", "gamma_initializer": "normal", "center": centered}
    norm = keras.layers.GroupNormalization(groups, **attributes)
    cnnx.export(keras.Sequential([keras.Input((6, 5, 4)), norm]), tmp_path / "norm.onnx")
    counts = count_file_ops(tmp_path / "norm.onnx")
    assert (counts["InstanceNormalization"], counts["ReduceMean"]) == (1, 0)
