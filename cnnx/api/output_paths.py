"""Validate the output paths of a command before it starts."""

import enum
import numbers
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cnnx.errors import CnnxError
from cnnx.file_io import PathLike, map_file, wrap_write_errors
from cnnx.onnx_io.protobuf_scanner import is_onnx


class OutputFormat(enum.Enum):
    ONNX = ".onnx"
    HTML = ".html"
    NPZ = ".npz"
    CSV = ".csv"
    JSON = ".json"


type OutputTarget = tuple[PathLike, OutputFormat | None]  # None if the command rejects the suffix.

# Other programs expect a file with one of these suffixes to be a model of that format.
_MODEL_SUFFIXES = (".onnx", ".keras", ".h5", ".hdf5", ".tflite")
_SIGNATURE_BYTES = 4096
_SIGNATURES: dict[bytes, OutputFormat | str] = {
    rb"PK\x05\x06|PK\x03\x04.{26}[^\0]{0,255}\.npy": OutputFormat.NPZ,
    rb"(?i:\s*<(!doctype )?html)": OutputFormat.HTML,
    rb"PK\x03\x04": "a Keras model or another zip archive",
    rb"\x89HDF": "an HDF5 file",
    rb".{4}TFL3": "a TFLite model",
    rb'(\xef\xbb\xbf)?\s*\{.*"(class_name|modelTopology)"': "a model's JSON configuration",
    rb"\s*(node|versions|meta_info_def|saved_model_schema_version) ?[:{]": "a TensorFlow graph",
    rb"\x93NUMPY|\0\0[\x08-\x0e][\x01-\x04]": "an array file",
    rb"\x80[\x02-\x05]|.{4}\0{4}\{\"": "a file of weights",
    rb"\x1f\x8b|\xfd7zXZ": "a compressed file",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|II\*\0|MM\0\*|RIFF|.{4}ftyp|P[1-6]\n": "an image",
}


def check_output_paths(outputs: Sequence[OutputTarget], *inputs: object) -> None:
    """Raise a `CnnxError` unless each of `outputs` can be written without data loss.

    `inputs` are the unprocessed arguments of the command: paths, lists and mappings of paths, and
    memory-mapped arrays. An ONNX input includes its external data.
    """
    resolved_paths: set[Path] = set()
    for target_path, output_format in outputs:
        path = Path(target_path)
        _check_writable(path)
        if path.exists() and any(map(path.samefile, _find_input_files(inputs))):
            raise CnnxError(f"{path} is an input of this command. Choose another output path.")
        if path.resolve() in resolved_paths:
            raise CnnxError(f"{path} is named twice in this command. Choose another path.")
        resolved_paths.add(path.resolve())
        if output_format is not None:
            _check_format(path, output_format)


def _check_writable(path: Path) -> None:
    with wrap_write_errors(path), suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise CnnxError(f"{path} is not a regular file. Specify a file path.")
        if not os.access(path, os.W_OK):
            raise CnnxError(f"Cannot write {path}: the file is read-only. Choose another path.")
    directory = path.resolve().parent
    if not directory.is_dir():
        raise CnnxError(f"Cannot write {path}: the directory {directory} does not exist.")
    if not os.access(directory, os.W_OK):
        raise CnnxError(f"Cannot write {path}: the directory is read-only. Choose another.")


def _check_format(path: Path, output_format: OutputFormat) -> None:
    suffixes = {path.suffix.lower(), path.resolve().suffix.lower()}
    advice = f"Choose another path that ends in {output_format.value}"
    if foreign_suffixes := suffixes.intersection(_MODEL_SUFFIXES) - {output_format.value}:
        raise CnnxError(
            f"Cannot write {path}: the output is {output_format.name}, and the suffix "
            f"{min(foreign_suffixes)} denotes another format. {advice}."
        )
    if not path.exists() or not path.stat().st_size:
        return
    with wrap_write_errors(path):
        existing_format = _detect_format(path)
    # Content without a signature, such as CSV or a truncated file, is identified by its suffix.
    if existing_format is None and output_format.value in suffixes:
        return
    if existing_format is not output_format:
        if isinstance(existing_format, OutputFormat):
            existing_format = f"an {existing_format.name} file"
        raise CnnxError(
            f"Cannot write {output_format.name} over {path}, which is "
            f"{existing_format or 'a file of another format'}. {advice}, or delete that file."
        )


def _detect_format(path: Path) -> OutputFormat | str | None:
    """Return the format or its description, or None if the content is not recognized."""
    from cnnx.sources.format_detection import detect_protobuf_format

    header = map_file(path)[:_SIGNATURE_BYTES]
    for signature, file_format in _SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return file_format
    if is_onnx(path):
        return OutputFormat.ONNX
    model_format = detect_protobuf_format(path)
    return model_format and f"a TensorFlow {model_format.value}"


def _find_input_files(inputs: object) -> Iterator[Path]:
    for path in _find_paths(inputs):
        if not os.path.isfile(path):  # noqa: PTH113  It may be a class name of any length.
            continue
        yield path
        with suppress(CnnxError, OSError):  # The command itself reports an unreadable input.
            yield from filter(Path.exists, _find_external_data(path))


def _find_paths(argument: object) -> Iterator[Path]:
    # A memory-mapped array has a `filename`, and so has the archive of an open `.npz` file.
    filename = getattr(getattr(argument, "zip", argument), "filename", None)
    for candidate in (argument, filename):
        if isinstance(candidate, (str, os.PathLike)):
            yield Path(candidate)
            return
    if isinstance(argument, Mapping):
        argument = list(argument.values())
    if not isinstance(argument, (list, tuple)) or not argument:
        return
    if not all(isinstance(item, numbers.Number) for item in (argument[0], argument[-1])):
        for item in argument:
            yield from _find_paths(item)


def _find_external_data(path: Path) -> set[Path]:
    # Every external tensor has this key, and the search is much faster than parsing the model.
    if not is_onnx(path) or map_file(path).find(b"location") < 0:
        return set()
    from cnnx.onnx_io.loading import list_external_files, load_model

    return list_external_files(load_model(path))
