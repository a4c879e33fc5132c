"""Verification of a file with state checks its metadata, and several consecutive calls."""

import json

import numpy as np
import pytest

import cnnx
from tests.model_builders import save_text_model

SIGNATURE = "(float[1, 2] x, float[1, 2] h) => (float[1, 2] y, float[1, 2] next_h)"
ENTRY = {"input": "h", "output": "next_h", "initial": 0}


def save_model(path, entries, decay=0.5):
    body = "kept = Mul(h, decay) next_h = Add(kept, x) y = Tanh(x)"
    metadata = {"cnnx.state": json.dumps(entries)}
    return save_text_model(path, SIGNATURE, body, metadata, decay=np.float32(decay))


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ([], "must feed output 'next_h' to input 'h'"),
        ([ENTRY | {"output": "y"}], "must feed output 'next_h' to input 'h'"),
        ([ENTRY | {"initial": [[0, 1]]}], "initial value of 'h'"),
        ([ENTRY, {"input": "x", "output": "y", "initial": 0}], "lists 'x'"),
    ],
)
def test_detects_wrong_metadata(entries, problem, tmp_path, out):
    report = cnnx.verify(save_model(out, entries), save_model(tmp_path / "source.onnx", [ENTRY]))
    assert problem in report.first_mismatch.problem


@pytest.mark.parametrize("decay", [0.5, 0.51])
def test_detects_wrong_weight_that_the_initial_state_hides(decay, tmp_path, out):
    file = save_model(out, [ENTRY | {"initial": [[0, 0]]}], decay)
    report = cnnx.verify(file, save_model(tmp_path / "source.onnx", [ENTRY]))
    assert report.passed == (decay == 0.5)
