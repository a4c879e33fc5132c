"""Top-1 metrics apply only to outputs that are known to be class scores."""

import numpy as np
import onnx
import pytest

import cnnx
from cnnx.verification.quantized.accuracy_metrics import Metric
from tests.helpers import run_onnxruntime
from tests.model_builders import save_text_model

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(0, 1, (32, 2)).astype("float32")
WEIGHTS[0], WEIGHTS[1] = 0.01, (1, -1)
# In int8, wide-range feature 0 corrupts the output values, and feature 1 preserves their order.
SAMPLES = RNG.normal(0, 1, (1000, 32)).astype("float32")
SAMPLES[:, 0], SAMPLES[:, 1] = RNG.uniform(0, 1000, 1000), RNG.choice([-40, 40], 1000)


def save_model(directory, tail="y = Identity(z)", width=2):
    signature = f"(float[N, 32] x) => (float[N, {width}] y)"
    constants = {"w": WEIGHTS[:, :width].copy(), "k": [2]}
    return save_text_model(
        directory / "model.onnx", signature, f"z = MatMul(x, w) {tail}", **constants
    )


def test_ambiguous_output_needs_metric(tmp_path):
    with pytest.raises(cnnx.CnnxError, match=r"'y' could be class scores or a regression.*metric"):
        cnnx.quantize(save_model(tmp_path), tmp_path / "int8.onnx", SAMPLES)
    assert not (tmp_path / "int8.onnx").exists()


def test_regression_is_not_scored_by_top_1(tmp_path):
    with pytest.raises(cnnx.BudgetError, match="relative error"):
        cnnx.quantize(save_model(tmp_path), tmp_path / "int8.onnx", SAMPLES, metric="relative")


@pytest.mark.parametrize(
    ("tail", "width", "options", "expected"),
    [
        ("y = Identity(z)", 2, {"metric": "top1"}, Metric.AGREEMENT),
        ("y = Identity(z)", 2, {"labels": SAMPLES[:, 1] < 0}, Metric.ACCURACY),
        ("y = Identity(z)", 2, {"max_drop": 100}, Metric.RELATIVE),
        ("y = Identity(z)", 1, {}, Metric.RELATIVE),
        ("y = Softmax(z)", 2, {}, Metric.AGREEMENT),
        ("y = Sigmoid(z)", 1, {}, Metric.AGREEMENT),
        ("y = Sigmoid(z)", 2, {}, Metric.RELATIVE),
        ("v, i = TopK(z, k) y = Softmax(v)", 2, {}, Metric.RELATIVE),
    ],
)
def test_selects_metric_from_output_op_and_options(tail, width, options, expected, tmp_path):
    model, output = save_model(tmp_path, tail, width), tmp_path / "int8.onnx"
    report = cnnx.quantize(model, output, SAMPLES, **{"max_drop": 90} | options)
    assert report.drop.metric is expected


def test_verify_needs_metric_for_file_without_budget(tmp_path):
    source, path = save_model(tmp_path), tmp_path / "int8.onnx"
    cnnx.quantize(source, path, SAMPLES, max_drop=100)
    (expected,), (actual,) = run_onnxruntime(source, SAMPLES), run_onnxruntime(path, SAMPLES)
    assert np.linalg.norm(actual - expected) > 0.05 * np.linalg.norm(expected)
    del (model := onnx.load(path)).metadata_props[:]
    onnx.save(model, path)
    with pytest.raises(cnnx.CnnxError, match="metric"):
        cnnx.verify(path, source, SAMPLES)
    assert cnnx.verify(path, source, SAMPLES, metric="top1").passed
    assert not cnnx.verify(path, source, SAMPLES, metric="relative").passed
