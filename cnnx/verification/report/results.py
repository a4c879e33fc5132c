"""The results of a verification."""

# Without this, `inspect.signature` fails on the names that only type checkers import.
from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

from cnnx.errors import CnnxError, ProviderError
from cnnx.messages import format_option
from cnnx.tensor_spec import TensorSpec, format_dtype
from cnnx.verification.diagnostics.heat_map import HeatMap

if TYPE_CHECKING:
    from cnnx.verification.report.reproducer import Reproducer

# Correct runs stay within about twice the rounding error; the smallest real defects exceed 8.
MAX_ERROR_RATIO = 8.0
FAST_PATH_THRESHOLD = MAX_ERROR_RATIO / 2  # Up to this ratio, a cheaper estimate is sufficient.


class _LabeledEnum(StrEnum):
    """Each member has a stable value for JSON, and a `label` for display."""

    label: str

    def __new__(cls, value: str, label: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_, member.label = value, label
        return member


class Stage(_LabeledEnum):
    CONVERSION = "conversion", "file vs. source"
    OPTIMIZATION = "optimisation", "optimized vs. unoptimized graph"
    RUNTIME = "runtime", "onnxruntime vs. reference executor"
    PREPROCESSING = "preprocessing", "preprocessing vs. Pillow"
    POSTPROCESSING = "postprocessing", "whole file vs. its network and NumPy"


class ErrorUnit(_LabeledEnum):
    ROUNDING = "times its rounding noise", "times the expected rounding error"
    FLOAT16_ROUNDING = "times float16's noise", "times the float16 rounding error"
    LSB = "integer steps", "quantization steps"
    RANDOM_INPUT = "points of relative error on noise", "percent on random inputs"
    PIXEL = "pixel levels", "pixel levels out of 255"
    PERCENT = "percent of the largest value", "percent of the largest value"
    # One member for each `Metric`, under the same name.
    ACCURACY = "points of top-1 accuracy", "percentage points of top-1 accuracy"
    AGREEMENT = "points of top-1 agreement", "percentage points of top-1 agreement"
    RELATIVE = "points of relative error", "percent on the data"
    EQUALITY = "points of equal elements", "percentage points of equal elements"


class Feature(_LabeledEnum):
    SIZE = "size", "dynamic axis sizes"
    COMPARISON = "comparison", "comparison outcomes"
    DIVISION = "division", "divisions at zero"
    SATURATION = "saturation", "saturation bounds"
    TAIL = "tail", "sigmoid and softmax tails"
    BRANCH = "branch", "branches"
    TABLE_ROW = "table_row", "table rows"
    STATE = "state", "consecutive calls"


_FAILURE_SUMMARIES = {
    Stage.CONVERSION: "The file does not match its source",
    Stage.OPTIMIZATION: "The optimized graph does not match the unoptimized graph",
    Stage.RUNTIME: "onnxruntime does not match the reference executor",
    Stage.PREPROCESSING: "The preprocessing does not match Pillow's",
    Stage.POSTPROCESSING: "The outputs do not match the network's post-processed outputs",
}


@dataclass(frozen=True)
class Check:
    """The comparison of one tensor between two executions.

    `stage`: "conversion" (file vs. source), "optimisation" (cnnx's rewrites), "runtime",
    "preprocessing" or "postprocessing".
    `output`: the tensor's name in the file.
    `layer`: the source layer that computes the tensor.
    `noise`: the expected RMS rounding error, relative to the tensor's RMS; NaN if not applicable.
    `typical`: the RMS error, in `unit`.
    `worst`: the maximum error, in `unit`. Both compare a softmax output by its logarithm.
    `max_absolute_error`: the largest elementwise difference; NaN if not applicable.
    `max_relative_error`: `max_absolute_error` divided by the largest expected magnitude.
    `problem`: the error that prevented the comparison, such as a shape mismatch, or "".
    `limit`: the largest `typical` and `worst` that pass.
    `unit`: the unit of the errors and `limit`; by default, multiples of the rounding error.
    `is_noise_measured`: False if the check passed against a low estimate of `noise`.
    `layers`: the source layers of the checked subgraph.
    `nodes`: the ONNX nodes of the checked subgraph.
    `pattern`: the likely cause of a mismatch, or "".
    `heat_map`: the error of a mismatch by position and channel, or None.
    `optimization`: the lowest onnxruntime optimization level that shows the mismatch, or "".
    """

    stage: Stage
    output: str
    layer: str
    noise: float = math.nan
    typical: float = math.inf
    worst: float = math.inf
    max_absolute_error: float = math.nan
    max_relative_error: float = math.nan
    problem: str = ""
    limit: float = MAX_ERROR_RATIO
    unit: ErrorUnit = ErrorUnit.ROUNDING
    is_noise_measured: bool = True
    layers: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    pattern: str = ""
    heat_map: HeatMap | None = None
    optimization: str = ""

    @property
    def error(self) -> float:
        """The larger of `typical` and `worst`."""
        return max(self.typical, self.worst)

    @property
    def passed(self) -> bool:
        """Whether `error` is within `limit`."""
        return self.typical <= self.limit and self.worst <= self.limit

    @property
    def amount(self) -> str:
        """`error`, formatted for display."""
        if self.error >= 1e6:
            return f"{self.error:.1e}"
        return f"{self.error:,.0f}" if self.error >= 100 else f"{round(self.error, 2):.3g}"

    def __str__(self) -> str:
        location = f"output {self.output!r} (layer {self.layer!r})"
        if self.nodes:
            location = f"layer {self.layer!r}"
        if self.optimization:
            location = f"node {self.nodes[-1]} at optimization level {self.optimization!r}"
        if self.problem:
            return f"{self.problem}, starting at {location}" if self.nodes else self.problem
        error = f"{self.amount} {self.unit.label}; the limit is {self.limit:g}"
        if math.isnan(self.max_absolute_error):
            return f"{location} has an error of {error}"
        cause = f"is {error}" if self.error < math.inf else "rounding cannot explain"
        errors = f"{self.max_absolute_error:.1e} (relative {self.max_relative_error:.1e})"
        return f"{location} has max absolute error {errors}, which {cause}"


class StageFailure(Exception):
    """An error that prevents the comparison of `stage`, and counts as a failed check."""

    def __init__(self, stage: Stage, problem: str):
        self.check = Check(stage, output="", layer="", problem=problem)


@contextmanager
def attribute_errors(stage: Stage) -> Iterator[None]:
    """Convert a CnnxError into a failed check of `stage`."""
    try:
        yield
    except ProviderError:
        raise
    except CnnxError as error:
        raise StageFailure(stage, str(error)) from error


@dataclass(frozen=True)
class InputCoverage:
    """How many boundary conditions of one kind the test inputs met.

    `feature`: "size", "comparison", "division", "saturation", "tail", "branch", "table_row" or
    "state".
    `covered`: the number of conditions that a test input met.
    `total`: the number of conditions in the file and its source.
    `uncovered`: the layer or axis, and the condition, of each one that no input met.
    """

    feature: Feature
    covered: int
    total: int
    uncovered: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.covered:,} of {self.total:,} {self.feature.label}"


