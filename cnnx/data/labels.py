"""Read the labels of samples, and convert class names to indices."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cnnx.data.array_readers import has_array_signature
from cnnx.data.csv_reader import CsvTable
from cnnx.data.delimited_text import Row, read_lines
from cnnx.data.dtype_conversion import to_ndarray
from cnnx.data.file_table import FileTable, is_image_name, normalize_name, parse_number
from cnnx.data.lazy_arrays import Array, LazyArray
from cnnx.data.samples import Data, Samples
from cnnx.errors import CnnxError
from cnnx.file_io import read_file_header
from cnnx.messages import format_count, format_list, format_option

type ClassNames = Sequence[str] | None


@dataclass(frozen=True)
class Labels:
    """One label per sample: a class index, a one-hot row, a mask or a regression target."""

    values: Array
    class_names: tuple[str, ...] = ()  # By index, if the labels were given as names.
    origin: str = "the labels"  # What `class_names` came from, for messages.
    notes: tuple[str, ...] = ()
    mask_paths: Sequence[str] = ()  # If set, `values` holds indices of these files.

    def check_count(self, sample_count: int) -> None:
        if (count := len(self.values)) != sample_count:
            counts = f"{format_count(count, 'label')} for {format_count(sample_count, 'sample')}"
            raise CnnxError(f"The data has {counts}. Pass one label per sample.")


def load_labels(
    samples: Samples, labels: Data | None, class_names: ClassNames, output_name: str | None = None
) -> tuple[Samples, Labels | None]:
    """Return the labeled samples and their labels: `labels`, or else those that the data holds.

    A table of file names selects the images that it lists. `output_name` selects among several.
    """
    if labels is None:
        if samples.labels:
            return samples, _select_array(samples.labels, class_names, output_name)
        if (table := samples.file_table) is None:
            return samples, None
        return samples, _parse_rows(table.read_labels(), table.path, class_names)
    if not isinstance(labels, (str, os.PathLike)):
        is_literal = isinstance(labels, (list, tuple))
        loaded = Samples((to_ndarray(labels),)) if is_literal else Samples.from_data(labels)
    elif (path := Path(labels)).is_dir():
        return samples, _read_directory(path, samples.image_paths, class_names)
    elif not has_array_signature(read_file_header(path)):
        return _read_text_file(path, samples, class_names)
    else:
        loaded = Samples.from_data(path)
    arrays = dict(zip(loaded.names or range(len(loaded.arrays)), loaded.arrays, strict=True))
    return samples, _select_array(arrays, class_names, output_name)


def find_class_directory(data: Data, image_paths: Sequence[str]) -> Path | None:
    """Return `data` if it is one directory that has images in subdirectories."""
    path = data[0] if isinstance(data, (list, tuple)) and len(data) == 1 else data
    if not isinstance(path, (str, os.PathLike)) or not (directory := Path(path)).is_dir():
        return None
    return directory if any(Path(image).parent != directory for image in image_paths) else None


def _list_class_directories(directory: Path) -> list[str]:
    """Return the subdirectories in the order of `keras.utils.image_dataset_from_directory`."""
    names = (path.name for path in directory.iterdir() if path.is_dir())
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))


def _select_array(
    arrays: Mapping[Any, Array], class_names: ClassNames, output_name: str | None
) -> Labels:
    if len(arrays) != 1 and output_name not in arrays:
        raise CnnxError(
            f"The labels contain {len(arrays)} arrays ({format_list(list(map(str, arrays)))}); "
            "expected one. Pass only the labels of one output."
        )
    array = arrays[output_name] if len(arrays) != 1 else next(iter(arrays.values()))
    array = array if isinstance(array, LazyArray) else np.atleast_1d(array)
    if array.dtype.kind in "biuf":
        return Labels(array)
    names = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in array[:].flat]
    if len(names) != len(array) or not all(isinstance(name, str) for name in names):
        raise CnnxError("The labels must be numbers, or one class name per sample.")
    return _index_names(list(map(str, names)), class_names, "the labels", "label")


def _index_names(
    names: list[str], class_names: ClassNames, origin: str, kind: str, unused: Sequence[str] = ()
) -> Labels:
    """Index `names` by `class_names`, or else in sorted order. `unused` classes have no sample."""
    # macOS decomposes the accents in file names, so equal names can differ in their code points.
    composed = {name: _compose_text(name) for name in sorted({*names, *unused})}
    distinct = dict.fromkeys(composed.values())
    ordered = tuple(class_names or distinct)
    keys = list(map(_compose_text, ordered))
    indices = {name: index for index, name in enumerate(keys)}
    if unlisted := [name for name in distinct if name not in indices]:
        raise CnnxError(
            f"The class names do not list the {kind} {format_list(list(map(repr, unlisted)))} of "
            f"{origin}. They are {format_list(list(map(repr, ordered)))}. Rename it, or pass other "
            f"names with {format_option('classes')}."
        )
    if repeated := [n for i, n in enumerate(keys) if indices[n] != i and n in distinct]:
        raise CnnxError(
            f"The class names list {repeated[0]!r} twice, so that {kind} has no unique index. "
            f"Pass distinct names with {format_option('classes')}."
        )
    values = np.fromiter((indices[composed[name]] for name in names), np.int32, len(names))
    return Labels(values, ordered, origin, () if class_names else tuple(_review_names(ordered)))


def _review_names(names: Sequence[str]) -> Iterator[str]:
    """Yield notes on sorted `names` that may not be the classes that the user intends."""
    if all(name.isdecimal() for name in names) and list(names) != sorted(names, key=int):
        yield (
            f"The classes are sorted as text, as in Keras: {format_list(names)}. "
            f"For another order, pass {format_option('classes')}."
        )
    first_by_key: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().strip(" .\0")
        if (first := first_by_key.setdefault(key, name)) != name:
            yield f"The similar names {first!r} and {name!r} count as different classes."
            return


def _compose_text(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _read_directory(directory: Path, paths: Sequence[str], class_names: ClassNames) -> Labels:
    if not paths:
        raise CnnxError(
            f"The labels {directory} are a directory, but the data is not image files. "
            "Pass the directory as the data too, or pass the labels as an array."
        )
    parents: dict[str, str | None] = {}
    for parent in dict.fromkeys(map(os.path.dirname, paths)):
        parents[parent] = _find_subdirectory(Path(parent), directory)
    if all(name is None for name in parents.values()):
        return _match_masks(directory, paths)
    names = [parents[os.path.dirname(path)] or "" for path in paths]  # noqa: PTH120
    if not all(names):
        raise CnnxError(
            f"The image {paths[names.index('')]} is in no class subdirectory of {directory}. "
            "Move it into one, or remove it."
        )
    subdirectories = _list_class_directories(directory)
    return _index_names(names, class_names, str(directory), "class directory", subdirectories)


def _find_subdirectory(path: Path, root: Path) -> str | None:
    """Return the first component of `path` below `root`, "" for `root`, or None outside it."""
    absolute = Path(os.path.abspath(path))  # noqa: PTH100  A class directory may be a link.
    for ancestor in (absolute, *absolute.parents):
        if ancestor.exists() and ancestor.samefile(root):
            return (*absolute.relative_to(ancestor).parts, "")[0]
    return None


def _match_masks(directory: Path, paths: Sequence[str]) -> Labels:
    masks = Samples.from_data(directory).image_paths
    index = _PathIndex(masks)
    matched = []
    for path in paths:
        parts = Path(path).with_suffix("").parts
        matches = (index.find_paths("/".join(parts[-n:])) for n in range(1, len(parts) + 1))
        if (match := next((m for m in matches if len(m) == 1), None)) is None:
            raise CnnxError(
                f"The image {path} is not in {directory}, and has no mask of its name there. Pass "
                "the directory of the class subdirectories, or one with a mask for each image."
            )
        matched.append(match[0])
    return Labels(np.arange(len(paths)), origin=str(directory), mask_paths=matched)


class _PathIndex:
    """Finds paths by their last components, with or without the file's suffix."""

    def __init__(self, paths: Sequence[str]):
        self._paths: dict[str, list[str]] = {}
        for path in paths:
            for key in {Path(path).name, Path(path).stem}:
                self._paths.setdefault(_compose_text(key), []).append(path)

    def find_paths(self, name: str) -> list[str]:
        name = normalize_name(name)
        candidates = self._paths.get(_compose_text(name.rpartition("/")[2]), [])
        if "/" not in name:
            return candidates
        suffix = "/" + name.rpartition("/")[0].lstrip("/")
        return [p for p in candidates if Path(p).absolute().parent.as_posix().endswith(suffix)]


