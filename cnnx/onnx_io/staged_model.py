"""Write an ONNX model atomically, with external data if its weights exceed 2 GiB."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import numpy as np
import onnx
import onnx_ir as ir

from cnnx.file_io import map_file, open_atomic_file, wrap_write_errors
from cnnx.onnx_io.protobuf_scanner import is_onnx
from cnnx.onnx_io.serialization import serialize_model

MAX_INLINE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (1 << 24)  # 16 MiB is reserved for the graph.
_MIN_EXTERNAL_BYTES = 1024
_ALIGNMENT = 1 << 16  # The granularity of memory mapping on Windows.
_DIGEST_LENGTH = 16


class StagedModel:
    """A serialized model that can be loaded from `file`, and that `commit` moves to `destination`.

    Two files cannot be replaced atomically. The external data therefore has a content hash in its
    name and is moved first, so that the old model remains valid until it is replaced.
    """

    def __init__(self, model: ir.Model, destination: Path):
        self._model, self._destination = model, destination
        self._target = destination.resolve()
        self._cleanup = ExitStack()
        self._content = b""
        self.file: bytes | Path = b""
        self.weights_files: list[Path] = []  # Empty if the weights are inside the model.
        # A runtime resolves external data relative to the model path, which may be a symlink.
        self._directories = list(dict.fromkeys((self._target.parent, destination.parent.resolve())))

    def __enter__(self) -> Self:
        weights = [v for graph in self._model.graphs() for v in graph.initializers.values()]
        numeric = [value for value in weights if value.dtype != ir.DataType.STRING]
        if sum(_get_tensor(value).nbytes for value in numeric) <= MAX_INLINE_BYTES:
            self.file = self._content = serialize_model(self._model)
            return self
        with wrap_write_errors(self._destination), ExitStack() as cleanup:
            temporary = tempfile.TemporaryDirectory(".tmp", ".cnnx-", self._target.parent)
            directory = Path(cleanup.enter_context(temporary))
            large = [value for value in numeric if _get_tensor(value).nbytes >= _MIN_EXTERNAL_BYTES]
            offsets, digest = _write_weights(large, directory / "weights")
            name = f"{self._target.name}.{digest}.data"
            (directory / "weights").rename(directory / name)
            with _use_external_data(name, large, offsets):
                self._content = serialize_model(self._model)
            self.file = directory / "model.onnx"
            self.weights_files = [parent / name for parent in self._directories]
            self.file.write_bytes(self._content)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def commit(self) -> None:
        with wrap_write_errors(self._destination):
            replaced_files = self._find_referenced_weights()
            try:
                self._install_weights()
                with open_atomic_file(self._destination) as file:
                    file.write(self._content)
            finally:
                for path in {*replaced_files, *self.weights_files}:
                    with suppress(OSError):  # A renamed copy of a model may still use `path`.
                        if not any(_has_reference(other, path) for other in path.parent.iterdir()):
                            path.unlink()

    def _install_weights(self) -> None:
        if not isinstance(self.file, Path):
            return
        first_path, *other_paths = self.weights_files
        self.file.with_name(first_path.name).replace(first_path)
        for path in other_paths:
            with first_path.open("rb") as source, open_atomic_file(path) as copy:
                shutil.copyfileobj(source, copy)

    def _find_referenced_weights(self) -> list[Path]:
        """Return the weights files that cnnx wrote for the model that is at the destination."""
        target = self._target
        pattern = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{{_DIGEST_LENGTH}}}\.data")
        paths = [p for d in self._directories for p in d.iterdir() if pattern.fullmatch(p.name)]
        return [path for path in paths if _has_reference(target, path)]


def _has_reference(model_path: Path, weights_path: Path) -> bool:
    is_model = model_path.is_file() and is_onnx(model_path)
    return is_model and map_file(model_path).find(os.fsencode(weights_path.name)) >= 0


def _get_tensor(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value


def _write_weights(values: list[ir.Value], path: Path) -> tuple[list[int], str]:
    """Return the offsets and a content hash. `ir.external_data` neither hashes nor syncs."""
    offsets, digest = [], hashlib.sha256()
    with path.open("xb") as file:
        for value in values:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets.append(file.tell())
            tensor = _get_tensor(value)
            array = np.ascontiguousarray(tensor.numpy()).reshape(-1)
            # Sub-byte dtypes must be packed. For other dtypes, the view avoids a copy.
            data = array.view(np.uint8).data if array.nbytes == tensor.nbytes else tensor.tobytes()
            digest.update(f"{len(data)}:".encode())
            digest.update(data)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return offsets, digest.hexdigest()[:_DIGEST_LENGTH]


@contextmanager
def _use_external_data(name: str, values: list[ir.Value], offsets: list[int]) -> Iterator[None]:
    tensors = list(map(_get_tensor, values))
    try:
        for value, tensor, offset in zip(values, tensors, offsets, strict=True):
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(
                name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=str(value.name)
            )
        yield
    finally:
        for value, tensor in zip(values, tensors, strict=True):
            value.const_value = tensor
