"""The files that each release wrote, in tests/released/, must keep verifying and running."""

import numpy as np
import pytest

import cnnx
from tests.helpers import ROOT

PATHS = sorted(ROOT.glob("tests/released/*/*.onnx"))


def test_released_files_exist():
    assert {path.stem for path in PATHS} >= {"default", "selection", "tuned", "int8", "fp16"}


@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_released_file_verifies_against_its_source(path):
    own_source = path.with_suffix(".keras")
    report = cnnx.verify(
        path, own_source if own_source.exists() else path.with_name("digits.keras")
    )
    assert report.passed, report.verdict
    assert "conversion" in {check.stage for check in report.checks}


@pytest.mark.parametrize("name", ["default", "int8", "fp16"])
def test_released_classifier_predicts_sample_digits(name):
    path = ROOT / "tests" / "released" / "0.1.0" / f"{name}.onnx"
    (scores,) = cnnx.run(path, ROOT / "models" / "sample_digits.npy").values()
    np.testing.assert_array_equal(scores.argmax(1), np.arange(10))
