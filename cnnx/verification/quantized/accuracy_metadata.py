"""Read and write the accuracy metadata of a quantized file, and measure what it records."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from cnnx.data import Feeds
from cnnx.errors import CnnxError
from cnnx.metadata_keys import QUANTIZATION_KEY
from cnnx.runtime import Session
from cnnx.runtime.batching import BatchRunner, select_batch_size
from cnnx.tensor_spec import Arrays
from cnnx.verification.cases import Runner
from cnnx.verification.quantized.accuracy_metrics import (
    Drop,
    Metric,
    MetricAccumulator,
    MetricConfig,
)

UNLIMITED_DROP = 100.0
_RANDOM_INPUT_COUNT = 8
_MAX_RANDOM_INPUT_SIZE = 1 << 28
# Another CPU or a GPU may round differently, which gives a different error of the same magnitude.
_ERROR_LIMIT_FACTOR, _MIN_ERROR_LIMIT = 3.0, 1.0
# These strings and the JSON keys below are a file format: existing files must remain readable.
_STORED_METRICS = {
    Metric.ACCURACY: "top-1 accuracy",
    Metric.AGREEMENT: "top-1 agreement",
    Metric.RELATIVE: "relative error",
    Metric.EQUALITY: "equal elements",
}
_RANKED = "ranked"


class AccuracyTolerance(NamedTuple):
    """The maximum drop of one output in percentage points, by a metric that needs no labels."""

    metric_config: MetricConfig
    max_drop: float


class RandomInputSpec(NamedTuple):
    shape: tuple[int, ...]
    low: float
    high: float


@dataclass(frozen=True)
class AccuracyMetadata:
    """The `cnnx.quantization` metadata. It stores input ranges, and no user samples."""

    precision: str
    max_drop: float
    tolerances: dict[str, AccuracyTolerance]
    random_inputs: dict[str, RandomInputSpec]
    errors: dict[str, float]  # Each output's relative error on the random inputs, in percent.

    @classmethod
    def from_model(cls, model: ir.Model) -> AccuracyMetadata | None:
        if QUANTIZATION_KEY not in model.metadata_props:
            return None
        metrics = {stored: metric for metric, stored in _STORED_METRICS.items()}
        try:
            fields = json.loads(model.metadata_props[QUANTIZATION_KEY])
            tolerances = {
                name: AccuracyTolerance(
                    MetricConfig(metrics[key], float(threshold), _RANKED in flags), float(drop)
                )
                for name, ((key, threshold, *flags), drop) in fields["allowances"].items()
            }
            inputs = {
                name: RandomInputSpec(tuple(map(int, shape)), float(low), float(high))
                for name, (shape, low, high) in fields["probe"].items()
            }
            errors = {name: float(points) for name, points in fields["probe_errors"].items()}
            metadata = cls(str(fields["to"]), float(fields["max_drop"]), tolerances, inputs, errors)
            metadata._validate_fields(model)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise CnnxError(
                f"The file's metadata {QUANTIZATION_KEY!r} is corrupt, or the graph was edited "
                "after quantization. Quantize the float32 file again."
            ) from error
        return metadata

    def _validate_fields(self, model: ir.Model) -> None:
        inputs, outputs = ({x.name for x in xs} for xs in (model.graph.inputs, model.graph.outputs))
        if {*self.tolerances, *self.errors} - outputs or self.random_inputs.keys() != inputs:
            raise ValueError("The stored input or output names differ from the graph's.")
        for shape, low, high in self.random_inputs.values():
            is_valid = min(shape, default=0) >= 0 and 0 <= high - low < math.inf
            if not is_valid or math.prod(shape) > _MAX_RANDOM_INPUT_SIZE:
                raise ValueError(f"Invalid random input: shape {shape}, range {low}..{high}.")

    def to_json(self) -> str:
        fields: dict[str, object] = {"to": self.precision, "max_drop": self.max_drop}
        fields["allowances"] = {
            name: [
                [_STORED_METRICS[config.metric], config.threshold] + [_RANKED] * config.is_ranked,
                max_drop,
            ]
            for name, (config, max_drop) in self.tolerances.items()
        }
        fields["probe"] = {name: [x.shape, x.low, x.high] for name, x in self.random_inputs.items()}
        return json.dumps(fields | {"probe_errors": self.errors}, separators=(",", ":"))

    def get_error_limit(self, output: str) -> float:
        return max(_ERROR_LIMIT_FACTOR * self.errors[output], _MIN_ERROR_LIMIT)


def measure_random_input_errors(
    random_inputs: Mapping[str, RandomInputSpec], run_float: Runner, session: Session
) -> dict[str, float]:
    """Return the relative error of each float output of `session`, in percent."""
    accumulators: dict[str, MetricAccumulator] = {}
    rng = np.random.default_rng(0)
    for _ in range(_RANDOM_INPUT_COUNT):
        feeds = {}
        for spec in session.inputs:
            shape, low, high = random_inputs[spec.name]
            x = rng.uniform(low, high, shape)
            feeds[spec.name] = np.asarray(x if spec.dtype.kind == "f" else x.round(), spec.dtype)
        expected, actual = run_float(feeds), session.run(feeds)
        for name in (name for name, y in actual.items() if y.dtype.kind == "f"):
            accumulators.setdefault(name, MetricAccumulator(name, MetricConfig(Metric.RELATIVE)))
            accumulators[name].add(expected[name][None], actual[name][None])
    return {name: accumulator.compute_drop().points for name, accumulator in accumulators.items()}


def measure_drops(
    feeds: Feeds, configs: Mapping[str, MetricConfig], run_float: Runner, session: Session
) -> list[Drop]:
    """Return the accuracy drop of each output in `configs`, over all samples of `feeds`."""
    float_names = {spec.name: f"{spec.name} (float)" for spec in session.outputs}

    def run_both_models(batch: Arrays) -> Arrays:
        expected, actual = run_float(batch), session.run(batch)
        return actual | {float_names[name]: expected[name] for name in actual}

    specs = [dataclasses.replace(spec, name=float_names[spec.name]) for spec in session.outputs]
    batch_size = select_batch_size(feeds, session.provider)
    accumulators = {name: MetricAccumulator(name, config) for name, config in configs.items()}
    for _, _, rows in BatchRunner(run_both_models, feeds, [*session.outputs, *specs], batch_size):
        for name, accumulator in accumulators.items():
            accumulator.add(rows[float_names[name]], rows[name])
    return [accumulator.compute_drop() for accumulator in accumulators.values()]
