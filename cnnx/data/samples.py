"""Load data in any supported format, and match it to a model's inputs."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cnnx.data.array_readers import has_array_signature, open_arrays
from cnnx.data.batch_iterables import (
    Chunk,
    is_batch_iterable,
    iterate_chunks,
    list_paths,
    spool_chunks,
)
from cnnx.data.csv_reader import CsvTable
from cnnx.data.dtype_conversion import check_dtype, convert_dtype, to_ndarray
from cnnx.data.feeds import Feeds
from cnnx.data.file_table import FileTable
from cnnx.data.lazy_arrays import Array, ConcatenatedArray, LazyArray, TransformedArray
from cnnx.data.pixel_scale import (
    IDENTITY_SCALE,
    SCALE_CHOICES,
    ImageLayout,
    PixelScale,
    UnknownPixelScaleError,
)
from cnnx.data.processing_record import Interpolation, ResizeMode
from cnnx.data.shape_matching import match_shape
from cnnx.data.text_data import NonNumericData, adapt_table, read_named_columns, read_text_table
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike, read_file_header
from cnnx.messages import format_count, format_option
from cnnx.strings import to_string_array
from cnnx.tensor_spec import TensorSpec

type Data = PathLike | np.ndarray | Mapping[str, Any] | Iterable[Any]

_MAX_INSPECTED_VALUES = 1 << 20
_UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")


@dataclass(frozen=True)
class Samples:
    """The user's arrays, before they are matched to inputs. `names` is empty or names them all."""

    arrays: tuple[Array, ...]
    names: tuple[str, ...] = ()
    pixel_scale: str | None = None
    # The arrays that are treated as pixels, in addition to image files: "none", "integer" or "all".
    pixel_arrays: str = "none"
    image_size: tuple[int, int] | None = None  # Height and width for dynamic spatial axes.
    resize: ResizeMode = ResizeMode.STRETCH
    interpolation: Interpolation = Interpolation.ANTIALIASED
    labels: Mapping[str | int, Array] = field(default_factory=dict)  # The y of batches (x, y).
    file_table: FileTable | None = None  # The CSV file that lists the images, if any.

    @classmethod
    def from_data(cls, data: Data | Samples, max_samples: int | None = None) -> Samples:
        """Open `data`. An iterable of batches is read only until it has given `max_samples`."""
        if isinstance(data, Samples):
            return data
        if isinstance(data, (str, os.PathLike)):
            opened = _open_path(Path(data))
            is_array = not isinstance(opened, (dict, Samples))
            return cls((opened,)) if is_array else cls.from_data(opened)  # type: ignore[arg-type]
        if is_batch_iterable(data := list_paths(data)):
            return cls._from_chunk(spool_chunks(iterate_chunks(data, max_samples)))
        if isinstance(data, Mapping):
            return cls(tuple(map(_load_array, data.values())), tuple(map(str, data)))
        if isinstance(data, (list, tuple)) and not _is_array_literal(data):
            try:
                arrays = tuple(map(_load_array, data)) if len(data) > 1 else ()
                return cls(arrays) if arrays else cls.from_data(data[0])
            except CnnxError as error:
                if not all(isinstance(item, str) for item in data):
                    raise
                return cls((NonNumericData(to_string_array(data), error),))
        return cls((data if isinstance(data, LazyArray) else to_ndarray(data),))

    @classmethod
    def iterate_parts(cls, data: Data | Samples) -> Iterator[Samples]:
        """Yield consecutive parts of `data`, for one pass that needs no temporary file."""
        if is_batch_iterable(data := list_paths(data)):
            yield from map(cls._from_chunk, iterate_chunks(data))
        else:
            yield cls.from_data(data)

    @classmethod
    def _from_chunk(cls, chunk: Chunk) -> Samples:
        inputs = {column.key: array for column, array in chunk.items() if not column.is_label}
        labels = {column.key: array for column, array in chunk.items() if column.is_label}
        names = tuple(key for key in inputs if isinstance(key, str))
        return cls(tuple(inputs.values()), names, labels=labels)

    @property
    def image_paths(self) -> list[str]:
        """The path of each sample, if the data is the image files of one input."""
        paths = list(map(_get_paths, self.arrays))
        return list(itertools.chain(*paths)) if all(paths) else []

    def replace_images(self, paths: list[str]) -> Samples:
        return replace(self, arrays=(_open_images(paths),), names=())

    def replace_pixel_scale(self, scale: str | None, *, scale_floats: bool = False) -> Samples:
        """Use `scale` for image files and integer pixels, and for floats if `scale_floats`."""
        if scale is not None:
            PixelScale.parse(scale)
        return replace(self, pixel_scale=scale, pixel_arrays="all" if scale_floats else "integer")

    def match_inputs(self, inputs: Sequence[TensorSpec]) -> Feeds:
        """Match arrays by name, then by position. A single input receives all unnamed arrays."""
        tables = list(map(_get_table_path, self.arrays))
        if any(spec.dtype.hasobject for spec in inputs):
            if (
                len(tables) == 1
                and tables[0]
                and (columns := read_named_columns(tables[0], inputs))
            ):
                return Samples.from_data(columns).match_inputs(inputs)
        elif errors := [array.error for array in self.arrays if isinstance(array, NonNumericData)]:
            raise errors[0]
        notes: list[str] = []
        unused: list[str] = []
        if len(inputs) == 1 and len(self.arrays) > 1 and not self.names:
            groups = {inputs[0].name: _merge_images(self.arrays)}
        else:
            groups, unused = self._assign_arrays(inputs)
        arrays = {}
        files: list[str] = []
        for spec in inputs:
            if spec.dtype.hasobject:
                groups[spec.name] = [_read_strings(part, spec) for part in groups[spec.name]]
            notes += [note for part in groups[spec.name] for note in getattr(part, "notes", ())]
            parts = [self._adapt_array(part, spec, len(inputs) == 1) for part in groups[spec.name]]
            arrays[spec.name] = parts[0] if len(parts) == 1 else _concatenate_arrays(parts, spec)
            if len(parts) == 1 and len(paths := _get_paths(groups[spec.name][0])) > len(files):
                files = paths
        return Feeds(tuple(inputs), arrays, tuple(unused), files, tuple(notes))

    def _assign_arrays(
        self, inputs: Sequence[TensorSpec]
    ) -> tuple[dict[str, list[Array]], list[str]]:
        labels = list(self.names) or [f"array {i + 1}" for i in range(len(self.arrays))]
        unused = dict(zip(labels, self.arrays, strict=True))
        if len(unused) < len(inputs):
            raise CnnxError(
                f"The data has {format_count(len(unused), 'array')}, but the model has "
                f"{format_count(len(inputs), 'input')}: {'; '.join(map(str, inputs))}. "
                "Provide one array per input."
                + " A batch (x, y) has inputs and labels: yield ((a, b),)."
                * bool(self.labels)
            )
        groups = {spec.name: [unused.pop(spec.name)] for spec in inputs if spec.name in self.names}
        for spec in inputs:
            if spec.name not in groups:
                groups[spec.name] = [unused.pop(next(iter(unused)))]
        return groups, list(unused)

    def _adapt_array(self, array: Array, spec: TensorSpec, is_sole_input: bool) -> Array:
        check_dtype(array.dtype, spec)
        if isinstance(array, CsvTable) and array.has_rounded_integers and spec.dtype.kind in "iu":
            raise CnnxError(
                f"Input {spec} requires integers, but the table has a value of 2**53 or more, and "
                "a fraction, an exponent or an overflow. Write every value as an integer literal."
            )
        layout = ImageLayout.from_spec(spec)
        if paths := _get_paths(array):
            return self._scale_pixels(self._open_images(paths, spec, layout), spec, "images")
        matched = match_shape(array, spec)
        may_be_pixels = self.pixel_arrays == "integer" and layout and spec.dtype.kind == "f"
        if self.pixel_arrays == "all" and (layout or is_sole_input):
            return self._scale_pixels(matched, spec, "pixels")
        if may_be_pixels and _has_pixel_values(array):
            kind = "integers in 0..255" if isinstance(array, CsvTable) else f"{array.dtype} pixels"
            return self._scale_pixels(matched, spec, kind)
        return matched

    def _open_images(self, paths: list[str], spec: TensorSpec, layout: ImageLayout | None) -> Array:
        from cnnx.data.images import ImageArray

        if layout is None:
            raise CnnxError(
                f"Input {spec} is not shaped like an image of 1, 3 or 4 channels, and the data "
                f"is images ({paths[0]}). Provide arrays that are saved with numpy.save."
            )
        if self.image_size:
            height, width = self.image_size
            if (layout.height or height, layout.width or width) != self.image_size:
                raise CnnxError(f"Input {spec} does not accept images of {height}x{width}.")
            layout = replace(layout, height=height, width=width)
        return ImageArray(paths, layout, self.resize, self.interpolation)

    def _scale_pixels(self, array: Array, spec: TensorSpec, kind: str) -> Array:
        if self.pixel_scale is None and spec.dtype != np.uint8:
            raise UnknownPixelScaleError(
                f"The data is {kind}, but the model does not record the range of input {spec}. Set "
                f"{format_option('pixel_scale')} to {SCALE_CHOICES}. (0..255 applies no scaling.)"
            )
        text = IDENTITY_SCALE if self.pixel_scale is None else self.pixel_scale
        scale, layout = PixelScale.parse(text), ImageLayout.from_spec(spec)

        def apply_scale(pixels: np.ndarray) -> np.ndarray:
            values = scale.apply(pixels, layout.channel_axis if layout else None, spec.dtype)
            if spec.dtype.kind != "f" and abs(scale.factor[0]) < 0.5:
                raise CnnxError(f"Input {spec} cannot hold pixels scaled as {text}. Try 0..255.")
            return values if spec.dtype.kind == "f" or values.dtype.kind != "f" else np.rint(values)

        return TransformedArray(array, apply_scale, array.shape, np.dtype(np.float64))


