"""Format tables and notes as lines of text, each with its rich style."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.cells import cell_len

type Lines = Iterator[tuple[str, str]]

_TEXT_COLUMN_COUNT = 2
_MAX_OP_COUNT = 3


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Lines:
    """Align the text columns left, and the numeric columns after them right."""
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    yield "", ""
    for row in (header, *rows):
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = (c + pads[i] if i < _TEXT_COLUMN_COUNT else pads[i] + c for i, c in enumerate(row))
        yield "  ".join(cells), "bold" if row is header else ""


def format_notes(notes: Iterable[str]) -> Lines:
    return ((f"Note: {note}", "yellow") for note in notes)


def format_ops(ops: Sequence[str]) -> str:
    return ", ".join([*ops[:_MAX_OP_COUNT], *["..."] * (len(ops) > _MAX_OP_COUNT)])


def format_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return " + ".join(str(list(shape)) for shape in shapes.values())
