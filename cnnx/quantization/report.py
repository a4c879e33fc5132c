"""The effect of quantization on a model's size, latency and accuracy."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from cnnx.errors import CnnxError
from cnnx.messages import format_count
from cnnx.options import Precision
from cnnx.verification.quantized.accuracy_metadata import UNLIMITED_DROP
from cnnx.verification.quantized.accuracy_metrics import Drop


@dataclass
class QuantizationReport:
    """The result of `quantize`. A field that was not measured is None or empty.

    `to`: the target precision, "int8" or "fp16".
    `max_drop`: the accuracy budget in percentage points; 100 disables it.
    `path`: the output file, if it was written.
    `size`: the file size in bytes, before and after quantization.
    `latency`: the median seconds per call, before and after quantization.
    `speedup`: the median ratio of float latency to quantized latency.
    `drops`: the accuracy drop of each output.
    `calibration_samples`: the number of samples used for calibration.
    `lowered`: the number of quantized layers.
    `kept`: each layer left in float32, with the reason: "speed", "accuracy" or "range".
    `notes`: warnings about the data and the measurements.
    """

    to: Precision
    max_drop: float
    path: str | None = None
    size: tuple[int, int] | None = None
    latency: tuple[float, float] | None = None
    speedup: float | None = None
    drops: list[Drop] = field(default_factory=list)
    calibration_samples: int = 0
    lowered: int = 0
    kept: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        layers = format_count(self.lowered, "layer")
        drop = f", drop {self.drop.points:.2f} points" if self.drops else ""
        return f"<QuantizationReport {self.path!r}: {layers} in {self.to}{drop}>"

    @property
    def has_budget(self) -> bool:
        """Whether `drops` were measured on held-out samples instead of calibration samples."""
        return self.max_drop < UNLIMITED_DROP

    @property
    def drop(self) -> Drop:
        """The largest accuracy drop of any output."""
        return max(self.drops, key=lambda drop: drop.points)

    @property
    def has_enough_samples(self) -> bool:
        """Whether the held-out samples confirm the budget with about 95% confidence."""
        is_evaluated = self.has_budget and bool(self.drops)
        return is_evaluated and all(drop.ceiling <= self.max_drop for drop in self.drops)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as a JSON-serializable dict."""
        return dataclasses.asdict(self) | {
            "drops": list(map(_serialize_drop, self.drops)),
            "held_out": self.has_budget,
            "has_enough_samples": self.has_enough_samples,
        }


class BudgetError(CnnxError):
    """No quantized model is both within the budget and faster. `report` has the measurements."""

    def __init__(self, message: str, report: QuantizationReport):
        super().__init__(message)
        self.report = report


def _serialize_drop(drop: Drop) -> dict[str, Any]:
    fields = dataclasses.asdict(drop) | {"after": drop.after, "ceiling": drop.ceiling}
    return {k: None if v == math.inf or v == -math.inf else v for k, v in fields.items()}
