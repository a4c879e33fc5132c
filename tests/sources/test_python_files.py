"""A Python source configures TensorFlow through the environment, as under `python model.py`."""

import json
import sys

import numpy as np
import onnx
import pytest

import cnnx
from cnnx.sources.tensorflow_import import defer_tensorflow_import, import_tensorflow
from tests.helpers import run_cli_subprocess

LEGACY_MODEL = """
import importlib.util, os, sys
import numpy as np

assert importlib.util.find_spec("tensorflow").origin and "tensorflow" not in sys.modules
os.environ["TF_USE_LEGACY_KERAS"] = "1"
np.random.seed(5)
import tensorflow as tf

assert np.random.random() == np.random.RandomState(5).random()
model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(3)])

def build():
    return model
"""


def read_kernel(path):
    (tensor,) = (tensor for tensor in onnx.load(path).graph.initializer if len(tensor.dims) == 2)
    return onnx.numpy_helper.to_array(tensor)


def test_environment_is_set_before_tensorflow_is_imported(tmp_path, monkeypatch):
    pytest.importorskip("tf_keras").utils.set_random_seed(1)
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    (tmp_path / "model.py").write_text(LEGACY_MODEL)
    result = run_cli_subprocess("export", "model.py", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["source"] == "Keras 2 model from build()"
    assert any("The weights are untrained" in note for note in report["notes"])
    assert all(line.endswith("...") for line in result.stderr.splitlines())

    # The initial weights are the same in a process that has already imported TensorFlow.
    lines = LEGACY_MODEL.replace("tf.keras", "tf_keras").splitlines()
    (tmp_path / "imported.py").write_text("\n".join(["import tf_keras", *lines[-4:]]))
    cnnx.export(tmp_path / "imported.py", tmp_path / "imported.onnx")
    actual, expected = (read_kernel(tmp_path / f"{name}.onnx") for name in ("model", "imported"))
    np.testing.assert_array_equal(actual, expected)


def test_error_says_that_tensorflow_was_already_imported(tmp_path, out, monkeypatch):
    import_tensorflow()
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "0")
    (tmp_path / "model.py").write_text("import os\nos.environ['TF_USE_LEGACY_KERAS'] = '1'\n1 / 0")
    with pytest.raises(cnnx.CnnxError, match="sets TF_USE_LEGACY_KERAS, but this process had"):
        cnnx.export(tmp_path / "model.py", out)


def test_import_hook_is_removed_after_an_error(monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    finders, calls = list(sys.meta_path), []
    with pytest.raises(KeyError), defer_tensorflow_import(lambda: calls.append(1)):
        raise KeyError
    assert sys.meta_path == finders
    assert not calls
