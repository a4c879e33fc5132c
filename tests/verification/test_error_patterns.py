"""Diagnosis of error patterns, and layout mappings."""

import numpy as np
import pytest

from cnnx.graphs.origins import AxisOrigin, pad_axis, slice_axes
from cnnx.verification.diagnostics.error_patterns import TensorDifference, diagnose_mismatch
from cnnx.verification.layerwise.layout_mapping import LayoutMapping, find_layout_mappings
from tests.verification.model_builders import draw_normal

EXPECTED = draw_normal(1, 9, 8, 12).astype("float64")
NOISE = draw_normal(1, 9, 8, 13)[..., :12]


def mutate_expected(index, change):
    actual = EXPECTED.copy()
    actual[index] = change(actual[index])
    return actual


@pytest.mark.parametrize(
    ("actual", "phrase"),
    [
        (mutate_expected(np.s_[:, -1], lambda x: x / 2), "border pixels"),
        (mutate_expected(np.s_[..., [3, 7]], np.square), "channels 3, 7 (of 12)"),
        (mutate_expected(np.s_[..., [3, 7]], lambda x: x[..., ::-1]), "swapped filters"),
        (np.roll(EXPECTED, 1, axis=2), "shifted by one pixel"),
        (EXPECTED.transpose(0, 3, 1, 2).reshape(EXPECTED.shape), "layout"),
        (EXPECTED * 0.5, "0.5 times"),
        (EXPECTED - 2, "off by -2"),
        (EXPECTED + np.arange(12), "wrong bias"),
        (EXPECTED * np.linspace(1, 1.01, 12), "epsilon"),
        (EXPECTED.astype("float16"), "float16"),
        (mutate_expected(np.s_[0, 4, 4, 0], lambda x: np.nan), "NaN"),
    ],
)
def test_diagnoses_error_pattern(actual, phrase):
    assert phrase in diagnose_mismatch(TensorDifference(actual, EXPECTED, tolerance=4e-6))


@pytest.mark.parametrize("size", [0.01, 1])
def test_random_error_has_no_diagnosis(size):
    assert (
        diagnose_mismatch(TensorDifference(EXPECTED + size * NOISE, EXPECTED, tolerance=4e-6)) == ""
    )


def test_detects_scale_after_relu():
    bias = np.linspace(-1, 1, 12)
    actual, expected = (np.maximum(factor * EXPECTED + bias, 0) for factor in (1.0005, 1))
    diagnosis = diagnose_mismatch(TensorDifference(actual, expected, 4e-6))
    assert "1.0005 times the expected value, apart from the bias" in diagnosis


NCHW = tuple(map(AxisOrigin, (0, 3, 1, 2)))


@pytest.mark.parametrize(
    ("x", "axes"),
    [
        (EXPECTED.transpose(0, 3, 1, 2), None),
        (EXPECTED.reshape(72, 12), None),
        (EXPECTED.transpose(0, 3, 1, 2)[:, :, 1::2], slice_axes({2: slice(1, None, 2)})(NCHW)),
        (
            np.pad(EXPECTED.transpose(0, 3, 1, 2), [(0, 0), (0, 4), (0, 0), (0, 0)]),
            pad_axis(1, 4)(NCHW),
        ),
    ],
    ids=["transposed", "reshaped", "strided", "padded"],
)
def test_layout_mapping_round_trips(x, axes):
    shapes = x.shape, EXPECTED.shape
    mapping = LayoutMapping.from_axes(axes, shapes[1]) if axes else find_layout_mappings(*shapes)[0]
    np.testing.assert_array_equal(mapping.to_onnx_layout(EXPECTED), x)
    np.testing.assert_array_equal(mapping.to_source_layout(x, EXPECTED), EXPECTED)
