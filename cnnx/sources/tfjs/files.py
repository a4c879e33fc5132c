"""Find and validate the files of a TensorFlow.js model, without TensorFlow."""

import json
import posixpath
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from cnnx.errors import CnnxError
from cnnx.file_io import map_file, read_file_header
from cnnx.messages import format_list
from cnnx.sources.formats import DetectedModel, ModelFormat
from cnnx.sources.keras.file_formats import check_config_size, check_unpacked_size, wrap_errors
from cnnx.sources.tfjs.manifest import Weight, WeightGroup

_TOPOLOGY_KEY = b'"modelTopology"'


@dataclass(frozen=True)
class TfjsModel:
    document: dict[str, Any]  # The content of model.json.
    groups: tuple[WeightGroup, ...]
    read_shard: Callable[[str], bytes]

    def read_weights(self) -> dict[str, Weight]:
        """Return the weights by name, in manifest order and without the optimizer's state."""
        weights: dict[str, Weight] = {}
        for group in self.groups:
            for weight in group.decode_weights(b"".join(map(self.read_shard, group.paths))):
                if weight.spec.is_optimizer_state:
                    continue
                previous = weights.setdefault(weight.spec.name, weight)
                # The converter repeats a constant that a graph shares with its initializer.
                if previous is not weight and not np.array_equal(previous.stored, weight.stored):
                    raise ValueError(f"two different weights are named {weight.spec.name!r}")
        return weights


def is_model_json(path: Path) -> bool:
    return map_file(path).find(_TOPOLOGY_KEY) >= 0


def read_model_json(path: Path) -> DetectedModel:
    check_config_size(path, path.stat().st_size)

    def get_shard_size(name: str) -> int:
        shard = path.parent / name
        # A download cache may link both model.json and its shards to one other directory.
        directories = (path.parent.resolve(), path.resolve().parent)
        if not any(map(shard.resolve().is_relative_to, directories)):
            raise _make_outside_error(path, name)
        if not shard.exists():
            raise _make_missing_error(path, name)
        if shard.is_file() and not shard.stat().st_size:
            return 0
        read_file_header(shard)
        return shard.stat().st_size

    with wrap_errors(path, ModelFormat.TFJS.value):
        model = _parse_model(
            path, path.read_bytes(), get_shard_size, lambda name: (path.parent / name).read_bytes()
        )
    shards = (path.parent / name for group in model.tfjs.groups for name in group.paths)
    return replace(model, shards=tuple(shards))


def read_archive(path: Path) -> DetectedModel | None:
    """Return the model in the zip file `path`, or None if it has no TensorFlow.js model."""
    with wrap_errors(path, "zip archive"), zipfile.ZipFile(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        names = [name for name in sizes if name.lower().endswith(".json")]
        if not names or {"config.json", "metadata.json"} <= set(names):  # A .keras file.
            return None
        check_unpacked_size(path, archive)
        for name in names:
            check_config_size(path, sizes[name])
        names = [name for name in names if _TOPOLOGY_KEY in archive.read(name)]
        if len(names) > 1:
            raise CnnxError(f"{path} has several models: {format_list(names)}. Unpack it first.")
        if not names:
            return None
        content = archive.read(names[0])

    def get_member_name(name: str) -> str:
        return posixpath.normpath(posixpath.join(posixpath.dirname(names[0]), name))

    def get_shard_size(name: str) -> int:
        if get_member_name(name) not in sizes:
            raise _make_missing_error(path, name)
        return sizes[get_member_name(name)]

    def read_shard(name: str) -> bytes:
        with zipfile.ZipFile(path) as archive:
            return archive.read(get_member_name(name))

    with wrap_errors(path, ModelFormat.TFJS.value):
        return _parse_model(path, content, get_shard_size, read_shard)


def _parse_model(
    path: Path,
    content: bytes,
    get_shard_size: Callable[[str], int],
    read_shard: Callable[[str], bytes],
) -> DetectedModel:
    document = json.loads(content)
    if not isinstance(document.get("modelTopology"), dict):
        raise CnnxError(f"{path} has no modelTopology. Pass the model.json of a complete model.")
    try:
        groups = tuple(map(WeightGroup.parse, document["weightsManifest"]))
    except KeyError as error:
        raise ValueError(f"the key {error} is missing") from error
    names = [name for group in groups for name in group.paths]
    for name in names:
        windows_path = PureWindowsPath(name)  # It parses the separators of both platforms.
        if windows_path.anchor or ".." in windows_path.parts or "://" in name:
            raise _make_outside_error(path, name)
    # Repeating a shard would make a small model allocate any amount of memory.
    if len(set(map(posixpath.normpath, names))) < len(names):
        raise ValueError("its weights manifest lists a shard twice")
    for group in groups:
        group.check_size(sum(map(get_shard_size, group.paths)))
    return DetectedModel(ModelFormat.TFJS, path, tfjs=TfjsModel(document, groups, read_shard))


def _make_outside_error(path: Path, name: str) -> CnnxError:
    return CnnxError(
        f"{path} was not loaded: its shard {name!r} is outside the model's directory. "
        "Copy the shard into that directory, and list its file name in weightsManifest."
    )


def _make_missing_error(path: Path, name: str) -> CnnxError:
    return CnnxError(
        f"The weights of {path} are missing: the shard {name!r} does not exist. "
        "Copy all files that its weightsManifest lists into the model's directory."
    )
