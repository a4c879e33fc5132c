"""Detect a model's format from its content and reject other files, without TensorFlow."""

import re
from dataclasses import replace
from pathlib import Path

from cnnx.errors import CnnxError
from cnnx.file_io import map_file, read_file_header
from cnnx.messages import format_list, format_option
from cnnx.onnx_io.protobuf_scanner import ScannedMessage, is_onnx, scan_message
from cnnx.sources import checkpoint_files
from cnnx.sources.formats import AlreadyOnnxError, DetectedModel, ModelFormat, make_corruption_error
from cnnx.sources.keras import file_formats, preset_files
from cnnx.sources.tfjs import files as tfjs_files

_FORMAT_ADVICE = (
    "Pass a Keras model (.keras, .h5, or JSON with weights), a SavedModel, a frozen graph, "
    "a checkpoint, a TFLite file, a TensorFlow.js model, or a Python file whose build() returns "
    "the model."
)
_TEXT_FORMAT_FIELDS = {
    ModelFormat.FROZEN_GRAPH: "node|versions|library",
    ModelFormat.CHECKPOINT: "meta_info_def|graph_def",
    ModelFormat.SAVED_MODEL: "saved_model_schema_version|meta_graphs",
}
_HEADER_BYTES = 1 << 14
_ARCHIVE_MESSAGE = "is a compressed archive. Unpack it and pass the extracted model."
_MESSAGES_BY_MAGIC = {
    rb"\x80[\x02-\x05]": file_formats.PYTORCH_MESSAGE.replace("file", "file or another pickle", 1),
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|.{257}ustar": _ARCHIVE_MESSAGE,
    rb"(?i:\s*<(!doctype|html))": "is a web page. Download the raw model file instead.",
    rb"\x93NUMPY": "is a NumPy array, not a model. Pass samples with {data_option}.",
    rb'.{4}\0{4}\{"': "has safetensors weights but no model. Export it from its own framework.",
    rb"\xff\xfe|\xfe\xff": "is UTF-16 text. Save it as UTF-8.",
}


def detect_format(path: Path, weights: Path | None = None) -> DetectedModel:
    try:
        model = _detect_path(path, weights)
        if model.format in (ModelFormat.SAVED_MODEL, ModelFormat.CHECKPOINT):
            return checkpoint_files.resolve_checkpoint(model, weights)
        if weights is None:
            return model
        if model.format in (ModelFormat.FROZEN_GRAPH, ModelFormat.TFLITE, ModelFormat.TFJS):
            option = format_option("weights")
            raise CnnxError(f"A {model.format.value} embeds its weights. Omit {option}.")
        if (prefix := checkpoint_files.find_checkpoint_prefix(weights)) is None:
            file_formats.check_weights_file(weights)
        return replace(model, weights=prefix or weights)
    except OSError as error:
        filename = error.filename or path
        raise CnnxError(f"Cannot read {filename}: {error.strerror}. Check the path.") from error


def _detect_path(path: Path, weights: Path | None) -> DetectedModel:
    path = _find_model_file(path) if path.is_dir() else path
    if preset := preset_files.detect_preset(path, has_other_weights=weights is not None):
        return preset
    if (prefix := checkpoint_files.find_checkpoint_prefix(path)) is None:
        return _detect_file(path, weights)
    return replace(_detect_file(checkpoint_files.find_graph_file(prefix), weights), weights=prefix)


def _find_model_file(directory: Path) -> Path:
    files = {file.name.lower(): file for file in sorted(directory.iterdir()) if file.is_file()}
    for name in ("saved_model.pb", "saved_model.pbtxt", "checkpoint"):
        if name in files:
            return files[name]
    json_files = (file for name, file in files.items() if name.endswith(".json"))
    matches = list(filter(tfjs_files.is_model_json, json_files))
    if not matches and "config.json" in files:
        return files["config.json"]
    matches = matches or [file for name, file in files.items() if name.endswith(".index")]
    matches = matches or [file for name, file in files.items() if name.endswith(".meta")]
    if len(matches) == 1:
        return matches[0]
    suffixes = (".keras", ".h5", ".hdf5", ".pb", ".tflite")
    models = matches or [file for name, file in files.items() if name.endswith(suffixes)]
    models += [file.parent for file in sorted(directory.glob("*/saved_model.pb"))]
    advice = f"Pass one of: {format_list(list(map(str, models)))}" if models else _FORMAT_ADVICE
    raise CnnxError(f"{directory} is a directory, but not a SavedModel or one checkpoint. {advice}")


def _detect_file(path: Path, weights: Path | None) -> DetectedModel:
    header = read_file_header(path, _HEADER_BYTES)
    # Only the `.py` suffix causes a file to be executed, never its content.
    if path.suffix.lower() == ".py":
        return DetectedModel(ModelFormat.PYTHON, path)
    if header.startswith(file_formats.ZIP_MAGIC):
        return tfjs_files.read_archive(path) or file_formats.read_archive(path)
    if header.startswith(file_formats.HDF5_MAGIC):
        return file_formats.read_hdf5(path)
    if header[4:8] == b"TFL3":
        return DetectedModel(ModelFormat.TFLITE, path)
    if (model_format := _validate_protobuf(path)) is not None:
        return DetectedModel(model_format, path)
    text = header.decode("utf-8-sig", errors="replace")
    if text.lstrip().startswith("{"):
        if tfjs_files.is_model_json(path):
            return tfjs_files.read_model_json(path)
        return file_formats.read_json(path, weights)
    text = re.sub(r"#.*", "", text).lstrip()
    for model_format, fields in _TEXT_FORMAT_FIELDS.items():
        if re.match(rf"({fields})\s*[:{{<]", text):
            return DetectedModel(model_format, path, is_text=True)
    for magic, message in _MESSAGES_BY_MAGIC.items():
        if re.match(magic, header, re.DOTALL):
            raise CnnxError(f"{path} {message.format(data_option=format_option('data'))}")
    raise CnnxError(f"{path} is truncated or is not a model that cnnx can load.\n{_FORMAT_ADVICE}")


def detect_protobuf_format(path: Path) -> ModelFormat | None:
    return _classify_message(scan_message(memoryview(map_file(path))))


def _classify_message(message: ScannedMessage) -> ModelFormat | None:
    # A GraphDef is a list of nodes. A MetaGraphDef wraps a GraphDef, and a SavedModel wraps that.
    graphs = {
        ModelFormat.FROZEN_GRAPH: message,
        ModelFormat.CHECKPOINT: message.scan_field(2),
        ModelFormat.SAVED_MODEL: message.scan_field(2).scan_field(2),
    }
    return next((kind for kind, graph in graphs.items() if _is_node(graph.scan_field(1))), None)


def _validate_protobuf(path: Path) -> ModelFormat | None:
    message = scan_message(memoryview(map_file(path)))
    model_format = _classify_message(message)
    if model_format is None and is_onnx(path):
        raise AlreadyOnnxError(f"{path} is already an ONNX file. Use cnnx verify or cnnx optimize.")
    if model_format is None and path.name.lower() in ("keras_metadata.pb", "fingerprint.pb"):
        raise CnnxError(f"{path} is only part of a SavedModel. Pass its directory, {path.parent}.")
    if model_format is not None and not message.is_complete:
        raise make_corruption_error(path, model_format.value)
    return model_format


def _is_node(message: ScannedMessage) -> bool:
    name, op = (bytes(message.bytes_fields.get(number, memoryview(b""))[:256]) for number in (1, 2))
    return bool(re.fullmatch(rb"[\w.][\w./>-]*", name) and re.fullmatch(rb"[A-Za-z_][\w>]*", op))
