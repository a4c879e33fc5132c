"""Read data for string inputs. Only the model's dtypes tell whether a file or a list holds text."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from cnnx.data.delimited_text import read_lines
from cnnx.data.lazy_arrays import LazyArray
from cnnx.errors import CnnxError
from cnnx.tensor_spec import TensorSpec


class NonNumericData(LazyArray):
    """A text file or a list of strings. Using it as numbers raises `error`."""

    def __init__(self, content: Path | np.ndarray, error: CnnxError):
        self.content, self.error = content, error

    def __getattr__(self, name: str) -> NoReturn:
        raise self.error if name in ("shape", "dtype") else AttributeError(name)

    def read_samples(self, indices: np.ndarray) -> NoReturn:
        raise self.error


def read_text_table(path: Path) -> np.ndarray:
    """Return the cells verbatim. In a `.txt` file, each line is one cell."""
    lines, suffix = read_lines(path), path.suffix.lower()
    if suffix == ".txt":
        rows = [[line.removesuffix("\n")] for line in lines]
    else:
        reader = csv.reader(lines, delimiter="\t" if suffix == ".tsv" else ",")
        rows = []
        try:
            for row in filter(None, reader):
                if rows and len(row) != len(rows[0]):
                    raise csv.Error(f"it has {len(row)} values, but the first has {len(rows[0])}")
                rows.append(row)
        except csv.Error as error:
            raise CnnxError(f"Cannot read line {reader.line_num} of {path}: {error}.") from error
    if not rows:
        raise CnnxError(f"{path} is empty. Provide at least one sample.")
    return np.array(rows, object)


def read_named_columns(path: Path, inputs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
    """Return the columns by name if the first row names all `inputs`, or else an empty dict."""
    table = read_text_table(path)
    columns = {name: table[1:, index] for index, name in enumerate(table[0])}
    if any(spec.name not in columns for spec in inputs):
        return {}
    for spec in inputs:
        try:
            column = columns[spec.name].astype(np.float64 if spec.dtype.kind == "f" else spec.dtype)
            if spec.dtype.kind == "b":  # NumPy converts every non-empty string to True.
                column = columns[spec.name].astype(np.int64)
        except (ValueError, OverflowError) as error:
            raise CnnxError(
                f"Column {spec.name!r} of {path} is not {spec.dtype}: {error}."
            ) from None
        columns[spec.name] = adapt_table(column[:, None], spec)
    return columns


def adapt_table(table: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Remove the column axis of `table` if each sample of `spec` is a single value."""
    return table[:, 0] if table.shape[1] == 1 and len(spec.shape or ()) < 2 else table
