"""Verification of quantized files: correct files pass, and each kind of fault is detected."""

import keras
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import cnnx
from cnnx.metadata_keys import QUANTIZATION_KEY
from cnnx.onnx_io.loading import load_model
from cnnx.runtime import Session
from cnnx.verification.quantized import runtime_checks, verifier
from tests.helpers import ROOT
from tests.quantization.conftest import clock  # noqa: F401  An autouse fixture.
from tools.benchmark.int8_baselines import write_ort_int8

SOURCE = ROOT / "models/digits.keras"
DIGITS = np.load(ROOT / "models/sample_digits.npy").astype("float32")


@pytest.fixture(scope="module")
def float_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "float.onnx"
    cnnx.export(SOURCE, path)
    return path


@pytest.fixture
def int8_path(float_path, tmp_path):
    cnnx.quantize(float_path, tmp_path / "int8.onnx", DIGITS, threads=1)
    return tmp_path / "int8.onnx"


def save_edited_copy(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path.with_name("edited.onnx"))
    return path.with_name("edited.onnx")


def mutate_last_weight(model, dtype, change):
    """Apply `change` to the last weight of `dtype` that has more than one axis."""
    arrays = [(w, numpy_helper.to_array(w)) for w in model.graph.initializer]
    tensor, array = [(w, x) for w, x in arrays if x.dtype == dtype and x.ndim > 1][-1]
    tensor.CopyFrom(numpy_helper.from_array(change(array).astype(dtype), tensor.name))


@pytest.mark.parametrize("to", ["int8", "fp16"])
def test_correct_file_passes_with_and_without_source(to, float_path, tmp_path):
    path = tmp_path / "low.onnx"
    cnnx.quantize(float_path, path, DIGITS, to=to, threads=1)
    assert cnnx.verify(path).passed
    report = cnnx.verify(path, SOURCE, DIGITS)
    assert report.passed
    assert "points of top-1 agreement" in {check.unit for check in report.checks}


def test_notes_unchecked_accuracy_without_samples(int8_path):
    report = cnnx.verify(int8_path, SOURCE)
    assert report.passed
    assert "integer steps" in {check.unit for check in report.checks}
    assert any("requires `data`" in note for note in report.notes)


def test_different_source_fails_without_samples(int8_path):
    other = keras.models.clone_model(keras.saving.load_model(SOURCE))
    assert cnnx.verify(int8_path, other).first_mismatch.stage == "conversion"


def test_corrupt_weights_exceed_stored_tolerance(int8_path):
    corrupt_path = save_edited_copy(
        int8_path, lambda model: mutate_last_weight(model, "int8", np.negative)
    )
    failed = [
        check for check in cnnx.verify(corrupt_path, SOURCE, DIGITS).checks if not check.passed
    ]
    assert {check.stage for check in failed} == {"conversion"}
    assert "points of top-1 agreement" in {check.unit for check in failed}


def test_localizes_runtime_error_of_one_lsb(int8_path, monkeypatch):
    model = load_model(int8_path)
    node = runtime_checks.find_activation_quantizers(model)[1]

    class OffByOne(Session):
        def run(self, feeds):
            outputs = super().run(feeds)
            quantized = outputs[node.outputs[0].name]
            quantized.flat[quantized.argmin()] += 1
            return outputs

    def find_failing_layers():
        checks = verifier.check_runtime(model, session, [{session.inputs[0].name: DIGITS[:2]}])
        return [check.layer for check in checks if not check.passed]

    session = Session(int8_path)
    assert find_failing_layers() == []
    monkeypatch.setattr(runtime_checks, "Session", OffByOne)
    assert find_failing_layers()[0] == node.name.rsplit("/", 1)[0]


@pytest.mark.parametrize(("to", "dtype"), [("int8", "int8"), ("fp16", "float16")])
def test_detects_runtime_with_different_weights(to, dtype, float_path, tmp_path):
    path = tmp_path / "low.onnx"
    cnnx.quantize(float_path, path, DIGITS, to=to, threads=1)
    session = Session(
        save_edited_copy(path, lambda model: mutate_last_weight(model, dtype, np.negative))
    )
    checks = verifier.check_runtime(load_model(path), session, [{session.inputs[0].name: DIGITS}])
    failed = [check for check in checks if not check.passed]
    assert failed
    assert all(check.max_absolute_error > 0 and check.max_relative_error > 0 for check in failed)


def test_rejects_corrupt_metadata(int8_path):
    def corrupt_metadata(model):
        next(entry for entry in model.metadata_props if entry.key == QUANTIZATION_KEY).value = "[1]"

    with pytest.raises(cnnx.CnnxError, match=r"'cnnx\.quantization' is corrupt"):
        cnnx.verify(save_edited_copy(int8_path, corrupt_metadata))


def test_applies_default_tolerance_without_metadata(float_path, tmp_path):
    path = tmp_path / "static.onnx"
    write_ort_int8(float_path, path, [{Session(float_path).inputs[0].name: DIGITS}])
    with pytest.raises(cnnx.CnnxError, match="`data`"):
        cnnx.verify(path, SOURCE)
    report = cnnx.verify(path, SOURCE, DIGITS)
    assert any("default of 1 point" in note for note in report.notes)
    assert all(check.passed for check in report.checks if check.stage == "conversion")


def test_quantized_original_is_not_added_quantization(int8_path, float_path):
    model = load_model(int8_path)
    assert verifier.has_added_quantization(model, load_model(float_path))
    assert not verifier.has_added_quantization(model, load_model(int8_path))
