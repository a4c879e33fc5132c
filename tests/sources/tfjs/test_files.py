"""Find a TensorFlow.js model's files, and reject an invalid manifest before loading the model."""

import zipfile

import numpy as np
import pytest

import cnnx
from cnnx.sources.format_detection import detect_format
from cnnx.sources.tfjs.manifest import WeightGroup
from tests.sources.tfjs.model_writer import edit_model, write_model

WEIGHTS = {"text": np.array([b"ab", b""], object), "matrix": np.arange(60.0).reshape(6, 10)}
SHARDS = [f"group1-shard{number}.bin" for number in (1, 2, 3)]


@pytest.fixture
def source(tmp_path):
    (directory := tmp_path / "model").mkdir()
    return write_model(directory, {"node": []}, {"matrix": WEIGHTS["matrix"]})


def test_directory_resolves_to_the_model_among_other_json_files(tmp_path):
    source = write_model(tmp_path, {"node": []}, WEIGHTS).rename(tmp_path / "my-model.json")
    (tmp_path / "config.json").write_text("{}")
    detected = detect_format(tmp_path)
    assert detected.list_files() == [source, *(tmp_path / name for name in SHARDS)]
    for name, weight in detected.tfjs.read_weights().items():
        np.testing.assert_array_equal(weight.dequantize(), WEIGHTS[name])


def test_quantized_integers_round_ties_up():
    quantization = {"dtype": "uint8", "scale": 0.5, "min": -1}
    entry = {"name": "w", "shape": [3], "dtype": "int32", "quantization": quantization}
    (weight,) = WeightGroup.parse({"paths": [], "weights": [entry]}).decode_weights(b"\0\1\3")
    assert weight.dequantize().tolist() == [-1, 0, 1]


def test_output_cannot_overwrite_a_shard(source):
    content = (shard := source.with_name(SHARDS[1])).read_bytes()
    with pytest.raises(cnnx.CnnxError, match="input"):
        cnnx.export(source, shard)
    assert shard.read_bytes() == content


@pytest.mark.parametrize("name", ["../w.bin", "..\\w.bin", "{}/w.bin", "file://w.bin", "link"])
def test_shard_outside_the_directory_is_rejected(name, source, tmp_path):
    source.with_name("link").symlink_to(source.with_name(SHARDS[0]).rename(tmp_path / "w.bin"))
    paths = [name.format(tmp_path), *SHARDS[1:]]
    edit_model(source, lambda document: document["weightsManifest"][0].update(paths=paths))
    with pytest.raises(cnnx.CnnxError, match="outside the model's directory"):
        detect_format(source)


def test_links_of_a_download_cache_are_followed(source, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in source.parent.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert list(detect_format(snapshot).tfjs.read_weights()) == ["matrix"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [10**9, 10**9]}, "declares 4,000,000,000,000,000,000 bytes.*not 240"),
        ({"shape": [6, 9]}, "declares 216 bytes.*not 240"),
        ({"shape": [-6, -10]}, "invalid shape"),
        ({"dtype": "object"}, "has dtype 'object'"),
        ({"quantization": {"dtype": "uint8"}}, "'scale' is missing"),
    ],
)
def test_invalid_weight_entry_is_rejected(changes, message, source):
    edit_model(source, lambda x: x["weightsManifest"][0]["weights"][0].update(changes))
    with pytest.raises(cnnx.CnnxError, match=message):
        detect_format(source)


def test_repeated_shard_is_rejected(source):
    paths = [SHARDS[0], f"./{SHARDS[0]}", SHARDS[2]]
    edit_model(source, lambda document: document["weightsManifest"][0].update(paths=paths))
    with pytest.raises(cnnx.CnnxError, match="lists a shard twice"):
        detect_format(source)


def test_missing_shard_is_named(source, tmp_path):
    source.with_name(SHARDS[2]).unlink()
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        for file in source.parent.iterdir():
            archive.write(file, file.name)
    for path in (source, tmp_path / "model.zip"):
        with pytest.raises(cnnx.CnnxError, match=f"the shard '{SHARDS[2]}' does not exist"):
            detect_format(path)


def test_git_lfs_pointer_as_a_shard_is_named(source):
    source.with_name(SHARDS[0]).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(cnnx.CnnxError, match="Git LFS pointer"):
        detect_format(source)