def _open_path(path: Path) -> Array | dict[str, Array] | Samples:
    if path.exists() and not path.is_dir() and not path.is_file():
        raise CnnxError(f"{path} is a pipe or a device. Save the data as a file first.")
    # An empty file is not an error here: an empty image is skipped later as unreadable.
    is_empty = path.is_file() and path.stat().st_size == 0
    if not path.is_dir() and not is_empty and has_array_signature(read_file_header(path)):
        return open_arrays(path)
    from cnnx.data import images  # Pillow is imported only for data that may need it.

    if path.is_dir():
        return images.open_image_directory(path)
    if images.is_image(path):
        return images.ImageArray([str(path)])
    if b"\0" in (header := read_file_header(path)) and not header.startswith(_UTF16_BOMS):
        raise CnnxError(f"{path} is not a .npy, .npz, IDX, CSV or image file. Convert it to one.")
    try:
        return CsvTable(path)
    except CnnxError as error:
        numeric_error = error
    try:
        table = FileTable.detect(path)
    except CnnxError:
        table = None
    try:
        if table is not None:
            return Samples((_open_images(table.list_paths()),), file_table=table)
    except CnnxError as error:
        return NonNumericData(path, error)
    return NonNumericData(path, numeric_error)


def _open_images(paths: list[str]) -> Array:
    from cnnx.data.images import ImageArray

    return ImageArray(paths)


