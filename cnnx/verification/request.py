"""What to verify, and against what."""

from dataclasses import dataclass, field
from enum import Enum, auto

import onnx_ir as ir

from cnnx.data import Samples
from cnnx.file_io import PathLike
from cnnx.options import MetricOption, Provider
from cnnx.source_protocol import Source
from cnnx.tensor_spec import Arrays


class Mode(Enum):
    EXPORT = auto()  # cnnx has just made the file from `baseline`, its translation of `source`.
    OPTIMIZE = auto()  # cnnx has just made the file from `baseline`, another ONNX file.
    COMPARE_SOURCE = auto()  # Any file against `source`. `baseline` is its translation, or None.
    COMPARE_ONNX = auto()  # Any file against `baseline`, another ONNX file.
    RUNTIME_ONLY = auto()  # onnxruntime against the reference executor.

    @property
    def is_cnnx_output(self) -> bool:
        return self in (Mode.EXPORT, Mode.OPTIMIZE)

    @property
    def has_onnx_source(self) -> bool:
        return self in (Mode.OPTIMIZE, Mode.COMPARE_ONNX)


@dataclass(frozen=True)
class CandidateModel:
    """The model under test: its graph, and its file's path or bytes."""

    model: ir.Model
    file: PathLike | bytes
    # The verifier appends the feeds of each test case, by the file's input names.
    tested_feeds: list[Arrays] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    mode: Mode
    source: Source | None = None
    baseline: ir.Model | None = None
    samples: Samples | None = None
    seed: int = 0
    provider: Provider = Provider.CPU
    measure_all: bool = False  # Measure every layer's rounding error, even if an estimate suffices.
    metric: MetricOption = MetricOption.AUTO
