"""Read the names of a classifier's classes."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from cnnx.data.delimited_text import detect_delimiter, read_lines, split_cells
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike, read_file_header

MAX_FILE_BYTES = 1 << 24
_MAX_HEADER_LINES = 10
_INTEGER = re.compile(r"\d{1,9}(\.0)?")
_NAME_HEADER = re.compile(r"name$|^(class|label)$", re.IGNORECASE)
_NUMBERED = re.compile(r"(\d{1,9})(?:\s*[,;:|\t]\s*|\s+)(\S.*)")


def load_class_names(classes: PathLike | Iterable[str] | None) -> tuple[str, ...]:
    """Return the names in the file or list `classes`; none for None."""
    if isinstance(classes, (str, os.PathLike)):
        return tuple(read_class_names(Path(classes)))
    return () if classes is None else tuple(map(str, classes))


def read_class_names(path: Path) -> list[str]:
    """Read one name per line (optionally numbered), a table, or a JSON list or index mapping."""
    read_file_header(path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CnnxError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Pass a file of class names.")
    lines = [line for line in map(str.strip, read_lines(path)) if line.strip(",;")]
    if lines and re.match(r'[\[{]\s*("|\[|\d+\s*,|$)', lines[0]):
        return _parse_json(path, "\n".join(lines))
    if len(lines) == 1:
        return _split_line(path, lines[0])
    names = _parse_table(path, lines) or _parse_numbered_lines(lines)
    return names or [_split_line(path, s)[0] if s[0] == s[-1] == '"' else s for s in lines]


def _split_line(path: Path, line: str) -> list[str]:
    cells = next(split_cells(path, [line], detect_delimiter(line)), (0, [line]))[1]
    return [cell.strip() for cell in cells]


def _parse_table(path: Path, lines: list[str]) -> list[str] | None:
    """Parse an index column and a name column, in either order, below an optional header."""
    if not lines or (delimiter := detect_delimiter(lines[-1])) == " ":
        return None
    records = split_cells(path, (f"{line}\n" for line in lines), delimiter)
    rows = [[" ".join(cell.split()) for cell in cells] for _, cells in records]
    for start in range(min(len(rows) - 1, _MAX_HEADER_LINES)):
        if len({len(row) for row in rows[start:]}) > 1:
            continue
        columns = dict(enumerate(zip(*rows[start:], strict=True)))
        for index, cells in columns.items():
            if len(columns) > 1 and all(map(_INTEGER.fullmatch, cells)):
                numbers = [int(float(cell)) for cell in cells]
                if _sort_names(zip(numbers, cells, strict=True)):
                    header = rows[start - 1] if start else []
                    names = columns[_find_name_column(path, columns.keys() - {index}, header)]
                    return _sort_names(zip(numbers, names, strict=True))
    return None


def _find_name_column(path: Path, indices: set[int], header: list[str]) -> int:
    named = {index for index, title in enumerate(header) if _NAME_HEADER.search(title)}
    for candidates in (indices, indices & named):
        if len(candidates) == 1:
            return min(candidates)
    raise CnnxError(f'{path} has several columns of text. Add the header "name" to one of them.')


def _parse_numbered_lines(lines: list[str]) -> list[str] | None:
    """Require consecutive numbers from 0 or 1, so that names such as "20 km/h" do not match."""
    for body in (lines, lines[1:]):  # The second attempt skips a header line.
        matches = [match for line in body if (match := _NUMBERED.fullmatch(line))]
        is_numbered = len(body) > 1 and len(matches) == len(body)
        if is_numbered and (names := _sort_names((int(match[1]), match[2]) for match in matches)):
            return names
    return None


def _sort_names(pairs: Iterable[tuple[int, str]]) -> list[str] | None:
    ordered = sorted(pairs)
    numbers = [number for number, _ in ordered]
    if numbers not in (list(range(len(numbers))), list(range(1, len(numbers) + 1))):
        return None
    return [name for _, name in ordered]


def _parse_json(path: Path, text: str) -> list[str]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CnnxError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(parsed, list):
        return list(map(_get_json_name, parsed))
    names = None
    if all(key.isdecimal() for key in parsed) and not any(type(v) is int for v in parsed.values()):
        names = _sort_names((int(key), _get_json_name(value)) for key, value in parsed.items())
    elif all(isinstance(value, int) for value in parsed.values()):
        names = _sort_names((value, key) for key, value in parsed.items())
    if names is None:
        raise CnnxError(f'{path} does not number its classes 0, 1, 2, ... Write ["cat", "dog"].')
    return names


def _get_json_name(value: object) -> str:
    """Return the name in `value`. Keras's ImageNet index stores a class as [identifier, name]."""
    return str(value[-1] if isinstance(value, list) and value else value)
