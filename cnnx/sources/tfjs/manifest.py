"""Parse a TensorFlow.js weights manifest, and decode the bytes of its weight groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

_DTYPES = {"float32": "<f4", "int32": "<i4", "bool": "?", "complex64": "<c8", "string": "O"}
_QUANTIZED_DTYPES = {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}
_STRING_LENGTH_BYTES = 4  # Each string is preceded by its length.


@dataclass(frozen=True)
class WeightSpec:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    storage_dtype: np.dtype
    scale: float = 1.0  # A quantized integer `q` represents `q * scale + minimum`.
    minimum: float = 0.0
    is_optimizer_state: bool = False

    @classmethod
    def parse(cls, entry: dict[str, Any]) -> WeightSpec:
        name, shape = str(entry["name"]), tuple(entry["shape"])
        if not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"weight {name!r} has the invalid shape {list(shape)}")
        dtype = storage_dtype = _parse_dtype(name, entry["dtype"], _DTYPES)
        scale, minimum = 1.0, 0.0
        if quantization := entry.get("quantization"):
            storage_dtype = _parse_dtype(name, quantization["dtype"], _QUANTIZED_DTYPES)
            if dtype.kind not in ("fi" if storage_dtype.kind == "u" else "f"):
                raise ValueError(
                    f"weight {name!r} is {entry['dtype']}, but stored as {storage_dtype}"
                )
            if storage_dtype.kind == "u":
                scale, minimum = float(quantization["scale"]), float(quantization["min"])
        is_optimizer_state = entry.get("group") == "optimizer"
        return cls(name, shape, dtype, storage_dtype, scale, minimum, is_optimizer_state)

    @property
    def min_byte_count(self) -> int:
        """The stored size, without the characters of strings."""
        item_size = _STRING_LENGTH_BYTES if self.dtype.hasobject else self.storage_dtype.itemsize
        return math.prod(self.shape) * item_size


@dataclass(frozen=True)
class Weight:
    spec: WeightSpec
    stored: np.ndarray

    def dequantize(self) -> np.ndarray:
        """Return the value that TensorFlow.js computes, in float64 and with ties rounded up."""
        spec, value = self.spec, self.stored
        if spec.storage_dtype.kind == "u":
            value = value.astype(np.float64) * spec.scale + spec.minimum
            value = np.floor(value + 0.5) if spec.dtype.kind == "i" else value
        return np.asarray(value, spec.dtype)


@dataclass(frozen=True)
class WeightGroup:
    """Weights that are stored consecutively in the concatenation of the shards `paths`."""

    paths: tuple[str, ...]
    specs: tuple[WeightSpec, ...]

    @classmethod
    def parse(cls, entry: dict[str, Any]) -> WeightGroup:
        paths = entry["paths"]
        if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
            raise ValueError("the `paths` of its weights manifest are not a list of file names")
        return cls(tuple(paths), tuple(map(WeightSpec.parse, entry["weights"])))

    def check_size(self, byte_count: int) -> None:
        expected = sum(spec.min_byte_count for spec in self.specs)
        has_strings = any(spec.dtype.hasobject for spec in self.specs)
        if byte_count < expected or (byte_count > expected and not has_strings):
            raise self._make_size_error(expected, byte_count)

    def decode_weights(self, data: bytes) -> Iterator[Weight]:
        offset = 0
        for spec in self.specs:
            count = math.prod(spec.shape)
            if spec.dtype.hasobject:
                array, offset = _decode_strings(data, offset, count)
            else:
                array = np.frombuffer(data, spec.storage_dtype, count, offset)
                offset += array.nbytes
            yield Weight(spec, array.reshape(spec.shape))
        if offset != len(data):
            raise self._make_size_error(offset, len(data))

    def _make_size_error(self, expected: int, actual: int) -> ValueError:
        shards = " to ".join(dict.fromkeys(self.paths[:1] + self.paths[-1:])) or "no shard"
        return ValueError(f"it declares {expected:,} bytes of weights in {shards}, not {actual:,}")


def _parse_dtype(weight_name: str, name: Any, dtypes: dict[str, str]) -> np.dtype:
    if name not in dtypes:
        raise ValueError(f"weight {weight_name!r} has dtype {name!r}; expected {', '.join(dtypes)}")
    return np.dtype(dtypes[name])


def _decode_strings(data: bytes, offset: int, count: int) -> tuple[np.ndarray, int]:
    strings = np.empty(count, object)
    for index in range(count):
        start = offset + _STRING_LENGTH_BYTES
        offset = start + int.from_bytes(data[offset:start], "little")
        strings[index] = data[start:offset]
    return strings, offset
