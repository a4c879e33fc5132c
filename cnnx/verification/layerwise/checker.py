"""Check a file layer by layer, running each subgraph on the source's activations."""

from cnnx.verification.cases import VerificationCase
from cnnx.verification.layerwise.alignment import Alignment, SubstitutionHook
from cnnx.verification.layerwise.known_matches import KnownMatches, Record
from cnnx.verification.layerwise.localization import guess_wrong_value
from cnnx.verification.layerwise.search import ActivationIndex, search_alignment
from cnnx.verification.layerwise.subgraph_checks import SubgraphChecker
from cnnx.verification.layerwise.verdict import Verdict, decide_verdict
from cnnx.verification.reference_graph import GraphUnderTest
from cnnx.verification.tolerance.baseline import Baseline


def check_layers(
    file: GraphUnderTest,
    record: Record | None,
    baseline: Baseline,
    case: VerificationCase,
    measure_all: bool,
) -> tuple[SubgraphChecker, Verdict]:
    """Align `file` with the source by its `record`, or by a search if it has none."""
    known, graph, feeds = KnownMatches(file, baseline, case), file.graph, file.get_feeds(case.feeds)
    checker = SubgraphChecker(baseline, case, known.baseline_values, measure_all)
    if record is not None:
        hook = SubstitutionHook(graph.model.graph, known.resolve_record(record))
        verdict = decide_verdict(checker, Alignment.from_run(graph, feeds, hook))
        if verdict.failure is None:
            return checker, verdict
        index, matches, outputs = ActivationIndex(known.layers), hook.matches, [verdict.failure]
    else:
        index, matches = ActivationIndex(known.layers), known.outputs
        verdict = decide_verdict(checker, search_alignment(graph, feeds, matches, index))
        outputs = list(verdict.alignment.matches)
    # A further match can localize a failure or reveal one, but cannot overturn it.
    if guess := guess_wrong_value(checker, verdict, index, outputs):
        alignment = search_alignment(graph, feeds, {**guess, **matches}, index)
        if (refined := decide_verdict(checker, alignment)).failure is not None:
            return checker, refined
    return checker, verdict
