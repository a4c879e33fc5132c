"""KerasHub preset directories. Only the tests that take `hub` need the library."""

import json
import shutil
import sys

import h5py
import numpy as np
import pytest

import cnnx
from cnnx.sources.format_detection import detect_format
from cnnx.sources.formats import ModelFormat
from tests.helpers import run_onnxruntime

BACKBONE = {
    "module": "keras_hub.src.models.vit.vit_backbone",
    "class_name": "ViTBackbone",
    "registered_name": "keras_hub>ViTBackbone",
    "config": {},
}
IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 8, 8, 3)).astype("float32")


@pytest.fixture
def minimal_preset(tmp_path):
    (directory := tmp_path / "preset").mkdir()
    (directory / "config.json").write_text(json.dumps(BACKBONE))
    h5py.File(directory / "model.weights.h5", "w").close()
    return directory


@pytest.fixture(scope="module")
def hub():
    return pytest.importorskip("keras_hub")


@pytest.fixture(scope="module")
def task(hub):
    converter = hub.layers.ViTImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = hub.models.ViTImageClassifierPreprocessor(converter)
    backbone = hub.models.ViTBackbone((8, 8, 3), (4, 4), 1, 2, 8, 8)
    return hub.models.ViTImageClassifier(backbone, 3, preprocessor=preprocessor)


@pytest.fixture
def preset(task, tmp_path):
    task.save_to_preset(str(tmp_path / "preset"))
    return tmp_path / "preset"


def write_shard_index(directory, name):
    (directory / "model.weights.h5").rename(directory.parent / "model.weights.h5")
    (directory / "model.weights.json").write_text(json.dumps({"weight_map": {"/layers": [name]}}))


def write_external_link(directory):
    with h5py.File(directory / "task.weights.h5", "w") as file:
        file["layers"] = h5py.ExternalLink("other.h5", "/")


def link_asset(directory):
    (directory.parent / "other.txt").write_text("word")
    (directory / "assets/tokenizer").mkdir(parents=True)
    (directory / "assets/tokenizer/vocabulary.txt").symlink_to(directory.parent / "other.txt")


def link_asset_directory(directory):
    (directory / "assets").mkdir()
    (directory / "assets/tokenizer").symlink_to(directory.parent)


def test_missing_library_gets_installation_command(minimal_preset, monkeypatch, out):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(cnnx.CnnxError, match=r"(?s)is not installed.*pip install .*keras-hub"):
        cnnx.export(minimal_preset, out)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda path: (path / "model.weights.h5").unlink(), r"has no .*model\.weights\.h5"),
        (lambda path: (path / "model.weights.h5").write_text("text"), "contains no Keras weights"),
        (lambda path: (path / "task.json").write_text('{"module"'), r"task\.json is a corrupt"),
        (lambda path: (path / "task.json").write_text("{}"), "describes no Keras object"),
        (lambda path: write_shard_index(path, "model_00000.weights.h5"), "has no .*model_00000"),
        (lambda path: write_shard_index(path, "../model.weights.h5"), "is not a shard's name"),
        (write_external_link, "points to another file"),
        (link_asset, "links to a file outside"),
        (link_asset_directory, "links to a file outside"),
    ],
)
def test_invalid_preset_is_rejected(modify, message, minimal_preset, out):
    modify(minimal_preset)
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.export(minimal_preset, out)


@pytest.mark.parametrize("max_shard_size", [10, 2e-6])
def test_preset_exports_as_its_task(max_shard_size, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "vit_base_patch16_224_imagenet"  # Also the name of a built-in preset.
    task.save_to_preset(name, max_shard_size=max_shard_size)
    assert (tmp_path / name / "model.weights.json").exists() == (max_shard_size < 1)
    assert cnnx.export(name).path == f"{name}.onnx"
    expected = task.predict(IMAGES, verbose=0)
    np.testing.assert_allclose(run_onnxruntime(f"{name}.onnx", IMAGES)[0], expected, atol=1e-5)


def test_preset_without_task_exports_as_backbone(task, preset, out):
    (preset / "task.json").unlink()
    cnnx.export(preset, out)
    np.testing.assert_allclose(run_onnxruntime(out, IMAGES)[0], task.backbone(IMAGES), atol=1e-4)


def test_missing_task_weights_are_rejected(preset, out):
    (preset / "task.weights.h5").unlink()
    with pytest.raises(cnnx.CnnxError, match="is untrained"):
        cnnx.export(preset, out)


def test_hugging_face_cache_layout_is_accepted(minimal_preset, tmp_path):
    blobs = shutil.move(minimal_preset, tmp_path / "blobs")
    minimal_preset.mkdir()
    for name in ("config.json", "model.weights.h5"):
        (minimal_preset / name).symlink_to(f"{blobs}/{name}")
    assert detect_format(minimal_preset).format is ModelFormat.KERAS_HUB_PRESET


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"class_name": "__lambda__", "config": {}}, "contains Python bytecode"),
        ({"class_name": "Path", "module": "pathlib", "config": {}}, "not an allow-listed Keras"),
        ({"class_name": "function", "config": "keras_hub>version"}, "allow-listed KerasHub"),
        ({"class_name": "GPT2Tokenizer", "config": {"merges": "merges.txt"}}, "from another file"),
        ({"class_name": "BertTokenizer", "config": {"config_file": "/a"}}, "another directory"),
    ],
)
def test_unsafe_configuration_is_rejected(entry, message, preset, out):
    config = json.loads((preset / "task.json").read_text())
    config["config"]["preprocessor"] = entry
    (preset / "task.json").write_text(json.dumps(config))
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.export(preset, out)


def test_text_task_exports_without_its_tokenizer(hub, tmp_path, out):
    tokenizer = hub.models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "word"])
    preprocessor = hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
    backbone = hub.models.BertBackbone(6, 1, 2, 8, 8, max_sequence_length=64)
    hub.models.BertTextClassifier(backbone, 2, preprocessor).save_to_preset(str(tmp_path / "bert"))
    with pytest.raises(cnnx.CnnxError, match="call_only=True"):
        cnnx.export(tmp_path / "bert", out)
    assert cnnx.export(tmp_path / "bert", out, call_only=True).passed
