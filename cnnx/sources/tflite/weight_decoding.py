"""Decode the packed and sparse constants of a TFLite file."""

import math
from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

# A sparse tensor's dense size is not bounded by the file's size. A flatbuffer holds at most 2 GiB.
_MAX_DENSE_BYTES = 1 << 31


def unpack_integers(data: Any, bit_count: int, dtype: np.dtype) -> np.ndarray:
    """Return the `bit_count`-bit integers in `data`, starting at each byte's lowest bits."""
    shifts = np.arange(8 - bit_count, -1, -bit_count, dtype="uint8")
    left_aligned = np.frombuffer(data, "uint8")[:, None] << shifts
    return (left_aligned.view(dtype) >> (8 - bit_count)).reshape(-1)


def densify_values(values: np.ndarray, sparsity: Any, shape: list[int]) -> np.ndarray:
    """Scatter the stored `values` into zeros of `shape`.

    `sparsity` has one dense or CSR level for each axis, and then one for each axis of a block.
    """
    if (size := math.prod(shape)) * values.itemsize > _MAX_DENSE_BYTES:
        raise ValueError(f"a sparse tensor of shape {shape} exceeds 2 GiB")
    levels = dict(zip(sparsity.traversalOrder, sparsity.dimMetadata, strict=True))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    extents = list(shape)
    for index, axis in enumerate(() if sparsity.blockMap is None else sparsity.blockMap):
        block_size = levels[len(shape) + index].denseSize
        if block_size < 1 or shape[axis] % block_size:
            raise ValueError(f"a sparse tensor of shape {shape} has the block size {block_size}")
        strides.append(strides[axis])
        extents.append(block_size)
        strides[axis] *= block_size
        extents[axis] //= block_size
    offsets = np.zeros(1, "int64")
    for axis, level in levels.items():
        if level.format == schema.DimensionType.DENSE:
            if level.denseSize != extents[axis]:
                raise ValueError(f"a sparse tensor of shape {shape} has an invalid dense size")
            offsets = (offsets[:, None] + np.arange(extents[axis]) * strides[axis]).reshape(-1)
            continue
        segments, indices = map(_to_indices, (level.arraySegments, level.arrayIndices))
        is_in_range = ((indices >= 0) & (indices < extents[axis])).all()
        if not is_in_range or (segments[0], segments[-1]) != (0, len(indices)):
            raise ValueError(f"a sparse tensor of shape {shape} has invalid indices")
        offsets = offsets.repeat(np.diff(segments)) + indices * strides[axis]
    dense = np.zeros(size, values.dtype)
    dense[offsets] = values[: len(offsets)].reshape(offsets.shape)
    return dense.reshape(shape)


def _to_indices(vector: Any) -> np.ndarray:
    return np.asarray([] if vector.values is None else vector.values, "int64")