def _read_text_file(
    path: Path, samples: Samples, class_names: ClassNames
) -> tuple[Samples, Labels | None]:
    index = _PathIndex(samples.image_paths)
    table = FileTable.detect(path) or _detect_table_of_stems(path, index)
    if table is not None:
        return _select_listed_images(table, index, samples, class_names)
    try:
        array = CsvTable(path)
    except CnnxError:
        rows = [(n, [s.strip().strip('"')]) for n, s in enumerate(read_lines(path), 1) if s.strip()]
        if not rows or any(parse_number(cells[0].split(",")[0]) is not None for _, cells in rows):
            raise
        has_header = len(rows) == len(samples.arrays[0]) + 1
        return samples, _parse_rows(rows[has_header:], path, class_names)
    return samples, Labels(array)


def _detect_table_of_stems(path: Path, index: _PathIndex) -> FileTable | None:
    """Detect names without a suffix. Unlike a column of class indices, they are all distinct."""
    table = FileTable.detect(path, lambda cell: bool(index.find_paths(cell)))
    rows = [cells for _, cells in table.iterate_rows()] if table else []
    if not table or len(rows[0]) < 2:
        return None
    names = [cells[table.file_column] for cells in rows]
    return table if len(set(names)) == len(names) or is_image_name(names[0]) else None


