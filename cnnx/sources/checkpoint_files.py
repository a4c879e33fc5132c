"""Find a checkpoint's graph and variables from any one of its files, without TensorFlow."""

import codecs
import os
import re
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from cnnx.errors import CnnxError
from cnnx.file_io import read_file_header
from cnnx.messages import format_list, format_option
from cnnx.sources.formats import DetectedModel, ModelFormat, make_corruption_error

_DATA_SUFFIX = re.compile(r"\.(index|data-\d{5}-of-\d{5})$")
_LATEST = re.compile(rb"""^(?:\xef\xbb\xbf)?\s*model_checkpoint_path\s*:\s*["'](.+)["']""", re.M)
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # Ends an index, or a checkpoint before TF 0.12.
_MAX_STATE_BYTES = 1 << 14


def find_checkpoint_prefix(path: Path) -> Path | None:
    """Return the prefix if `path` is a prefix, an index, a data shard or a `checkpoint` file."""
    if not path.is_file():
        return path if Path(f"{path}.index").exists() or Path(f"{path}.meta").exists() else None
    if _DATA_SUFFIX.search(path.name):
        return path.with_name(_DATA_SUFFIX.sub("", path.name))
    if match := _LATEST.search(read_file_header(path, _MAX_STATE_BYTES)):
        # The recorded directory is often on the training machine, so use only the file name.
        return path.parent / PureWindowsPath(_decode_path(path, match[1])).name
    return path if _is_table(path) else None


def find_graph_file(prefix: Path) -> Path:
    """Return the graph file for `prefix`; checkpoints of many steps often share one `.meta`."""
    directory = prefix.parent
    for file in (directory / ".." / name for name in ("saved_model.pb", "saved_model.pbtxt")):
        if prefix.name == "variables" and file.is_file():
            return file
    stems = (prefix.name, re.sub(r"-\d+$", "", prefix.name))
    graphs = [file for stem in stems if (file := directory / f"{stem}.meta").is_file()][:1]
    graphs = graphs or sorted(directory.glob("*.meta"))
    if len(graphs) == 1:
        return graphs[0]
    option = format_option("weights", str(prefix))
    if graphs:
        names = format_list([file.name for file in graphs])
        raise CnnxError(f"{directory} has several graph files: {names}. Export one, with {option}.")
    raise CnnxError(
        f"{prefix} contains weights but no model: {prefix.name}.meta does not exist.\n"
        f"Export a Python file whose build() returns the model, with {option}."
    )


def resolve_checkpoint(model: DetectedModel, weights: Path | None) -> DetectedModel:
    if weights is not None:
        prefix = _find_prefix(weights) if weights.is_dir() else find_checkpoint_prefix(weights)
        if prefix is None:
            read_file_header(weights)
            raise CnnxError(f"{weights} is not a checkpoint. Pass its prefix or its .index file.")
        return replace(model, weights=_validate_prefix(prefix))
    if model.format is ModelFormat.SAVED_MODEL:
        prefix = model.path.parent / "variables" / "variables"
        has_variables = any(prefix.parent.glob("*"))
        return replace(model, weights=_validate_prefix(prefix) if has_variables else None)
    stem = model.path.with_suffix("")
    is_saved = Path(f"{stem}.index").exists() or _is_table(stem)
    prefix = model.weights or (stem if is_saved else _find_prefix(model.path.parent) or stem)
    return replace(model, weights=_validate_prefix(prefix))


def _find_prefix(directory: Path) -> Path | None:
    if (state := directory / "checkpoint").is_file():
        return find_checkpoint_prefix(state)
    indexes = sorted(directory.glob("*.index"))
    if len(indexes) > 1:
        names, option = format_list([file.name for file in indexes]), format_option("weights")
        raise CnnxError(f"{directory} has several checkpoints: {names}. Select one with {option}.")
    return indexes[0].with_suffix("") if indexes else None


def _validate_prefix(prefix: Path) -> Path:
    if _is_table(prefix):
        return prefix
    index = Path(f"{prefix}.index")
    shards = [p for p in prefix.parent.iterdir() if p.name.startswith(f"{prefix.name}.data-")]
    if not index.is_file() or not shards:
        missing = f"{prefix}.data-00000-of-00001" if index.is_file() else index
        raise CnnxError(
            f"The model's variables are missing: {missing} does not exist. "
            f"Copy all checkpoint files, or specify the checkpoint with {format_option('weights')}."
        )
    for file in (index, *(shard for shard in shards if shard.stat().st_size)):
        read_file_header(file)
    if not _is_table(index):
        raise make_corruption_error(index, "checkpoint index")
    return prefix


def _is_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_TABLE_MAGIC)))
        return file.read() == _TABLE_MAGIC


def _decode_path(path: Path, text: bytes) -> str:
    try:
        name = os.fsdecode(codecs.decode(text, "unicode_escape").encode("latin-1"))
    except UnicodeError as error:
        raise make_corruption_error(path, "checkpoint state file") from error
    if "\0" in name or not PureWindowsPath(name).name:
        raise make_corruption_error(path, "checkpoint state file")
    return name
