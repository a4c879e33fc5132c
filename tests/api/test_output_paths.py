"""No output of any command replaces an input, or a file of another format."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import cnnx
from cnnx.onnx_io import staged_model
from tests.model_builders import save_text_model
from tests.sources.model_files import LOGITS, assert_output_close

WEIGHTS = np.random.default_rng(0).normal(size=(64, 64)).astype("float32")
SAMPLES = np.random.default_rng(1).random((8, 64), "float32")
NO_BUDGET = {"max_drop": 100, "allow_slower": True}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_matmul("model.onnx")


@pytest.fixture
def force_external_data(monkeypatch):
    monkeypatch.setattr(staged_model, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(staged_model, "_MIN_EXTERNAL_BYTES", 64)


def save_matmul(path, location=None):
    save_text_model(path, "(float[N, 64] x) => (float[N, 64] y)", "y = MatMul(x, w)", w=WEIGHTS)
    if location:
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=location)


def assert_preserved(path, command, message):
    expected = Path(path).read_bytes()
    with pytest.raises(cnnx.CnnxError, match=message):
        command()
    assert Path(path).read_bytes() == expected


@pytest.mark.parametrize(
    ("location", "command"),
    [
        ("weights.bin", lambda: cnnx.verify("external.onnx", report="weights.bin")),
        ("w.html", lambda: cnnx.verify("model.onnx", "external.onnx", report="w.html")),
        ("w.inputs.npz", lambda: cnnx.verify("external.onnx", repro="w.onnx")),
        ("w.csv", lambda: cnnx.run("external.onnx", SAMPLES, "w.csv")),
        ("w.onnx", lambda: cnnx.optimize("external.onnx", "w.onnx")),
        ("w.onnx", lambda: cnnx.quantize("external.onnx", "w.onnx", SAMPLES, **NO_BUDGET)),
    ],
)
def test_output_does_not_overwrite_external_data(location, command):
    save_matmul("external.onnx", location)
    assert_preserved(location, command, "is an input of this command")


@pytest.mark.parametrize(
    "get_data",
    [lambda: {"x": "x.npz"}, lambda: [Path("x.npz")], lambda: ("x.npz",), lambda: np.load("x.npz")],
)
def test_results_do_not_overwrite_data(get_data):
    np.savez("x.npz", x=SAMPLES)
    assert_preserved("x.npz", lambda: cnnx.run("model.onnx", get_data(), "x.npz"), "is an input")


def test_model_does_not_overwrite_data_in_dict():
    np.save("x.npy", SAMPLES)
    assert_preserved(
        "x.npy",
        lambda: cnnx.quantize("model.onnx", "x.npy", {"x": "x.npy"}, **NO_BUDGET),
        "is an input",
    )


def test_results_do_not_overwrite_class_names():
    Path("classes.csv").write_text("\n".join(f"class {index}" for index in range(64)))
    assert_preserved(
        "classes.csv",
        lambda: cnnx.run("model.onnx", SAMPLES, "classes.csv", classes="classes.csv"),
        "is an input",
    )


@pytest.mark.parametrize("name", ["new.keras", "new.h5", "NEW.HDF5", "new.tflite", "link.onnx"])
def test_onnx_is_not_written_under_suffix_of_another_model_format(name):
    Path("link.onnx").symlink_to("new.keras")
    with pytest.raises(cnnx.CnnxError, match="denotes another format"):
        cnnx.optimize("model.onnx", name)
    assert not Path(name).exists()


@pytest.mark.parametrize(
    "model_format",
    ["keras3_keras", "keras2_h5", "keras3_json", "tflite", "graph", "text_graph", "checkpoint"],
)
@pytest.mark.parametrize("name", ["other", "other.onnx"])
def test_onnx_does_not_overwrite_model_of_another_format(model_format, name, saved):
    shutil.copyfile(saved(model_format), name)
    assert_preserved(name, lambda: cnnx.optimize("model.onnx", name), "Cannot write ONNX over")


def test_export_does_not_overwrite_another_keras_model(saved):
    shutil.copyfile(saved("keras3_keras"), "other.keras")
    assert_preserved("other.keras", lambda: cnnx.export(saved("graph"), "other.keras"), "format")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.png", "x.csv", "notes.txt", "weights.bin"])
def test_onnx_and_report_do_not_overwrite_data_file(name):
    np.save("x.npy", SAMPLES)
    np.savez("x.npz", SAMPLES)
    np.savetxt("x.csv", SAMPLES)
    Image.new("RGB", (4, 4)).save("x.png")
    Path("notes.txt").write_text("notes")
    SAMPLES.tofile("weights.bin")
    assert_preserved(name, lambda: cnnx.optimize("model.onnx", name), "Cannot write ONNX over")
    assert_preserved(name, lambda: cnnx.verify("model.onnx", report=name), "Cannot write HTML over")


def test_json_results_do_not_overwrite_keras_configuration(saved):
    shutil.copyfile(saved("keras2_json"), "m.json")
    assert_preserved("m.json", lambda: cnnx.run("model.onnx", SAMPLES, "m.json"), "configuration")


def test_earlier_output_of_same_format_is_replaced():
    Path("truncated.onnx").write_bytes(Path("model.onnx").read_bytes()[:3])
    Path("empty").touch()
    for _ in range(2):
        for name in ("truncated.onnx", "empty", "model.bin"):
            assert cnnx.optimize("model.onnx", name).passed
        for name in ("y.npz", "y.csv", "y.json"):
            assert len(cnnx.run("model.onnx", SAMPLES, name)["y"]) == len(SAMPLES)
        assert cnnx.verify("model.onnx", report="report.txt").passed


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_linked_external_data_loads_as_in_onnxruntime(link, tmp_path, cli):
    for directory in ("blobs", "snapshot"):
        Path(directory).mkdir()
    save_matmul("blobs/model.onnx", "weights.bin")
    for index, name in enumerate(("model.onnx", "weights.bin")):
        link(Path("snapshot", name), Path("blobs", name).rename(tmp_path / f"blobs/{index}"))
    path = "snapshot/model.onnx"
    for provider in ("cpu", "reference"):
        actual = cnnx.run(path, SAMPLES, provider=provider)["y"]
        np.testing.assert_allclose(actual, SAMPLES @ WEIGHTS, atol=1e-5)
    assert cnnx.verify(path).passed
    assert cnnx.optimize(path, "optimized.onnx").passed
    assert cnnx.quantize(path, "int8.onnx", SAMPLES, **NO_BUDGET).lowered == 1
    assert cli("inspect", path).exit_code == 0


def test_export_through_symlink_loads_from_both_paths(force_external_data, saved):
    Path("store").mkdir()
    Path("link.onnx").symlink_to("store/target.onnx")
    cnnx.export(saved("graph"), "link.onnx", outputs="features")
    cnnx.export(saved("graph"), "link.onnx")
    for path in (Path("link.onnx"), Path("store/target.onnx")):
        assert_output_close(path, LOGITS)
        assert len(list(path.parent.glob("*.data"))) == 1
    assert Path("link.onnx").is_symlink()


def test_weights_of_copied_model_are_not_deleted(force_external_data, saved):
    cnnx.export(saved("graph"), "large.onnx")
    shutil.copyfile("large.onnx", "backup.onnx")
    cnnx.export(saved("graph"), "large.onnx", outputs="features")
    assert_output_close("backup.onnx", LOGITS)
