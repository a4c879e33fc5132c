"""Read the configuration of a Keras file and validate its container, without TensorFlow."""

import errno
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cnnx.errors import CnnxError, summarize_error
from cnnx.file_io import read_file_header
from cnnx.messages import format_list, format_option
from cnnx.sources.command_suggestion import format_export_command
from cnnx.sources.formats import DetectedModel, ModelFormat, make_corruption_error
from cnnx.sources.keras.config_entries import iterate_entries

ZIP_MAGIC, HDF5_MAGIC = b"PK\x03\x04", b"\x89HDF\r\n\x1a\n"
WEIGHTS_MEMBER = "model.weights.h5"
PLACEHOLDER_CLASS = "CnnxPlaceholder"  # It replaces a layer that is not exported.
PYTORCH_MESSAGE = "is a PyTorch file. Export it with torch.onnx.export; cnnx can verify the result."
# Keras stores archive members uncompressed, and trained weights have a low compression ratio.
MAX_UNPACKED_BYTES, MAX_UNPACK_RATIO = 256 << 20, 20
MAX_CONFIG_BYTES = 64 << 20
_WEIGHT_SUFFIXES = (".h5", ".hdf5", ".hdf", ".weights")


def read_archive(path: Path) -> DetectedModel:
    with wrap_errors(path, ModelFormat.KERAS_ARCHIVE.value), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if any(name.endswith("data.pkl") for name in names):
            raise CnnxError(f"{path} {PYTORCH_MESSAGE}")
        # Keras 2 would unpickle weights that are stored as .npz instead.
        if not {"config.json", "metadata.json", WEIGHTS_MEMBER} <= set(names):
            raise CnnxError(
                f"{path} is a zip archive but not a Keras model. Unpack it and pass the extracted "
                "model, or save the model with model.save()."
            )
        check_unpacked_size(path, archive)
        for name in ("config.json", "metadata.json"):
            check_config_size(path, archive.getinfo(name).file_size)
        # Extract the member, because each seek in a zip member reads it again from the start.
        with archive.open(WEIGHTS_MEMBER) as member, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(member, copy)
            with _open_hdf5(path, copy):
                version = json.loads(archive.read("metadata.json")).get("keras_version")
        config = json.loads(archive.read("config.json"))
        return _make_model(ModelFormat.KERAS_ARCHIVE, path, version, config)


def read_hdf5(path: Path) -> DetectedModel:
    with wrap_errors(path, ModelFormat.KERAS_HDF5.value), _open_hdf5(path, path) as file:
        if "model_config" not in file.attrs:
            models = sorted(path.parent.glob("*.json"))
            model = str(models[0]) if len(models) == 1 else "MODEL"
            raise CnnxError(
                f"{path} contains weights but no model. Export the model's JSON file, or a Python "
                f"file that builds it:\n  {format_export_command(model, {'weights': str(path)})}"
            )
        config = json.loads(file.attrs["model_config"])
        return _make_model(ModelFormat.KERAS_HDF5, path, file.attrs.get("keras_version"), config)


def read_json(path: Path, weights: Path | None) -> DetectedModel:
    check_config_size(path, path.stat().st_size)
    with wrap_errors(path, "JSON file"):
        config = json.loads(path.read_text("utf-8-sig"))
        if not {"class_name", "config"} <= set(config):
            raise CnnxError(
                f"{path} is JSON, but not a Keras model or a TensorFlow.js model. Pass the result "
                "of to_json(), or a model.json that has a modelTopology."
            )
        # Keras 3 omits `keras_version`, but an unzipped .keras file records it in metadata.json.
        version = config.get("keras_version", "3" if "module" in config else None)
        if "keras_version" not in config and (sibling := path.with_name("metadata.json")).is_file():
            version = json.loads(sibling.read_bytes()).get("keras_version", version)
    weights = weights or _find_weights(path)
    return _make_model(ModelFormat.KERAS_JSON, path, version, config, weights)


@contextmanager
def copy_with_config(model: DetectedModel) -> Iterator[Path]:
    """Yield a temporary copy of a `.keras` or `.h5` file that contains `model.keras_config`."""
    import h5py

    with tempfile.TemporaryDirectory() as directory:
        with wrap_errors(model.path, model.format.value):
            config = json.dumps(model.keras_config)
            if model.format is ModelFormat.KERAS_ARCHIVE:
                path = Path(directory, "model.keras")
                _copy_archive(model.path, path, config)
            else:
                path = shutil.copyfile(model.path, Path(directory, "model.h5"))
                with h5py.File(path, "r+") as file:
                    file.attrs["model_config"] = config
                    for name, entry in iterate_entries(model.keras_config):
                        if entry["class_name"] == PLACEHOLDER_CLASS:
                            file["model_weights"][name].attrs["weight_names"] = []
        yield path


