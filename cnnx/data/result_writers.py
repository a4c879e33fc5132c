"""Write results incrementally as `.npz`, CSV or JSON."""

import csv
import io
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO
from zipfile import ZipFile

import numpy as np

from cnnx.data.results import Ranking, Results, to_json_values
from cnnx.errors import CnnxError

type ResultWriter = Callable[[Results], None]
FILES_KEY = "sample_files"
_CHUNK_BYTES = 1 << 20


@contextmanager
def open_writer(path: Path, file: BinaryIO, unbatched: set[str]) -> Iterator[ResultWriter]:
    """`unbatched` names the outputs that have a single sample and no batch axis in the model."""
    with ExitStack() as stack:
        suffix = path.suffix.lower()
        if suffix == ".npz":
            npz = _NpzWriter(stack, path.resolve().parent)
            yield npz.write
            npz.write_archive(file, unbatched)
            return
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="", write_through=True)
        stack.callback(text.detach)
        if suffix == ".csv":
            yield _CsvWriter(text).write
            return
        records = _JsonWriter(text)
        yield records.write
        text.write("\n]\n")


class _NpzWriter:
    """Buffers each output in a temporary file, because a `.npy` header needs the final shape."""

    def __init__(self, stack: ExitStack, directory: Path):
        self._open_buffer = lambda: stack.enter_context(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115
        self._values: dict[str, IO[bytes]] = {}
        self._dtypes: dict[str, np.dtype] = {}
        # The (shape, count) of each run of consecutive samples with the same shape.
        self._runs: dict[str, list[tuple[tuple[int, ...], int]]] = {}
        self._files: list[str] = []

    def write(self, results: Results) -> None:
        self._files += [sample for sample in results.samples if isinstance(sample, str)]
        for name, array in results.outputs.items():
            if name not in self._values:
                self._values[name], self._dtypes[name] = self._open_buffer(), array.dtype
            if array.dtype.hasobject:
                self._values[name].writelines(f"{json.dumps(s)}\n".encode() for s in array.flat)
            else:
                self._values[name].write(array.tobytes())
            runs = self._runs.setdefault(name, [])
            count = runs.pop()[1] if runs and runs[-1][0] == array.shape[1:] else 0
            runs.append((array.shape[1:], count + len(array)))

    def write_archive(self, file: BinaryIO, unbatched: set[str]) -> None:
        with ZipFile(file, "w") as archive:
            for name, runs in self._runs.items():
                self._values[name].seek(0)
                if len(runs) == 1:
                    shape, count = runs[0]
                    shape = shape if name in unbatched else (count, *shape)
                    self._write_member(archive, name, name, shape)
                    continue
                shapes = (shape for shape, count in runs for _ in range(count))
                for index, shape in enumerate(shapes):
                    self._write_member(archive, name, f"{name}/{index}", shape)
            if self._files and FILES_KEY not in self._runs:
                with archive.open(f"{FILES_KEY}.npy", "w", force_zip64=True) as member:
                    np.save(member, np.array(self._files))

    def _write_member(self, archive: ZipFile, name: str, key: str, shape: tuple[int, ...]) -> None:
        dtype = self._dtypes[name]
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
            if dtype.hasobject:  # Fixed-width strings need no pickle.
                lines = itertools.islice(self._values[name], math.prod(shape))
                np.save(member, np.array(list(map(json.loads, lines)), str).reshape(shape))
                return
            np.lib.format.write_array_header_1_0(member, header)
            size = math.prod(shape) * dtype.itemsize
            for start in range(0, size, _CHUNK_BYTES):
                member.write(self._values[name].read(min(_CHUNK_BYTES, size - start)))


class _CsvWriter:
    """Writes one row per sample. For a ranked output, only the top classes are written."""

    def __init__(self, text: IO[str]):
        self._writer = csv.writer(text)
        self._shapes: list[tuple[int, ...]] | None = None

    def write(self, results: Results) -> None:
        unranked = {k: array for k, array in results.outputs.items() if k not in results.top}
        shapes = [array.shape[1:] for array in unranked.values()]
        if self._shapes is None:
            self._shapes = shapes
            self._writer.writerow(map(_escape_cell, _iterate_column_names(results, unranked)))
        elif shapes != self._shapes:
            raise CnnxError("The outputs differ in shape between samples. Write .npz or .json.")
        for row, sample in enumerate(results.samples):
            cells: list[object] = [_escape_cell(sample)]
            for classes, scores, names in results.top.values():
                for rank, index in enumerate(classes[row]):
                    cells += [_escape_cell(names[row][rank]) if names else index, scores[row, rank]]
            for array in unranked.values():
                values = np.ravel(array[row])
                cells.extend(map(_escape_cell, values) if array.dtype.hasobject else values)
            self._writer.writerow(map(str, cells))  # str gives a float32 its shortest digits.


def _iterate_column_names(results: Results, unranked: dict[str, np.ndarray]) -> Iterator[str]:
    yield "sample"
    for name, ranking in results.top.items():
        prefix = f"{name}_" if len(results.top) > 1 else ""
        for rank in range(1, ranking.classes.shape[1] + 1):
            yield from (f"{prefix}class_{rank}", f"{prefix}score_{rank}")
    for name, array in unranked.items():
        yield from ("_".join([name, *map(str, index)]) for index in np.ndindex(array.shape[1:]))


def _escape_cell(cell: object) -> object:
    """Escape text that a spreadsheet would evaluate as a formula. A single character is safe."""
    is_formula = isinstance(cell, str) and len(cell) > 1 and cell[0] in "=+-@\t\r"
    return f"'{cell}" if is_formula else cell


class _JsonWriter:
    """Writes a JSON list with one record per sample and line."""

    def __init__(self, text: IO[str]):
        self._text, self._separator = text, "\n"
        text.write("[")

    def write(self, results: Results) -> None:
        for row, sample in enumerate(results.samples):
            outputs = {k: to_json_values(np.asarray(x[row])) for k, x in results.outputs.items()}
            top = {k: list(_iterate_classes(ranking, row)) for k, ranking in results.top.items()}
            record = {"sample": sample} | ({"top": top} if top else {}) | {"outputs": outputs}
            self._text.write(self._separator + json.dumps(record))
            self._separator = ",\n"


def _iterate_classes(ranking: Ranking, row: int) -> Iterator[dict[str, Any]]:
    for rank, score in enumerate(to_json_values(ranking.scores[row])):
        name = {"name": ranking.names[row][rank]} if ranking.names else {}
        yield {"class": int(ranking.classes[row, rank]), "score": score} | name
