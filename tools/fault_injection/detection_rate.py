"""Inject every fault into every file, and count those that the verifier and `allclose` detect."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

import cnnx
from cnnx.verification.reference_graph import ReferenceGraph
from tools.benchmark.tables import MarkdownTable
from tools.fault_injection.models import FaultInjectionTarget, generate_held_out_feeds
from tools.fault_injection.mutations import FAULTS, inject_fault, select_fault_sites
from tools.fault_injection.sites import KERNEL_OP_TYPES, FaultSite, NodeLayerMap

TOLERANCES = {"allclose 1e-4": 1e-4, "allclose 1e-5": 1e-5}
COLUMNS = ["injected", "detected", "localized", *TOLERANCES]
NO_FAULT = "none: a correct file"
_HELD_OUT_SAMPLE_COUNT = 8


def is_localized(mismatch, site: FaultSite) -> bool:
    """Return whether `mismatch` names the faulty layer, and only layers fused with it."""
    if site.layer is not None and mismatch.layer.rpartition("/")[2] == site.layer:
        return True
    kernel_count = sum(
        node.endswith(tuple(f"({op})" for op in KERNEL_OP_TYPES)) for node in mismatch.nodes
    )
    if site.layer is None:
        names = {node.rpartition(" (")[0] for node in mismatch.nodes}
        return kernel_count <= 1 and site.node.name in names
    return kernel_count <= 1 and site.layer in [name.rpartition("/")[2] for name in mismatch.layers]


def _cache_results(run):
    """Cache the results of `run`, since every fault is verified on the same inputs."""
    cache = {}

    def run_cached(feeds):
        key = tuple((x.shape, x.tobytes()) for x in feeds.values())
        return cache[key] if key in cache else cache.setdefault(key, run(feeds))

    return run_cached


class DetectionHarness:
    """Injects faults into one correct file of one model."""

    def __init__(self, target: FaultInjectionTarget, model: ir.Model, content: bytes):
        self._target, self._model, self._content = target, model, content
        feeds = generate_held_out_feeds(target, _HELD_OUT_SAMPLE_COUNT)
        self._expected = list(target.loaded_source.run(feeds[0]).values())
        names = [value.name for value in model.graph.inputs]
        self._feeds = [dict(zip(names, feed.values(), strict=True)) for feed in feeds]
        self.layer_map = NodeLayerMap(
            model, *self._record_types(), target.loaded_source.keras_model
        )

    def iterate_outcomes(
        self, faults=FAULTS
    ) -> Iterator[tuple[str, FaultSite | None, dict[str, bool], str]]:
        yield NO_FAULT, None, *self._evaluate_file(self._model, self._content, None)
        for fault in faults:
            for site in select_fault_sites(fault, self.layer_map):
                faulty = inject_fault(self._model, site)
                outcome, verdict = self._evaluate_file(
                    faulty, ir.to_proto(faulty).SerializeToString(), site
                )
                if outcome["detected"] or site.has_certain_effect or self._has_effect(faulty, site):
                    yield fault, site, outcome, verdict
                else:
                    yield fault, site, {"no effect": True}, ""

    def _evaluate_file(self, model: ir.Model, content: bytes, site: FaultSite | None):
        report = self._target.verify(model, content)
        mismatch = report.first_mismatch
        outcome = {"injected": True, "detected": mismatch is not None}
        outcome["localized"] = bool(mismatch and site and is_localized(mismatch, site))
        results = cnnx.Session(content).run(self._feeds[0]).values()
        pairs = list(zip(results, self._expected, strict=True))
        for column, tolerance in TOLERANCES.items():
            outcome[column] = not all(
                a.shape == b.shape and np.allclose(a, b, tolerance, tolerance) for a, b in pairs
            )
        return outcome, f"{report.verdict} {mismatch.pattern if mismatch else ''}"

    def _record_types(self) -> tuple[dict, dict]:
        graph = self._model.graph
        shapes = {value: self._feeds[0][value.name].shape for value in graph.inputs}
        dtypes = {}

        def record_shapes(node, inputs, compute):
            outputs = compute(inputs)
            for value, array in zip((*node.inputs, *node.outputs), inputs + outputs, strict=False):
                shapes[value] = getattr(array, "shape", ())
                dtypes[value] = getattr(array, "dtype", None)
            return outputs

        ReferenceGraph(self._model).run(self._feeds[0], np.float32, record_shapes)
        return shapes, dtypes

    def _has_effect(self, faulty: ir.Model, site: FaultSite) -> bool:
        """Return whether the fault changes its node's output by more than float32's epsilon."""
        # A Shape node may have unused elements, so its effect is measured at the model's output.
        is_shape = site.node.op_type == "Shape"
        name = (self._model.graph if is_shape else site.node).outputs[0].name
        executors = [cnnx.reference.Executor(model) for model in (self._model, faulty)]
        for feeds in self._feeds:
            expected, actual = (executor.run(feeds, [name])[name] for executor in executors)
            limit = np.finfo("float32").eps * abs(expected).max()
            if actual.shape != expected.shape or abs(actual - expected).max() > limit:
                return True
        return False


def main(targets: list[FaultInjectionTarget]) -> bool:
    by_fault: dict[str, Counter] = {fault: Counter() for fault in (*FAULTS, NO_FAULT)}
    by_exporter: dict[str, Counter] = defaultdict(Counter)
    while targets:
        target = targets.pop(0)  # It releases the memory of each finished model.
        files = list(target.iterate_exports())
        target.loaded_source.capture_activations = _cache_results(
            target.loaded_source.capture_activations
        )
        for exporter, model, content in files:
            harness = DetectionHarness(target, model, content)
            for fault, site, outcome, verdict in harness.iterate_outcomes():
                by_fault[fault].update(outcome)
                by_exporter[exporter].update(outcome if site else {})
                flags = ",".join(column for column, is_set in outcome.items() if is_set)
                location = f"{site.node.name} of {site.layer}" if site else ""
                print(
                    target.name,
                    exporter,
                    fault,
                    location,
                    flags,
                    verdict,
                    sep="\t",
                    file=sys.stderr,
                )
    total = sum(by_exporter.values(), Counter())
    totals = {f"all, in {name} files": counts for name, counts in by_exporter.items()}
    table = MarkdownTable("Fault", COLUMNS, [])
    for name, counts in (by_fault | totals | {"all": total}).items():
        table.add_row(name, [str(counts[column]) for column in COLUMNS], [])
    print(f"\n{total['no effect']} more changed no value, and are not counted.")
    is_complete = total["detected"] == total["injected"] and not by_fault[NO_FAULT]["detected"]
    return is_complete and total["localized"] >= 0.95 * total["injected"]
