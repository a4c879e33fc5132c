"""Benchmark each Conv geometry in isolation, which quickly eliminates most algorithms."""

import statistics
import time
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from cnnx.graphs import IR_VERSION, OPSET
from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import move_channels_first
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.winograd.tiling import ConvGeometry
from cnnx.progress import Progress, ProgressEvent
from cnnx.runtime.latency import LatencyBenchmark, estimate_speedups
from cnnx.tuning.rewrites.apply_winograd import apply_winograd
from cnnx.tuning.search_space import ConvAlgorithm, SearchSpace

_ROUND_COUNT = 3  # Machine performance drifts over seconds, so each round visits all layers.
_TIMEOUT_SECONDS = 20
_PRUNING_RATIO = 0.8  # An algorithm below this fraction of the best speedup is eliminated.
_MAX_MULTIPLY_ADDS = 1 << 30  # A batch with more arithmetic than this adds no information.

type Speedups = dict[ConvAlgorithm, float]


def benchmark_algorithms(
    space: SearchSpace, batch: int, threads: int | None, progress: Progress
) -> Speedups:
    """Return each algorithm's speedup over the direct Conv. Skip geometries after the timeout."""
    measurements: dict[ConvAlgorithm, list[float]] = defaultdict(list)
    speedups: Speedups = {}
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for round_number in range(1, _ROUND_COUNT + 1):
        for index, (geometry, algorithms) in enumerate(space.items(), 1):
            cutoff = _PRUNING_RATIO * max(1, *(speedups.get(a, 0) for a in algorithms))
            candidates = [a for a in algorithms if speedups.get(a, cutoff) >= cutoff]
            if not candidates or (speedups and time.monotonic() > deadline):
                continue
            stage = f"Tuning: timing layers, round {round_number}"
            progress(ProgressEvent(stage, index, len(space)))
            for algorithm, speedup in _time_layer(geometry, candidates, batch, threads).items():
                measurements[algorithm].append(speedup)
                speedups[algorithm] = statistics.harmonic_mean(measurements[algorithm])
    return speedups


def _time_layer(
    geometry: ConvGeometry, algorithms: list[ConvAlgorithm], batch: int, threads: int | None
) -> Speedups:
    batch = min(batch, max(_MAX_MULTIPLY_ADDS // geometry.multiply_adds, 1))
    x = np.ones((batch, *geometry.input_size, geometry.channel_count), "float32")
    benchmark, layer = LatencyBenchmark({"x": x}, threads), _build_layer_model(geometry)
    models = [layer, *(apply_winograd(layer, {geometry: algorithm}) for algorithm in algorithms)]
    baseline, *candidates = (benchmark.bind_model(serialize_model(model)) for model in models)
    return dict(zip(algorithms, estimate_speedups(baseline, candidates), strict=True))


def _build_layer_model(geometry: ConvGeometry) -> ir.Model:
    """Build a Conv between two pools, so that its input and output use the NCHWc layout."""
    x = ir.val("x", ir.DataType.FLOAT, ["batch", *geometry.input_size, geometry.channel_count])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": OPSET}, name="layer")
    op = Builder(graph, [])
    weights = np.ones((geometry.filter_count, geometry.channel_count, *geometry.kernel), "float32")
    attributes = {name: getattr(geometry, name) for name in ("strides", "dilations", "pads")}
    y = op.MaxPool(move_channels_first(op, x), kernel_shape=[1] * len(geometry.input_size))
    y = op.Relu(op.Conv(y, weights, [0] * len(weights), **attributes))
    graph.outputs.append(op.GlobalAveragePool(y))
    return ir.Model(graph, ir_version=IR_VERSION)
