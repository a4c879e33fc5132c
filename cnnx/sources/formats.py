"""The model formats, and the result and errors of format detection."""

import enum
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnnx.errors import CnnxError, summarize_error

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class AlreadyOnnxError(CnnxError):
    """The source is an ONNX file: it cannot be exported, but `verify` can compare against it."""


class ModelFormat(enum.Enum):
    KERAS_ARCHIVE = ".keras file"
    KERAS_HDF5 = ".h5 file"
    KERAS_JSON = "JSON model"
    KERAS_HUB_PRESET = "KerasHub preset"
    SAVED_MODEL = "SavedModel"
    CHECKPOINT = "checkpoint"
    FROZEN_GRAPH = "frozen graph"
    TFLITE = "TFLite file"
    TFJS = "TensorFlow.js model"
    PYTHON = "Python file"


@dataclass(frozen=True)
class DetectedModel:
    format: ModelFormat
    path: Path  # The file that describes the model.
    weights: Path | None = None  # A file or a checkpoint prefix, if weights are stored separately.
    is_text: bool = False
    keras_version: str = ""
    keras_config: Any = None
    tfjs: Any = None  # The parsed model.json of a TensorFlow.js model.
    shards: tuple[Path, ...] = ()

    def list_files(self) -> list[Path]:
        """Return all files of the model, so that no output overwrites one of them."""
        if self.weights is None:
            return [self.path, *self.shards]
        files = [p for p in self.weights.parent.glob("*") if p.name.startswith(self.weights.name)]
        files = [p for p in files if p.suffix.lower().startswith((".index", ".data-"))]
        return [self.path, self.weights, self.weights.with_name("checkpoint"), *files]


def make_corruption_error(path: Path, file_type: str, cause: str = "") -> CnnxError:
    message = f"{path} is a corrupt or truncated {file_type}{f': {cause}' if cause else ''}"
    return CnnxError(f"{message.rstrip('.')}.\nSave or download it again.")


def make_parser_error(path: Path, file_type: str, error: Exception) -> CnnxError:
    """Report corruption if a loader's own check found it. Any other `error` may be a bug."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = [item for item in frames if Path(item.filename).is_relative_to(_PACKAGE_DIRECTORY)][-1]
    cause = summarize_error(error)
    if isinstance(error, ValueError) and str(frame.line).startswith("raise "):
        return make_corruption_error(path, file_type, cause)
    location = Path(frame.filename).relative_to(_PACKAGE_DIRECTORY.parent).as_posix()
    return CnnxError(
        f"Cannot load {path}: {type(error).__name__} in {location}, line {frame.lineno}: {cause}\n"
        f"If its own framework loads this {file_type}, report this as a bug in cnnx. "
        "Otherwise it is corrupt or truncated: save or download it again."
    )