def _copy_archive(source_path: Path, copy_path: Path, config: str) -> None:
    from cnnx.sources.keras.archive_weights import normalize_group_names  # It imports h5py.

    with zipfile.ZipFile(source_path) as source, zipfile.ZipFile(copy_path, "w") as copy:
        copy.writestr("config.json", config)
        weights_path = source.extract(WEIGHTS_MEMBER, copy_path.parent)
        normalize_group_names(weights_path)
        copy.write(weights_path, WEIGHTS_MEMBER)
        Path(weights_path).unlink()
        for name in dict.fromkeys(source.namelist()):
            if name == "metadata.json" or name.startswith("assets/"):
                with source.open(name) as reader, copy.open(name, "w", force_zip64=True) as writer:
                    shutil.copyfileobj(reader, writer)


def check_weights_file(path: Path) -> None:
    header = read_file_header(path)
    if header.startswith(ZIP_MAGIC):
        read_archive(path)
    elif not header.startswith(HDF5_MAGIC):
        raise CnnxError(f"{path} contains no Keras weights. Pass an .h5 file or a checkpoint.")
    else:
        with wrap_errors(path, "weights file"), _open_hdf5(path, path):
            pass


def _find_weights(path: Path) -> Path:
    files = [file for file in sorted(path.parent.iterdir()) if file.is_file() and file != path]
    files = [f for f in files if f.suffix.lower() in _WEIGHT_SUFFIXES or _is_hdf5(f)]
    if not files:
        option = format_option("weights")
        raise CnnxError(f"{path} has no weights file in its directory. Specify one with {option}.")
    if len(files) > 1:
        names = format_list([file.name for file in files], 8)
        command = format_export_command(str(path), {"weights": str(files[0])})
        raise CnnxError(f"{path} has several weights files: {names}.\nSelect one:\n  {command}")
    check_weights_file(files[0])
    return files[0]


def _is_hdf5(path: Path) -> bool:
    try:
        return read_file_header(path).startswith(HDF5_MAGIC)
    except CnnxError:
        return False


def _make_model(
    kind: ModelFormat, path: Path, version: Any, config: Any, weights: Path | None = None
) -> DetectedModel:
    version = version.decode() if isinstance(version, bytes) else str(version)
    if version.split(".")[0] not in ("2", "3"):
        raise CnnxError(f"{path} has Keras version {version}. Save it again with Keras 2 or 3.")
    if not isinstance(config, dict):
        raise make_corruption_error(path, kind.value)
    return DetectedModel(kind, path, weights, keras_version=version, keras_config=config)


def check_unpacked_size(path: Path, archive: zipfile.ZipFile) -> None:
    size = sum(member.file_size for member in archive.infolist())
    if size > max(MAX_UNPACKED_BYTES, MAX_UNPACK_RATIO * path.stat().st_size):
        raise CnnxError(
            f"{path} unpacks to {size >> 20:,} MiB. The limit is {MAX_UNPACKED_BYTES >> 20} "
            f"MiB or {MAX_UNPACK_RATIO} times the archive size. Save it again without compression."
        )


def check_config_size(path: Path, size: int) -> None:
    if size > MAX_CONFIG_BYTES:
        raise CnnxError(
            f"{path} contains {size >> 20:,} MiB of configuration; the limit is "
            f"{MAX_CONFIG_BYTES >> 20} MiB. Store large constants as weights."
        )


@contextmanager
def _open_hdf5(path: Path, content: Any) -> Iterator[Any]:
    import h5py  # Imported lazily, so that commands on ONNX files start faster.

    def find_external_entry(name: str, link: Any) -> str | None:
        item = file[name] if isinstance(link, h5py.HardLink) else None
        has_external_data = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if has_external_data or isinstance(link, h5py.ExternalLink) else None

    with h5py.File(content) as file:
        if name := file.visititems_links(find_external_entry):
            raise CnnxError(
                f"{path} was not loaded: its entry {name!r} points to another file on this "
                "machine. Save the model again with embedded weights."
            )
        yield file


@contextmanager
def wrap_errors(path: Path, file_type: str) -> Iterator[None]:
    try:
        yield
    except CnnxError:
        raise
    except Exception as error:  # zipfile, zlib, h5py and json share no base class.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG):
            message = f"Cannot unpack {path} in {tempfile.gettempdir()}: {error.strerror}."
            raise CnnxError(f"{message} Free disk space there, or set TMPDIR.") from error
        raise make_corruption_error(path, file_type, summarize_error(error)) from error