def _select_listed_images(
    table: FileTable, index: _PathIndex, samples: Samples, class_names: ClassNames
) -> tuple[Samples, Labels | None]:
    if not samples.image_paths:
        raise CnnxError(
            f"{table.path} lists image files, but the data is not image files. Pass the table as "
            "the data, or pass labels in the order of the samples."
        )
    paths = []
    for number, cells in table.iterate_rows():
        name = cells[table.file_column]
        if len(matches := index.find_paths(name)) != 1:
            beside_table = (table.path.parent / normalize_name(name)).resolve()
            same_name = index.find_paths(beside_table.name)
            matches = [
                path for path in same_name if Path(path).resolve() == beside_table
            ] or matches
        if len(matches) != 1:
            problem = (
                f"is ambiguous ({format_list(matches, 2)})" if matches else "is not in the data"
            )
            raise CnnxError(
                f"Line {number} of {table.path} names {name}, which {problem}. "
                "Write its path relative to the directory of the images."
            )
        paths.append(matches[0])
    if (labels := _parse_rows(table.read_labels(), table.path, class_names)) is None:
        raise CnnxError(f"{table.path} has only file names. Add a column of labels.")
    if unlisted := sorted(set(samples.image_paths) - set(paths)):
        note = f"Omitted {format_count(len(unlisted), 'image')} that {table.path} does not list"
        labels = replace(labels, notes=(*labels.notes, f"{note}, such as {unlisted[0]}."))
    return samples.replace_images(paths), labels


def _parse_rows(rows: list[Row], path: Path, class_names: ClassNames) -> Labels | None:
    """Read the cells as numbers, unless they are text or all are in `class_names`."""
    if not rows:
        return None
    numbers = [[parse_number(cell) for cell in cells] for _, cells in rows]
    names = [cells[0] for _, cells in rows]
    is_column = len(numbers[0]) == 1
    if is_column and (set(names) <= set(class_names or ()) or all(n == [None] for n in numbers)):
        return _index_names(names, class_names, str(path), "label")
    for (line, cells), row in zip(rows, numbers, strict=True):
        if None in row:
            raise CnnxError(
                f"Line {line} of {path} has the label {cells[row.index(None)]!r}, but other labels "
                f"are numbers. Correct it, or list all class names with {format_option('classes')}."
            )
    return Labels(np.array(numbers))
