"""Commands run on Keras's TensorFlow backend, whichever backend the caller has selected."""

import importlib.util
import os
import pickle
import subprocess
import sys

import pytest

import cnnx
from cnnx.api.backend_process import parent
from cnnx.sources.keras.backends.pickling import serialize_value
from cnnx.sources.keras.backends.selection import get_keras_backend
from tests.helpers import ROOT

JAX_SCRIPT = """
import os
os.environ["KERAS_BACKEND"] = "jax"
import keras
def build():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
"""


def run_python(directory, backend, *arguments):
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": search_path}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def unimported_keras(monkeypatch, tmp_path):
    """Simulate a caller that has selected JAX in keras.json, and has not imported Keras."""
    (tmp_path / "keras.json").write_text('{"backend": "jax"}')
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    monkeypatch.delitem(sys.modules, "keras", raising=False)


@pytest.fixture
def keras_file(saved):
    return saved("keras3_keras")


class TestSavedKerasFiles:
    def test_keras_backend_variable_is_ignored_for_a_file(self, keras_file, tmp_path, out):
        run_python(tmp_path, "jax", "-m", "cnnx", "export", keras_file, "-o", out)
        assert out.is_file()


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_caller_on_other_backend(backend, tmp_path):
    if backend != "numpy" and importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    run_python(tmp_path, backend, ROOT / "tests/api/backend_caller.py")


def test_backend_variable_overrides_config_file(unimported_keras, monkeypatch, tmp_path):
    assert get_keras_backend() == "jax"
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    assert get_keras_backend() == "torch"
    monkeypatch.setenv("KERAS_BACKEND", "")
    assert get_keras_backend() == "jax"
    (tmp_path / "keras.json").write_text("{")
    assert get_keras_backend() == "tensorflow"


def test_exception_in_progress_cancels_export(unimported_keras, tmp_path):
    """The source also selects another backend itself, as the examples on keras.io do."""
    (source := tmp_path / "net.py").write_text(JAX_SCRIPT)

    def cancel_before_write(event):
        if event.stage == "Writing":
            raise KeyboardInterrupt

    (output_directory := tmp_path / "output").mkdir()
    environment = dict(os.environ)
    with pytest.raises(KeyboardInterrupt):
        cnnx.export(source, output_directory / "model.onnx", progress=cancel_before_write)
    assert not list(output_directory.iterdir())
    assert "keras" not in sys.modules and os.environ == environment


def test_invalid_input_starts_no_process(unimported_keras, monkeypatch, tmp_path):
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(cnnx.CnnxError, match=r"missing\.keras"):
        cnnx.export(tmp_path / "missing.keras")


def test_crash_of_child_process_is_reported(keras_file, unimported_keras, monkeypatch, out):
    monkeypatch.setitem(parent._CHILD_ENVIRONMENT, "PYTHONHASHSEED", "invalid")
    with pytest.raises(cnnx.CnnxError, match="exited with status 1"):
        cnnx.export(keras_file, out)


def test_error_keeps_its_class_and_attributes():
    error = cnnx.UnsupportedOpsError({"Lgamma": ["layer"]}, {})
    restored = pickle.loads(serialize_value(error))
    assert (type(restored), str(restored)) == (type(error), str(error))
    assert restored.layers_by_op == {"Lgamma": ["layer"]}
