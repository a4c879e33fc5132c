"""Detect a KerasHub preset directory and validate its files, without TensorFlow."""

import json
from pathlib import Path
from typing import Any

from cnnx.errors import CnnxError, summarize_error
from cnnx.sources.formats import DetectedModel, ModelFormat, make_corruption_error
from cnnx.sources.keras.file_formats import MAX_CONFIG_BYTES, WEIGHTS_MEMBER, check_weights_file

BACKBONE_CONFIG, TASK_CONFIG, TASK_WEIGHTS = "config.json", "task.json", "task.weights.h5"
HUB_PACKAGES = ("keras_hub", "keras_nlp")  # KerasNLP is the former name of KerasHub.
_SHARD_INDEX = "model.weights.json"


def detect_preset(path: Path, has_other_weights: bool) -> DetectedModel | None:
    """Return the preset of which `path` is config.json or task.json, or None.

    Its `keras_config` maps those two file names to their contents.
    """
    directory = path.parent
    if path.name not in (BACKBONE_CONFIG, TASK_CONFIG) or not _is_preset(directory):
        return None
    if not (directory / BACKBONE_CONFIG).is_file():
        raise _make_missing_file_error(directory / BACKBONE_CONFIG)
    files = _list_files(directory)
    # In a Hugging Face cache, every file is a symlink into one directory of blobs.
    roots = directory.resolve(), (directory / BACKBONE_CONFIG).resolve().parent
    for file in files:
        if not (file.resolve().is_relative_to(roots[0]) or file.resolve().parent == roots[1]):
            raise CnnxError(
                f"{directory} was not loaded: {file} links to a file outside the preset. "
                "Replace the link with a copy of the file."
            )
    configs = {
        name: _read_object_config(directory / name)
        for name in (BACKBONE_CONFIG, TASK_CONFIG)
        if (directory / name).is_file()
    }
    for file in files:
        if file.name.endswith(".weights.h5"):
            check_weights_file(file)
    if not has_other_weights:
        for name in _list_backbone_weights(directory):
            if directory / name not in files:
                raise _make_missing_file_error(directory / name)
    kind = ModelFormat.KERAS_HUB_PRESET
    return DetectedModel(kind, directory / BACKBONE_CONFIG, keras_version="3", keras_config=configs)


def _list_files(directory: Path) -> list[Path]:
    names = BACKBONE_CONFIG, TASK_CONFIG, _SHARD_INDEX, "*.weights.h5", "assets", "assets/**/*"
    return [file for pattern in names for file in sorted(directory.glob(pattern))]


def _is_preset(directory: Path) -> bool:
    try:
        metadata = _read_json(directory / "metadata.json")
    except CnnxError, OSError:
        return any(_has_hub_class(directory / name) for name in (TASK_CONFIG, BACKBONE_CONFIG))
    # An unzipped .keras file has the same file names, but no such entry.
    return any(f"{package}_version" in metadata for package in HUB_PACKAGES)


def _has_hub_class(path: Path) -> bool:
    try:
        return str(_read_json(path).get("module")).partition(".")[0] in HUB_PACKAGES
    except CnnxError, OSError:
        return False


def _list_backbone_weights(directory: Path) -> list[str]:
    index = directory / _SHARD_INDEX
    if (directory / WEIGHTS_MEMBER).is_file() or not index.is_file():
        return [WEIGHTS_MEMBER]
    if not isinstance(weight_map := _read_json(index).get("weight_map"), dict):
        raise make_corruption_error(index, "shard index", "it has no weight_map")
    groups = (names if isinstance(names, list) else [names] for names in weight_map.values())
    shard_names = list(dict.fromkeys(str(name) for names in groups for name in names))
    for name in shard_names:
        if Path(name).name != name or not name.endswith(".weights.h5"):
            raise make_corruption_error(index, "shard index", f"{name!r} is not a shard's name")
    return shard_names


def _read_object_config(path: Path) -> dict[str, Any]:
    config = _read_json(path)
    has_names = {"class_name", "registered_name"} <= config.keys()
    if not has_names or not isinstance(config.get("config"), dict):
        raise make_corruption_error(path, "JSON file", "it describes no Keras object")
    return config


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise make_corruption_error(path, "JSON file", f"it exceeds {MAX_CONFIG_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise make_corruption_error(path, "JSON file", summarize_error(error)) from error
    if not isinstance(content, dict):
        raise make_corruption_error(path, "JSON file", "it contains no object")
    return content


def _make_missing_file_error(path: Path) -> CnnxError:
    return CnnxError(f"The KerasHub preset has no {path}. Save or download the whole directory.")
