"""Count the matches of each rule, and measure its speedup by optimizing without it.

A rule is measured on the network where it has the most matches per node.
"""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from cnnx import sources
from cnnx.onnx_io.loading import load_model
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.canonicalize_model import canonicalize_onnx
from cnnx.passes.finalize_names import finalize_model
from cnnx.passes.rewriting import MATCH_COUNTS, RewritePass
from cnnx.runtime.latency import LatencyBenchmark, compute_speedup
from cnnx.runtime.synthetic_inputs import generate_feeds, resolve_input_shapes
from cnnx.targets import X86, Target
from cnnx.translate import translate_source
from tools.benchmark.baselines import THREAD_COUNT
from tools.benchmark.inference_latency import measure_latencies
from tools.benchmark.keras_export import get_keras_export
from tools.benchmark.tables import MarkdownTable
from tools.model_zoo import networks

# Keras's exports have redundant nodes that cnnx's translation does not emit.
_KERAS_EXPORTS = ("keras/unet", "keras/mobilenet_v3_small")


def main(jobs: list[str], batch: int = 1) -> None:
    """`jobs` are names of rules and of networks. The default is all of either."""
    all_names = [*networks.ZOO, *networks.DEVELOPMENT_NETWORKS, *networks.HELD_OUT, *_KERAS_EXPORTS]
    all_rules = list(dict.fromkeys(_iterate_rule_names(X86)))
    names = [name for name in jobs if name not in all_rules] or all_names
    models = {name: _load_unoptimized(name) for name in names}
    counts = {name: X86.optimize(model).meta[MATCH_COUNTS] for name, model in models.items()}
    table = MarkdownTable("Rule", ["networks", "measured on", "matches"], ["speedup"])
    for rule in [name for name in jobs if name in all_rules] or all_rules:
        matches = {name: counts[name][rule] for name in names if counts[name][rule]}
        if not matches:
            table.add_row(rule, ["0", "", ""], [None])
            continue
        name = max(matches, key=lambda name: matches[name] / len(models[name].graph))
        speedup = _measure_rule(rule, models[name], batch)
        table.add_row(rule, [str(len(matches)), name, str(matches[name])], [speedup])


def _load_unoptimized(name: str) -> ir.Model:
    if name in _KERAS_EXPORTS:
        return canonicalize_onnx(load_model(get_keras_export(name.removeprefix("keras/"))[0]))
    source, _ = networks.build_network(name)
    return translate_source(sources.load_source(source)).model


def _iterate_rule_names(target: Target) -> Iterator[str]:
    for stage in (*target.passes, *target.float_passes):
        yield from repr(stage).split(", ")


def _remove_rule(target: Target, name: str) -> Target:
    def filter_passes(passes):
        return [
            RewritePass([rule for rule in stage.rules if rule.name != name])
            if isinstance(stage, RewritePass)
            else stage
            for stage in passes
            if repr(stage) != name
        ]

    return replace(
        target, passes=filter_passes(target.passes), float_passes=filter_passes(target.float_passes)
    )


def _measure_rule(name: str, unoptimized: ir.Model, batch: int) -> float:
    feeds = generate_feeds(unoptimized, resolve_input_shapes(unoptimized, batch, 1))
    benchmark, calls = LatencyBenchmark(feeds, THREAD_COUNT), {}
    for label, target in (("without", _remove_rule(X86, name)), ("with", X86)):
        model = target.optimize(unoptimized)
        finalize_model(model, [value.name for value in unoptimized.graph.outputs], {})
        calls[label] = benchmark.bind_model(serialize_model(model))
    return compute_speedup(*measure_latencies(calls, 0.02, total_seconds=2.5).values())
