"""The fields, text and stored formats of verification results."""

import dataclasses
import json
import re

import numpy as np
import onnx_ir as ir
import pytest

import cnnx
from cnnx.errors import ModelLoadError
from cnnx.metadata_keys import QUANTIZATION_KEY
from cnnx.verification import verifier
from cnnx.verification.quantized.accuracy_metadata import AccuracyMetadata
from cnnx.verification.quantized.accuracy_metrics import Drop, Metric
from cnnx.verification.report.results import (
    Check,
    Coverage,
    ErrorUnit,
    InputCoverage,
    Report,
    Stage,
)
from cnnx.verification.request import Mode, Request
from cnnx.verification.tolerance.error_metrics import compute_absolute_error
from tests.model_builders import run_cli
from tests.verification.model_builders import save_text_graph

SAMPLES = np.float32([[1, -2, 4, 3]])


@pytest.fixture
def save_scaling_model(tmp_path):
    def save_model(factor):
        text = "(float[n, 4] x) => (float[n, 4] y) { y = Mul(x, factor) }"
        return save_text_graph(tmp_path / f"{factor}.onnx", text, factor=np.float32(factor))

    return save_model


def test_mismatch_reports_max_absolute_and_relative_error(save_scaling_model):
    report = cnnx.verify(save_scaling_model(3), save_scaling_model(2), SAMPLES)
    document = report.to_dict()
    for check in (document["first_mismatch"], document["checks"][0]):
        assert (check["max_absolute_error"], check["max_relative_error"]) == (4, 0.5)
    assert re.search(
        r"max absolute error 4\.0e\+00 \(relative 5\.0e-01\), which is \d\.\de\+06 times the "
        r"expected rounding error; the limit is 8\.",
        report.verdict,
    )


@pytest.mark.parametrize("is_large", [False, True])
def test_passing_checks_report_max_errors(is_large, save_scaling_model, monkeypatch):
    if is_large:
        monkeypatch.setattr("cnnx.verification.cases._MAX_SMALL_ELEMENT_COUNT", 0)
    report = cnnx.verify(save_scaling_model(2), save_scaling_model(2), SAMPLES)
    checks = report.stretches + report.checks
    assert {(check.max_absolute_error, check.max_relative_error) for check in checks} == {(0, 0)}


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"typical": 3e9, "worst": 3e9}, "has an error of 3.0e+09 times"),
        ({"max_absolute_error": 1, "max_relative_error": 1}, "which rounding cannot explain"),
        ({"typical": 2, "worst": 2, "unit": ErrorUnit.LSB}, "2 quantization steps"),
    ],
)
def test_formats_check(fields, phrase):
    assert phrase in str(Check(Stage.RUNTIME, "y", "dense", **fields))


def test_enum_values_are_stable_in_json():
    assert json.loads(json.dumps([*Stage, *ErrorUnit])) == [
        *("conversion", "optimisation", "runtime", "preprocessing", "postprocessing"),
        *("times its rounding noise", "times float16's noise", "integer steps"),
        *("points of relative error on noise", "pixel levels", "percent of the largest value"),
        *("points of top-1 accuracy", "points of top-1 agreement"),
        *("points of relative error", "points of equal elements"),
    ]
    assert all(ErrorUnit[metric.name] == f"points of {metric}" for metric in Metric)


@pytest.mark.parametrize(
    ("stored", "metric"),
    [
        ("top-1 accuracy", Metric.ACCURACY),
        ("top-1 agreement", Metric.AGREEMENT),
        ("relative error", Metric.RELATIVE),
        ("equal elements", Metric.EQUALITY),
    ],
)
def test_quantization_metadata_round_trips_exactly(stored, metric, save_scaling_model):
    model = ir.load(save_scaling_model(2))
    model.metadata_props[QUANTIZATION_KEY] = text = (
        f'{{"to":"int8","max_drop":1.0,"allowances":{{"y":[["{stored}",0.5],1.5]}},'
        '"probe":{"x":[[1,4],0.0,255.0]},"probe_errors":{"y":0.25}}'
    )
    metadata = AccuracyMetadata.from_model(model)
    assert metadata.tolerances["y"] == ((metric, 0.5, False), 1.5)
    assert metadata.to_json() == text


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([np.nan, np.nan, 1, 1.5], [np.nan, 1, np.nan, 1], [0, np.inf, np.inf, 0.5]),
        ([np.inf, np.inf, np.inf], [np.inf, -np.inf, 1], [0, np.inf, np.inf]),
        ([2**60, 2**60], [2**60, 2**60 + 1], [0, 1]),
        (np.uint8([0]), np.uint8([255]), [255]),
        ([True, True], [True, False], [0, 1]),
        ([1.0, 1.0], [1.0], [np.inf]),
    ],
)
def test_absolute_error_handles_special_values(actual, expected, error):
    assert compute_absolute_error(np.array(actual), np.array(expected)).tolist() == error


def test_load_error_fails_runtime_stage(tmp_path):
    text = "(float[n, 4] x) => (float[n, 4] y) { y = UnknownOp(x) }"
    path = save_text_graph(tmp_path / "model.onnx", text)
    with pytest.raises(ModelLoadError):
        cnnx.Session(path)
    candidate = verifier.CandidateModel(ir.load(path), path)
    mismatch = verifier.verify_candidate(candidate, Request(Mode.RUNTIME_ONLY)).first_mismatch
    assert mismatch.stage is Stage.RUNTIME
    assert "UnknownOp" in mismatch.problem


def test_other_session_error_propagates(save_scaling_model, monkeypatch):
    def raise_error(*_):
        raise cnnx.CnnxError("invalid argument") from ValueError()

    monkeypatch.setattr(verifier, "Session", raise_error)
    with pytest.raises(cnnx.CnnxError, match="invalid argument"):
        cnnx.verify(save_scaling_model(2))


def test_report_repr_is_short(save_scaling_model):
    report = cnnx.verify(path := save_scaling_model(2))
    assert repr(report) == f"Report(passed=True, path={str(path)!r}, verdict={report.verdict!r})"


@pytest.mark.parametrize("cls", [Report, Check, Coverage, InputCoverage, Drop])
def test_docstring_describes_every_field(cls):
    documented = re.findall(r"^ *`(\w+)`: ", cls.__doc__, re.MULTILINE)
    assert documented == [field.name for field in dataclasses.fields(cls)]


def test_summary_names_comparison_unit_and_limit(save_scaling_model):
    stdout = run_cli("verify", save_scaling_model(2), "--source", save_scaling_model(2)).stdout
    for label in ("file vs. source, worst layer", "onnxruntime vs. reference executor"):
        assert f"{label}: 0 times the expected rounding error (limit 8)" in stdout
