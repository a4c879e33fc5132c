"""Read a CSV file that lists image files, with or without their labels."""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cnnx.data.delimited_text import Row, detect_delimiter, read_lines, split_cells
from cnnx.errors import CnnxError
from cnnx.messages import format_list

_MAX_HEADER_LINES = 100
_IMAGE_SUFFIX = r"\.(?:jpe?g|jfif|png|bmp|gif|p[bgnp]m|tiff?|webp|avif|hei[cf])"
_IMAGE_NAME = re.compile(rf".{_IMAGE_SUFFIX}$", re.IGNORECASE)
_DELIMITER_AFTER_NAME = re.compile(rf"{_IMAGE_SUFFIX}\"? *([\t;|,])", re.IGNORECASE)
_LABEL_HEADER = re.compile(r"labels?|class(es)?|category|target|y", re.IGNORECASE)


def is_image_name(cell: str) -> bool:
    return bool(_IMAGE_NAME.search(cell))


def normalize_name(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./")


@dataclass(frozen=True)
class FileTable:
    """The layout of a table with one column of file names. Rows are read on demand."""

    path: Path
    delimiter: str
    first_line: int
    file_column: int
    header: list[str]  # Empty if the table has none.

    @classmethod
    def detect(
        cls, path: Path, is_file_name: Callable[[str], bool] = is_image_name
    ) -> FileTable | None:
        """Return None unless one of the first lines of `path` has a cell that names a file."""
        lines = list(itertools.islice(read_lines(path), _MAX_HEADER_LINES))
        for number, line in enumerate(lines, 1):
            if line.lstrip('" ').startswith("# "):
                continue
            match = _DELIMITER_AFTER_NAME.search(line)
            delimiter = match[1] if match else detect_delimiter(line)
            if delimiter == " " and is_file_name(line.strip().strip('"')):
                delimiter = ","  # A list of names, which may contain spaces.
            cells = next(_split_rows(path, [line], delimiter), (0, []))[1]
            if columns := [index for index, cell in enumerate(cells) if is_file_name(cell)]:
                earlier = [row for _, row in _split_rows(path, lines[: number - 1], delimiter)]
                headers = (row for row in earlier[::-1] if len(row) >= min(len(cells), 2))
                header = next(headers, [])
                return cls(path, delimiter, number, columns[0], header)
        return None

    def iterate_rows(self) -> Iterator[Row]:
        lines = itertools.islice(read_lines(self.path), self.first_line - 1, None)
        for number, cells in _split_rows(self.path, lines, self.delimiter):
            number += self.first_line - 1
            if cells == self.header or cells[0].startswith("# "):
                continue
            if len(cells) <= self.file_column or not cells[self.file_column]:
                raise CnnxError(f"Line {number} of {self.path} has no file name. Remove that row.")
            yield number, cells

    def list_paths(self) -> list[str]:
        """Resolve the names against the table's directory, or else the working directory."""
        names = [normalize_name(cells[self.file_column]) for _, cells in self.iterate_rows()]
        for base in (self.path.parent, Path()):
            if any((base / name).is_file() for name in names[:_MAX_HEADER_LINES]):
                return [os.fspath(base / name) for name in names]
        raise CnnxError(
            f"Line {self.first_line} of {self.path} names {names[0]}, which does not exist. Write "
            "paths relative to the table, or pass the directory as data and the table as labels."
        )

    def read_labels(self) -> list[Row]:
        """Return the line number and the label cells of each row; nothing if there are none."""
        rows = list(self.iterate_rows())
        width = len(self.header) or max(len(cells) for _, cells in rows)
        columns = self._select_label_columns(width, rows[0][1])
        for number, cells in rows if columns else ():
            if len(cells) > width:
                raise CnnxError(
                    f"Line {number} of {self.path} has {len(cells)} cells, but the header has "
                    f"{width}. Quote a cell that contains {self.delimiter!r}."
                )
            if not all(index < len(cells) and cells[index] for index in columns):
                raise CnnxError(f"Line {number} of {self.path} has no label. Add it, or remove it.")
        return [(number, [cells[i] for i in columns]) for number, cells in rows] if columns else []

    def _select_label_columns(self, width: int, cells: list[str]) -> list[int]:
        titles = self.header or [f"column {index + 1}" for index in range(width)]
        # pandas writes an empty title for its index column.
        columns = [i for i, title in enumerate(titles) if title and i != self.file_column]
        named = [index for index in columns if _LABEL_HEADER.fullmatch(titles[index])]
        exact = [index for index in named if titles[index].lower() == "label"]
        for candidates in (exact, named):
            if len(candidates) == 1:
                return candidates
        values = [cells[index] for index in columns if index < len(cells)]
        if len(columns) > 1 and any(parse_number(value) is None for value in values):
            raise CnnxError(
                f"{self.path} has several columns that could be labels: "
                f'{format_list([titles[i] for i in columns])}. Give one of them the header "label".'
            )
        return columns


def parse_number(cell: str) -> float | None:
    """Accept a decimal comma. Reject "nan" and "inf", which could be class names."""
    is_number = re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", cell, re.IGNORECASE)
    return float(cell.replace(",", ".")) if is_number else None


def _split_rows(path: Path, lines: Iterator[str] | list[str], delimiter: str) -> Iterator[Row]:
    for number, cells in split_cells(path, lines, delimiter):
        yield number, [cell.strip() for cell in cells]
