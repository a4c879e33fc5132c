"""Enumerated options, which the API accepts as strings, and the validation of option values."""

from enum import StrEnum, auto

from cnnx.errors import CnnxError
from cnnx.messages import format_option


class Provider(StrEnum):
    CPU = auto()
    CUDA = auto()
    TENSORRT = auto()


class TargetName(StrEnum):
    X86 = auto()
    CUDA = auto()
    WEB = auto()
    PORTABLE = auto()


class Precision(StrEnum):
    INT8 = auto()
    FP16 = auto()


class MetricOption(StrEnum):
    AUTO = auto()
    TOP1 = auto()
    RELATIVE = auto()


class Task(StrEnum):
    AUTO = auto()
    CLASSIFICATION = auto()
    SEGMENTATION = auto()
    REGRESSION = auto()


def parse_choice[E: StrEnum](choices: type[E], keyword: str, value: str) -> E:
    if value not in choices:
        raise CnnxError(f"{format_option(keyword)} must be {' or '.join(choices)}, not {value!r}.")
    return choices(value)


def check_range(
    keyword: str, value: float | None, minimum: int, maximum: int | None = None
) -> None:
    if value is not None and not (minimum <= value and (maximum is None or value <= maximum)):
        bounds = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise CnnxError(f"{format_option(keyword)} must be {bounds}, not {value}.")
