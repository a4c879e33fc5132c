"""Scan the protobuf wire format, to identify a message type without parsing the message."""

from dataclasses import dataclass, field
from pathlib import Path

from cnnx.file_io import map_file

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10
IR_VERSION_TAG = b"\x08"


@dataclass
class ScannedMessage:
    """The first value of each field, by field number."""

    varint_fields: dict[int, int] = field(default_factory=dict)
    bytes_fields: dict[int, memoryview] = field(default_factory=dict)
    is_complete: bool = False  # Whether the last field ends at the end of the data.

    def scan_field(self, number: int) -> ScannedMessage:
        return scan_message(self.bytes_fields.get(number, memoryview(b"")))


def scan_message(data: memoryview) -> ScannedMessage:
    message, position = ScannedMessage(), 0
    try:
        while position < len(data):
            key, position = _read_varint(data, position)
            number, wire_type = key >> 3, key & 7
            if not number or wire_type not in (_VARINT, _BYTES, *_FIXED_SIZES):
                return message
            if wire_type in _FIXED_SIZES:
                position += _FIXED_SIZES[wire_type]
                continue
            value, position = _read_varint(data, position)
            if wire_type == _VARINT:
                message.varint_fields.setdefault(number, value)
            else:
                message.bytes_fields.setdefault(number, data[position : position + value])
                position += value
    except IndexError:
        return message
    message.is_complete = position == len(data)
    return message


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        byte = data[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise IndexError


def is_onnx(path: Path) -> bool:
    """Check for the fields `ir_version` and `graph` of a ModelProto."""
    content = map_file(path)
    # A scan of text could take a step for every few bytes, and serializers start with field 1.
    if content[:1] != IR_VERSION_TAG:
        return False
    return bool(scan_message(memoryview(content)).scan_field(7).bytes_fields)
