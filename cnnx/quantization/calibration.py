"""Collect the range and the channel means of a float model's tensors on calibration samples."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_input, get_rank, is_float32
from cnnx.onnx_io.serialization import serialize_model
from cnnx.quantization.op_support import is_weighted
from cnnx.runtime import Session
from cnnx.tensor_spec import Arrays


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self).all())

    def clip(self, bounds: Interval) -> Interval:
        return Interval(*np.clip(self, *bounds).tolist())

    def is_superset(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high


class CalibrationStatistics(NamedTuple):
    """Statistics by value name."""

    min_max_ranges: dict[str, Interval]
    averaged_ranges: dict[str, Interval]  # The mean of per-batch ranges, which resists outliers.
    channel_means: dict[str, np.ndarray]  # Of each weighted layer's input, by its output's name.


def collect_statistics(
    model: ir.Model, batches: Iterable[Arrays], threads: int | None
) -> CalibrationStatistics:
    """Run `batches` with the reductions inside the graph, so that no activation is retained."""
    graph = (model := model.clone()).graph
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    values = [value for value in values if value.name and is_float32(value)]
    layers = [node for node in graph if is_weighted(node)]
    op = Builder(graph, ["calibration"])
    bounds = [reduce(x, keepdims=0) for x in values for reduce in (op.ReduceMin, op.ReduceMax)]
    means = {str(node.outputs[0].name): _build_channel_means(op, node) for node in layers}
    graph.outputs.extend([*bounds, *means.values()])
    session = Session(serialize_model(model), threads=threads)

    low, high = np.full(len(values), np.inf), np.full(len(values), -np.inf)
    range_sums, batch_count = np.zeros((len(values), 2)), 0
    sums: dict[str, np.ndarray] = dict.fromkeys(means, np.zeros(()))
    for feeds in batches:
        outputs = session.run(feeds)
        ranges = np.reshape([outputs[bound.name] for bound in bounds], (-1, 2))
        low, high = np.minimum(low, ranges[:, 0]), np.maximum(high, ranges[:, 1])
        with np.errstate(invalid="ignore"):
            range_sums, batch_count = range_sums + ranges, batch_count + 1
            sums = {name: sums[name] + outputs[str(value.name)] for name, value in means.items()}
    names = [str(value.name) for value in values]
    return CalibrationStatistics(
        dict(zip(names, map(Interval, low.tolist(), high.tolist(), strict=True), strict=True)),
        dict(zip(names, map(Interval._make, (range_sums / batch_count).tolist()), strict=True)),
        {name: np.nan_to_num(total / batch_count) for name, total in sums.items()},
    )


def _build_channel_means(op: Builder, layer: ir.Node) -> ir.Value:
    x, channel_axis = get_input(layer, 0), 1 if layer.op_type == "Conv" else -1
    rank = get_rank(x) or 1
    axes = [axis for axis in range(rank) if axis != channel_axis % rank]
    return op.ReduceMean(x, axes, keepdims=0, noop_with_empty_axes=1)
