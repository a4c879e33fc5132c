"""Reshape an array so that axis 0 indexes the samples of a model's input."""

import math
from collections.abc import Iterator

from cnnx.data.csv_reader import CsvTable
from cnnx.data.lazy_arrays import Array, reshape_array
from cnnx.errors import CnnxError
from cnnx.messages import format_count
from cnnx.tensor_spec import TensorSpec

type Shape = tuple[int, ...]


def match_shape(array: Array, spec: TensorSpec) -> Array:
    """Return `array` with samples along axis 0. For an unbatched input, each is a complete feed."""
    if array.size == 0:
        raise CnnxError(f"The data for input {spec} is empty. Provide at least one sample.")
    if spec.shape is None:
        return reshape_array(array, array.shape or (1,))
    candidates = list(_generate_shapes(array, spec.shape))
    is_axis0_static = not spec.shape or isinstance(spec.shape[0], int)
    is_one_image = not is_axis0_static and str(spec.shape[0]).split("_")[-1] == "height"
    may_be_batch = not is_one_image and (len(spec.shape) > 1 or not is_axis0_static)
    for shape in candidates:
        if spec.accepts_shape(shape):
            return reshape_array(array, shape if may_be_batch else (1, *shape))
        if (is_axis0_static or is_one_image) and shape and spec.accepts_shape(shape[1:]):
            return reshape_array(array, shape)
    for shape in candidates if is_axis0_static and may_be_batch else ():
        if spec.accepts_shape((int(spec.shape[0]), *shape[1:])):
            return reshape_array(array, shape)
    actual = f"data of shape {list(array.shape)}"
    if isinstance(array, CsvTable):
        actual = f"{format_count(len(array), 'row')} of {format_count(array.shape[1], 'value')}"
    raise CnnxError(f"Input {spec} does not accept {actual}. {_suggest_fix(array, spec)}")


def _generate_shapes(array: Array, expected: tuple[int | str, ...]) -> Iterator[Shape]:
    """Yield `array.shape`, then its variants with an added channel or batch axis of size 1."""
    shape = array.shape
    is_table = isinstance(array, CsvTable)
    if is_table and shape[1] == 1 and expected[1:] not in ((1,), (1, 1)):
        shape = shape[:1]  # A single column is one sequence.
    elif is_table and len(expected) == 1 and len(array) == 1:
        shape = shape[1:]
    for candidate in (shape, (1, *shape)):
        yield candidate
        if expected[-1:] == (1,):
            yield (*candidate, 1)
        if expected[1:2] == (1,) and candidate:
            yield (candidate[0], 1, *candidate[1:])
    if is_table:  # A row may be a multidimensional sample, flattened in row-major order.
        for sample in (expected[1:], expected):
            sizes = [size for size in sample if isinstance(size, int)]
            if len(sizes) == len(sample) and math.prod(sizes) == array.shape[1]:
                yield (len(array), *sizes)


def _suggest_fix(array: Array, spec: TensorSpec) -> str:
    if isinstance(array, CsvTable):
        return "Put one sample on each row, with no column of labels or times."
    if array.ndim > 2:
        first, second, *middle, last = array.shape
        if spec.accepts_shape((first, *middle, last, second)):
            return "Move the channels last, with numpy.moveaxis(data, 1, -1)."
        if spec.accepts_shape((first, last, second, *middle)):
            return "Move the channels first, with numpy.moveaxis(data, -1, 1)."
    return "Reshape or resize the data to fit."
