"""Read numeric CSV files, reporting skipped header lines and rejecting ambiguous values."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from cnnx.data.delimited_text import Row, detect_delimiter, read_lines, split_cells
from cnnx.data.file_backed_arrays import (
    ArrayHeader,
    FileBackedArray,
    open_temporary_file,
    wrap_read_errors,
)
from cnnx.errors import CnnxError

_MAX_HEADER_LINES = 100
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
# Spreadsheet error values such as #N/A, #DIV/0! and #### are not comments.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")
_MISSING = re.compile(r"#?n/?a|<na>|null|none|nil|missing|\?|\\N|#[A-Z/0]+[!?]", re.IGNORECASE)
_ZERO_FRACTION = re.compile(r"[.,]0*\s*$")
_MAX_EXACT_INTEGER = 2**53
_CHUNK_BYTES = 1 << 20
type _RowParser = Callable[[int, list[str]], np.ndarray]


class CsvTable(FileBackedArray):
    """Rows parsed into a temporary file as float64, or as integers if float64 would round them."""

    def __init__(self, path: Path):
        self.path = self._path = path
        self.notes: list[str] = []
        self._decimal_marks: set[str] = set()
        file = open_temporary_file(self)
        with wrap_read_errors(path):
            shape, dtype = self._write_rows(file, self._parse_floats), np.dtype(np.float64)
            # True if an integer input would receive values that differ from those in the file.
            self.has_rounded_integers = _has_large_values(file)
            for integer_dtype in map(np.dtype, ("int64", "uint64")):
                if self.has_rounded_integers and self._write_integers(file, integer_dtype):
                    dtype, self.has_rounded_integers = integer_dtype, False
        super().__init__(path, ArrayHeader(shape, dtype), file)

    def _write_integers(self, file: IO[bytes], dtype: np.dtype) -> bool:
        """Rewrite `file` with `dtype` if that can represent every cell; return whether it can."""

        def parse_row(_: int, cells: list[str]) -> np.ndarray:
            return np.array([int(_ZERO_FRACTION.sub("", cell)) for cell in cells], dtype)

        try:
            for line, cells in self._iterate_rows():
                parse_row(line, cells)
        except ValueError, OverflowError:
            return False
        self._write_rows(file, parse_row)
        return True

    def _write_rows(self, file: IO[bytes], parse_row: _RowParser) -> tuple[int, int]:
        file.seek(0)
        count, width = 0, None
        for line, cells in self._iterate_rows():
            width = width or len(cells)
            if len(cells) != width:
                raise CnnxError(
                    f"Line {line} of {self._path} has {len(cells)} values, but the previous rows "
                    f"have {width}. Use the same number of values in every row."
                )
            file.write(parse_row(line, cells).data)
            count += 1
        file.flush()
        if width is None:
            raise CnnxError(f"{self._path} has no numeric rows. Use a table, array or image file.")
        return count, width

    def _iterate_rows(self) -> Iterator[Row]:
        """Yield the line number and cells of each row after the title and header lines."""
        lines = ("\n" if _COMMENT.match(line) else line for line in read_lines(self._path))
        leading: list[str] = []
        for line in itertools.islice(lines, _MAX_HEADER_LINES):
            leading.append(line)
            if _is_data_row(line):
                break
        else:
            return
        self._delimiter = detect_delimiter(leading[-1])
        rows = split_cells(self._path, itertools.chain(leading, lines), self._delimiter)
        header: list[Row] = []
        first = list(itertools.islice(rows, len(leading) + 1))
        while first and (first[0][0] < len(leading) or _has_numeric_header(first)):
            header.append(first.pop(0))
        while header and first and _is_incomplete_row(header, len(first[0][1])):
            first.insert(0, header.pop())
        # pandas writes an empty header for the index column.
        names = header[-1][1] if header else []
        has_index = len(names) > 1 and not names[0] and all(names[1:])
        has_index = has_index and bool(first) and len(first[0][1]) == len(names)
        if header:
            index_note = " and the unnamed index column" if has_index else ""
            note = f"Skipped the header of {self._path} up to line {header[-1][0]}{index_note}."
            self.notes = [f"{note} Columns are passed to the model by position, not by name."]
        for number, cells in itertools.chain(first, rows):
            yield number, cells[1:] if has_index and len(cells) > 1 else cells

    def _parse_floats(self, line: int, cells: list[str]) -> np.ndarray:
        raw_cells = cells
        if self._delimiter != ",":
            text = "".join(cells)
            self._decimal_marks.update(mark for mark in ".," if mark in text)
            if len(self._decimal_marks) > 1:
                raise CnnxError(
                    f"Up to line {line}, {self._path} has both periods and commas in its numbers. "
                    "Use one decimal separator and no thousands separators."
                )
            if "," in text:
                cells = [cell.replace(",", ".") for cell in cells]
        try:
            return np.array(cells, np.float64)
        except ValueError:
            column = next((i for i, cell in enumerate(cells) if not _is_number(cell)), 0)
            raise CnnxError(
                f"Line {line}, column {column + 1} of {self._path} is {raw_cells[column][:40]!r}, "
                "which is not a number. Include only input values, formatted like 1234.5."
            ) from None


def _has_large_values(file: IO[bytes]) -> bool:
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        if (np.abs(np.frombuffer(chunk, np.float64)) >= _MAX_EXACT_INTEGER).any():
            return True
    return False


def _is_incomplete_row(header: list[Row], width: int) -> bool:
    """Return whether the last line of `header` is a data row below the column names."""
    *earlier, (_, cells) = header
    has_column_names = any(len(names) == width for _, names in earlier)
    return has_column_names and len(cells) == width and any(map(_is_number, cells))


def _is_number(cell: str) -> bool:
    return "," not in cell and bool(_NUMBER.fullmatch(cell.strip()))


def _is_data_row(line: str) -> bool:
    """Accept a row with a few invalid cells, so that it raises an error and is not skipped."""
    is_space_delimited = detect_delimiter(line) == " "
    cells = re.split(r'[\s"]' if is_space_delimited else r'[\t;|,"]', line, maxsplit=1000)
    cells = [cell.strip() for cell in cells if cell.strip()]
    numbers = [_is_number(cell) for cell in cells]
    if cells and all(_is_number(cell) or _MISSING.fullmatch(cell) for cell in cells):
        return True
    if not numbers or (is_space_delimited and not numbers[0]):  # A title such as "Recording 7".
        return False
    return 2 * sum(numbers) >= len(numbers)


def _has_numeric_header(rows: list[Row]) -> bool:
    """Detect the pandas header 0, 1, 2, ... by an index column or a following non-integer row."""
    cells = rows[0][1]
    names = cells if cells[0] else cells[1:]
    if len(rows) < 2 or len(names) < 2 or names != list(map(str, range(len(names)))):
        return False
    return not cells[0] or not all(cell.strip().lstrip("-").isdigit() for cell in rows[1][1])
