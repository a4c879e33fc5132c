"""The messages between the calling process and the child process."""

import enum
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from cnnx.file_io import PathLike, open_atomic_file
from cnnx.sources.keras.backends.pickling import serialize_value
from cnnx.tensor_spec import Arrays
from cnnx.verification.report.reproducer import Reproducer


class MessageType(enum.Enum):
    JOB = enum.auto()
    PROGRESS = enum.auto()
    MODEL_REQUEST = enum.auto()
    RESULT = enum.auto()
    ERROR = enum.auto()


@dataclass(frozen=True)
class Job:
    """The `bytes` fields are pickles, which the child loads after it has imported Keras."""

    command_name: str
    source_parameter: str
    backend: str
    is_command_line: bool
    is_torch_imported: bool
    arguments: bytes
    handlers: bytes
    keras_settings: bytes | None
    model: bytes | None


@dataclass(frozen=True)
class Channel:
    reader: IO[bytes]
    writer: IO[bytes]

    def send_message(self, message_type: MessageType, content: Any) -> None:
        self.writer.write(serialize_value((message_type, content)))
        self.writer.flush()

    def receive_message(self) -> tuple[MessageType, Any]:
        """Raise `EOFError` if the other process has exited."""
        try:
            return pickle.load(self.reader)
        except pickle.UnpicklingError as error:
            raise EOFError(str(error)) from error


@dataclass(frozen=True)
class SerializedReproducer:
    """A `Reproducer` as the contents of its files, because its graph cannot be pickled."""

    inputs: Arrays
    expected: Arrays
    file_contents: list[bytes]

    @classmethod
    def from_reproducer(cls, reproducer: Reproducer) -> SerializedReproducer:
        with tempfile.TemporaryDirectory() as directory:
            reproducer.save(path := Path(directory, "reproducer.onnx"))
            contents = [file.read_bytes() for file in Reproducer.get_paths(path)]
        return cls(reproducer.inputs, reproducer.expected, contents)

    def save(self, path: PathLike) -> None:
        for file_path, content in zip(Reproducer.get_paths(path), self.file_contents, strict=True):
            with open_atomic_file(file_path) as file:
                file.write(content)