@dataclass(frozen=True)
class Coverage:
    """How many source layers were checked individually.

    `layers`: the number of layers.
    `checked`: the number of layers in subgraphs that have at most one layer with weights.
    `dead`: the names of the layers that output only zeros, which `checked` excludes.
    """

    layers: int
    checked: int
    dead: tuple[str, ...] = ()

    @property
    def share(self) -> float:
        """`checked` as a fraction of `layers`."""
        return self.checked / self.layers if self.layers else 1.0

    def __str__(self) -> str:
        text = f"{self.checked} of {self.layers} layers ({math.floor(100 * self.share)}%)"
        grouped_count = self.layers - self.checked - len(self.dead)
        details = [f"{grouped_count} only within larger subgraphs"] * (grouped_count > 0)
        details += [f"{len(self.dead)} output only zeros"] * bool(self.dead)
        return "; ".join([f"{text} were checked individually", *details])


@dataclass
class Report:
    """The result of verifying an ONNX file.

    `inputs`: the name, dtype and shape of each input of the file.
    `outputs`: the name, dtype and shape of each output of the file.
    `checks`: the comparisons of the whole model, by stage and output.
    `basis`: a description of the test inputs.
    `notes`: warnings and other remarks about the result.
    `source`: the source's format, or None if the conversion was not verified.
    `path`: the file's path, or None if no file was written.
    `stretches`: the layerwise comparisons, one for each subgraph, in execution order.
    `coverage`: the layer coverage, or None if no layers were compared.
    `reproducer`: the subgraph, inputs and expected outputs of the first mismatch, or None.
    `attachments`: the paths of the written artifacts, under the keys "report" and "repro".
    `doubt`: a difference between the source's Keras backend and TensorFlow's, or "".
    `rewrites`: the number of matches of each rewrite rule, by rule name.
    `input_coverage`: the boundary conditions that the test inputs met, by kind.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    checks: list[Check] = field(default_factory=list)
    basis: str = ""
    notes: list[str] = field(default_factory=list)
    source: str | None = None
    path: str | None = None
    stretches: list[Check] = field(default_factory=list)
    coverage: Coverage | None = None
    reproducer: Reproducer | None = None
    attachments: dict[str, str] = field(default_factory=dict)
    doubt: str = ""
    rewrites: dict[str, int] = field(default_factory=dict)
    input_coverage: list[InputCoverage] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"Report(passed={self.passed}, path={self.path!r}, verdict={self.verdict!r})"

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return bool(self.checks) and self.first_mismatch is None

    @property
    def first_mismatch(self) -> Check | None:
        """The first `Check` that failed, in execution order, or None."""
        return next((c for c in (*self.stretches, *self.checks) if not c.passed), None)

    @property
    def verdict(self) -> str:
        """A one-sentence summary of the result."""
        if (mismatch := self.first_mismatch) is not None:
            verdict = f"{_FAILURE_SUMMARIES[mismatch.stage]}: {str(mismatch).rstrip('.')}."
            if mismatch.optimization and self.source is not None:
                verdict += " The conversion is correct."
            return f"{verdict} {self.doubt}".rstrip()
        if self.source is None:
            caveat = f"The conversion was not verified: that requires {format_option('source')}."
            return f"onnxruntime and the reference executor agree. {caveat}"
        if self.coverage is not None:
            return f"The source, the reference executor and onnxruntime agree: {self.coverage}."
        exact_units = (ErrorUnit.ROUNDING, ErrorUnit.PIXEL, ErrorUnit.PERCENT)
        if any(check.unit not in exact_units for check in self.checks):
            return "The file is within tolerance, both against its source and on onnxruntime."
        return "The source, the reference executor and onnxruntime agree at the outputs."

    def to_dict(self) -> dict[str, Any]:
        """Return the report as a JSON-serializable dictionary."""
        mismatch, coverage = self.first_mismatch, self.coverage
        return {
            "passed": self.passed,
            "verdict": self.verdict,
            "path": self.path,
            "source": self.source,
            "inputs": list(map(_serialize_spec, self.inputs)),
            "outputs": list(map(_serialize_spec, self.outputs)),
            "basis": self.basis,
            "coverage": coverage and asdict(coverage) | {"share": coverage.share},
            "input_coverage": list(map(asdict, self.input_coverage)),
            "limit": MAX_ERROR_RATIO,
            "first_mismatch": mismatch and _serialize_check(mismatch),
            "stretches": list(map(_serialize_check, self.stretches)),
            "checks": list(map(_serialize_check, self.checks)),
            "notes": self.notes,
            "attachments": self.attachments,
            "rewrites": self.rewrites,
        }


def _serialize_spec(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "dtype": format_dtype(spec.dtype), "shape": spec.shape}


def _serialize_check(check: Check) -> dict[str, Any]:
    items = (asdict(check) | {"passed": check.passed}).items()
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in items}


class VerificationError(CnnxError):
    """The model failed verification, so no file was written. `report` holds the details."""

    def __init__(self, report: Report, advice: str = ""):
        self.report = report
        outcome = f"No file was written. {advice}".strip()
        super().__init__(f"Export stopped at verification. {report.verdict}\n{outcome}")