def _get_table_path(array: Array) -> Path | None:
    if isinstance(array, NonNumericData) and isinstance(array.content, Path):
        return array.content
    return array.path if isinstance(array, CsvTable) else None


def _read_strings(array: Array, spec: TensorSpec) -> Array:
    if path := _get_table_path(array):
        return adapt_table(read_text_table(path), spec)
    return np.asarray(array.content) if isinstance(array, NonNumericData) else array


def _load_array(data: Any) -> Array:
    arrays = Samples.from_data(data).arrays
    if len(arrays) != 1:
        source = data if isinstance(data, (str, os.PathLike)) else "An item of the data"
        raise CnnxError(f"{source} has {len(arrays)} arrays. Pass it alone, or pass one array.")
    return arrays[0]


def _is_array_literal(data: Any) -> bool:
    """Return whether `data` is one array. A flat list of strings may instead be a list of paths."""
    depth = 0
    while isinstance(data, (list, tuple)) and data:
        data, depth = data[0], depth + 1
    return isinstance(data, (int, float, bytes, list, tuple)) or (
        isinstance(data, str) and depth > 1
    )


def _get_paths(array: Array) -> list[str]:
    """Return the image paths of `array`, or an empty list if it is not an ImageArray."""
    return getattr(array, "paths", [])


def _merge_images(arrays: Sequence[Array]) -> list[Array]:
    if not any(map(_get_paths, arrays)):
        return list(arrays)
    if not all(map(_get_paths, arrays)):
        raise CnnxError("The data mixes images with other files. Pass one file type at a time.")
    return [_open_images([path for array in arrays for path in _get_paths(array)])]


def _concatenate_arrays(parts: list[Array], spec: TensorSpec) -> Array:
    if len({part.ndim for part in parts}) > 1:
        raise CnnxError(f"The arrays for input {spec} differ in rank. Reshape them to one rank.")
    if spec.dtype.kind in "iu":  # The common dtype of int64 and float64 would round the integers.
        convert = partial(convert_dtype, spec=spec)
        parts = [TransformedArray(part, convert, part.shape, spec.dtype) for part in parts]
    return ConcatenatedArray(parts)


def _has_pixel_values(array: Array) -> bool:
    """Return whether `array` is uint8, or is integer or CSV data that starts with 8-bit values."""
    if array.dtype == np.uint8:
        return True
    if array.dtype.kind not in "iu" and not isinstance(array, CsvTable):
        return False
    first = array[: max(1, _MAX_INSPECTED_VALUES * len(array) // array.size)]
    return bool(first.min() >= 0 and 1 < first.max() <= 255 and (first % 1 == 0).all())
