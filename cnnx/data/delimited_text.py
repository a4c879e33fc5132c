"""Read the lines of a text file, and split delimited lines into cells."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

from cnnx.errors import CnnxError

MAX_LINE_CHARACTERS = 1 << 24
type Row = tuple[int, list[str]]


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise CnnxError(
                        f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters. "
                        "Save data of that size with numpy.save."
                    )
                yield line
    except UnicodeDecodeError as error:
        raise CnnxError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise CnnxError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def detect_delimiter(line: str) -> str:
    """Test the comma last, because with another delimiter it is a decimal separator."""
    return next((mark for mark in "\t;|," if mark in line.strip()), " ")


def split_cells(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Yield the line number and cells of each non-empty row, without trailing empty cells."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            while row and not row[-1].strip():
                row.pop()
            if row:
                yield reader.line_num, row
    except csv.Error as error:
        raise CnnxError(f"Cannot read line {reader.line_num} of {path}: {error}.") from error
