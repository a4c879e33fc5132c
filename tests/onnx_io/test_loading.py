import numpy as np
import onnx
import onnx_ir as ir
import pytest

from cnnx import reference
from cnnx.errors import CnnxError
from tests.reference.model_builders import parse_model

W = np.arange(4, dtype=np.float32)


@pytest.fixture
def path(tmp_path):
    """The path of a model whose external data is `w.bin` in the same directory."""
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    model = parse_model("g () => (y) { y = Neg(w) }", w=W)
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_loads_external_data_from_model_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    for model in (path, path.name, ir.load(path), ir.load(path.name)):
        np.testing.assert_array_equal(reference.run(model, {})["y"], -W)


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_rejects_external_data_outside_model_directory(path, route):
    moved = path.with_name("w.bin").rename(path.parent.parent / "w.bin")
    path.with_name("link.bin").symlink_to(moved)
    model = onnx.load(path, load_external_data=False)
    location = {"relative": "../w.bin", "absolute": str(moved), "link": "link.bin"}[route]
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(CnnxError, match="outside the model's directory"):
        reference.run(path, {})


def test_external_data_requires_model_path_and_file(path):
    with pytest.raises(CnnxError, match="Pass the model's path"):
        reference.run(onnx.load(path, load_external_data=False), {})
    path.with_name("w.bin").unlink()
    with pytest.raises(CnnxError, match="Cannot read the tensor 'w'"):
        reference.run(path, {})


@pytest.mark.parametrize("content", [None, b"", b"not a model"])
def test_rejects_invalid_model_file(tmp_path, content):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(CnnxError, match=r"m\.onnx"):
        reference.run(tmp_path / "m.onnx", {})
