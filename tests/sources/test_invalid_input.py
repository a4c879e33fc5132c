"""Invalid input exits with status 2 and a short message with the cause and the next step."""

import gzip
import io
import pickle
import subprocess
import sys
import zipfile

import keras
import pytest
import tensorflow as tf

import cnnx
from cnnx.sources.format_detection import detect_format
from tests.helpers import ROOT
from tests.sources.model_files import SAVERS, write_file
from tools.fuzz_model_files import fuzz_model_file

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
ONNX_BYTES = bytes.fromhex("08083a080a0622044e65672142021012")


def create_archive(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", compression, compresslevel=1) as file:
        for name, data in members.items():
            file.writestr(name, data)
    return content.getvalue()


NON_MODEL_FILES = {
    "empty.h5": (b"", "is empty"),
    "pointer.keras": (LFS_POINTER, "git lfs pull"),
    "torch.pt": (create_archive({"model/data.pkl": b""}), "PyTorch"),
    "old_torch.pth": (pickle.dumps({}, 2), "PyTorch"),
    "exported.pb": (ONNX_BYTES, "already an ONNX file"),
    "photos.zip": (create_archive({"cat.jpg": b""}), "not a Keras model"),
    "model.tar.gz": (gzip.compress(b"model"), "Unpack it"),
    "page.h5": ("<!DOCTYPE html><html>", "web page"),
    "settings.json": ('{"epochs": 3}', "not a Keras model"),
    "notes.txt": ("import os", "not a model"),
}


@pytest.fixture
def export_error(cli, out):
    """A function that runs a failing export, checks that `out` is intact and returns the error."""

    def run_export(*arguments):
        out.write_text("the earlier export")
        result = cli("export", "-o", out, *arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert out.read_text() == "the earlier export"
        message = result.stderr[result.stderr.index("Error: ") :]
        assert message.count("\n") <= 4
        return message

    return run_export


@pytest.mark.parametrize("name", NON_MODEL_FILES)
def test_rejects_non_model_file(name, tmp_path, export_error):
    content, cause = NON_MODEL_FILES[name]
    assert cause in export_error(write_file(tmp_path / name, content))


def test_rejects_invalid_paths_without_importing_tensorflow(saved, tmp_path):
    paths = [write_file(tmp_path / name, content) for name, (content, _) in NON_MODEL_FILES.items()]
    paths += [tmp_path / "missing", saved("keras2_json").with_name("weights.h5")]
    for model_format in ("keras3_keras", "keras2_h5", "graph"):
        paths.append(write_file(tmp_path / model_format, saved(model_format).read_bytes()[:300]))
    script = f"""
import sys, cnnx
calls = [(path, "out.onnx") for path in sys.argv[1:]] + [({str(saved("graph"))!r}, "no/out.onnx")]
for call in calls:
    try:
        cnnx.export(*call)
    except cnnx.CnnxError:
        print("tensorflow" in sys.modules)
"""
    result = subprocess.run(
        [sys.executable, "-c", script, *paths], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["False"] * (len(paths) + 1)


def test_rejects_missing_file_and_empty_directory(tmp_path, export_error):
    assert "No such file" in export_error(tmp_path / "missing.h5")
    assert "is a directory" in export_error(tmp_path)


@pytest.mark.parametrize("model_format", SAVERS)
def test_rejects_each_truncated_model_file(model_format, copied, export_error):
    source = copied(model_format)
    files = [file for file in source.parent.rglob("*") if file.is_file()]
    for file in (f for f in files if f.name not in ("checkpoint", "fingerprint.pb")):
        content = file.read_bytes()
        write_file(file, content[: len(content) // 3])
        assert "again" in export_error(source)
        write_file(file, content)


def test_rejects_weights_without_model(copied, export_error):
    model = copied("keras2_json")
    assert f"cnnx export {model} --weights" in export_error(model.with_name("weights.h5"))
    (meta := copied("checkpoint")).unlink()
    assert "weights but no model" in export_error(meta.with_suffix(".index"))


def test_rejects_weights_of_different_model(saved, tmp_path, export_error):
    other = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    other.save_weights(weights := tmp_path / "other.weights.h5")
    assert "do not match the model" in export_error(saved("keras3_json"), "--weights", weights)


def test_rejects_archive_above_unpacked_size_limit(tmp_path, export_error):
    members = {"config.json": "{}", "metadata.json": "{}", "model.weights.h5": bytes(257 << 20)}
    source = write_file(tmp_path / "m.keras", create_archive(members, zipfile.ZIP_DEFLATED))
    assert "The limit is 256 MiB" in export_error(source)


@pytest.mark.parametrize("model_format", ["keras3_keras", "tf2_saved_model", "graph", "tflite"])
def test_suggests_closest_match_for_unknown_name(model_format, saved, export_error):
    assert "Did you mean 'logits'" in export_error(saved(model_format), "--outputs", "logist")
    assert "Did you mean 'image'" in export_error(saved(model_format), "--shape", "imgae=1,6,6,3")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shape 1,0,6,3", "'0' is not a valid dimension"),
        ("--shape 1,6,6,7", "--shape"),
        ("--inputs image:0[1,6,6,3]", "--shape image:0=1,6,6,3"),
        ("--outputs logits:3", "no output 3"),
        ("--set image=abc", "Cannot set image"),
        ("--opset 7", "Choose from 11"),
        ("--signature serve", "Omit --signature"),
        ("--pixel-scale bright", "bright"),
        ("--data missing.npy", "missing.npy"),
    ],
)
def test_rejects_invalid_flag_value(flags, cause, saved, export_error):
    assert cause in export_error(saved("graph"), *flags.split())


def test_reports_line_number_of_build_error(tmp_path, export_error):
    assert "line 2 failed with KeyError" in export_error(
        write_file(tmp_path / "net.py", "def build():\n    return {}['model']")
    )


class ShapeMismatchModel(keras.Model):
    def call(self, x):
        return x @ tf.ones((7, 2))


@pytest.mark.parametrize(
    "source",
    [
        lambda: tf.function(lambda x: x.numpy(), [tf.TensorSpec((None, 3))]),
        lambda: tf.function(lambda x: x.numpy()),
        ShapeMismatchModel,
    ],
)
def test_rejects_untraceable_model(source, out):
    with pytest.raises(cnnx.CnnxError, match="cannot trace the model"):
        cnnx.export(source(), out, data=tf.ones((2, 3)).numpy())


@pytest.mark.parametrize("model_format", SAVERS)
def test_detection_accepts_or_rejects_mutated_files(model_format, copied):
    outcomes = set(fuzz_model_file(copied(model_format), detect_format, mutation_count=40))
    assert outcomes == {"accepted", "rejected"}


@pytest.mark.parametrize("model_format", ["checkpoint", "graph", "tflite"])
def test_export_accepts_or_rejects_mutated_graphs(model_format, copied, out):
    outcomes = set(
        fuzz_model_file(
            copied(model_format), lambda path: cnnx.export(path, out), mutation_count=15
        )
    )
    assert outcomes <= {"accepted", "rejected"}
