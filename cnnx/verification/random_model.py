"""Verify a file that draws random numbers: a copy with fixed draws, and then the file itself."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from cnnx.graphs import origins
from cnnx.messages import format_count
from cnnx.onnx_io.serialization import serialize_model
from cnnx.runtime import Session
from cnnx.source_protocol import RandomSource, Source, StatefulSource
from cnnx.tensor_spec import Arrays
from cnnx.verification import random_nodes
from cnnx.verification.report.results import Report, Stage, StageFailure, attribute_errors
from cnnx.verification.request import CandidateModel, Request

type FeedPair = tuple[Arrays, Arrays]  # The same feeds, by the source's and by the file's names.
_CALL_COUNT = 6


def has_random_nodes(*models: ir.Model | None) -> bool:
    return any(random_nodes.list_random_nodes(model) for model in models if model is not None)


def fix_draws(candidate: CandidateModel, request: Request) -> tuple[CandidateModel, Request]:
    """Return copies of the file and the source with equal draws. Modify the baseline likewise."""
    model, baseline, source = candidate.model.clone(), request.baseline, request.source
    baseline_nodes = [] if baseline is None else random_nodes.list_random_nodes(baseline)
    keys = random_nodes.list_draw_keys(baseline_nodes)
    file_keys = random_nodes.match_draw_keys(random_nodes.list_random_nodes(model), baseline_nodes)
    record = None if baseline is None else origins.load_origins(model, baseline.graph)
    random_nodes.fix_model_draws(model, file_keys)
    if baseline is not None:
        random_nodes.fix_model_draws(baseline, keys)
        if record is not None:
            origins.reindex_origins(model, baseline.graph, record)
    if isinstance(source, RandomSource):
        request = replace(request, source=source.fix_draws(keys))
    return replace(candidate, model=model, file=serialize_model(model)), request


def check_random_file(
    report: Report, model: ir.Model, session: Session, source: Source | None, case: FeedPair
) -> None:
    """Test each random node of the real file, and run that file."""
    nodes, (source_feeds, file_feeds) = random_nodes.list_random_nodes(model), case
    checks = (random_nodes.check_distribution(model, node, session.provider) for node in nodes)
    report.checks += filter(None, checks)
    with attribute_errors(Stage.RUNTIME):
        calls = [session.run(file_feeds) for _ in range(_CALL_COUNT)]
    # A source with state restores all of its variables after each call, including its seeds.
    has_state = isinstance(source, StatefulSource) and source.state
    is_varying = any(map(_is_always_new, _iterate_float_outputs(calls)))
    if isinstance(source, RandomSource) and is_varying and not has_state:
        first, *others = source.repeat_run(source_feeds, _CALL_COUNT)
        if all(np.array_equal(first[name], other[name]) for other in others for name in first):
            problem = "the file draws anew on every call, but the source's seed never changes"
            raise StageFailure(Stage.CONVERSION, problem)
    if not nodes:  # The source draws only in a branch that never runs.
        return
    report.notes.append(
        f"The file has {format_count(len(nodes), 'random node')}, so its outputs differ between "
        "calls. It was compared on fixed draws, and each node's distribution was tested."
    )


def _iterate_float_outputs(calls: list[Arrays]) -> Iterator[list[np.ndarray]]:
    return ([call[name] for call in calls] for name, y in calls[0].items() if y.dtype.kind == "f")


def _is_always_new(arrays: list[np.ndarray]) -> bool:
    return len({array.tobytes() for array in arrays}) == len(arrays)
