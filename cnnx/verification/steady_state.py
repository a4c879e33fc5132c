"""Advance a source until its delay lines are full, since zeros hide the weights of old frames."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cnnx.errors import CnnxError
from cnnx.verification.cases import CaseRunner, VerificationCase

_MAX_CALL_COUNT = 256


def create_steady_state_cases(
    cases: Sequence[VerificationCase], runner: CaseRunner
) -> list[VerificationCase]:
    """Repeat the inputs of `cases` until a call changes no further element of the initial state.

    Return the next call as a case, unless `cases` already started from such a state.
    """
    initial = {name: cases[0].feeds[name] for name in runner.state_feeds}
    changed = {name: np.zeros(x.shape, bool) for name, x in initial.items()}

    def mark_changes(feeds: dict[str, np.ndarray]) -> bool:
        updates = {name: (feeds[name] != x) & ~changed[name] for name, x in initial.items()}
        changed.update({name: changed[name] | update for name, update in updates.items()})
        return any(update.any() for update in updates.values())

    for case in cases:
        mark_changes(case.feeds)
    if not mark_changes(runner.state_feeds):
        return []
    uncaptured, inputs = replace(runner, capture=None), itertools.cycle(c.feeds for c in cases)
    try:
        for feeds in itertools.islice(inputs, _MAX_CALL_COUNT):
            uncaptured.accept_case(uncaptured.run_case(feeds))
            if not mark_changes(uncaptured.state_feeds):
                break
        runner.state_feeds = uncaptured.state_feeds
        case = runner.accept_case(runner.run_case(next(inputs)))
    except CnnxError:  # The source may admit only a limited number of calls.
        return []
    return [case] if case.finite_fraction >= cases[0].finite_fraction else []
