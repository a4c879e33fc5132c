"""Measure latency in interleaved rounds, so that system load affects all models equally."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnxruntime as ort

from cnnx.file_io import PathLike
from cnnx.options import Provider
from cnnx.runtime import Session
from cnnx.tensor_spec import Arrays

type BoundCall = Callable[[], object]

_ROUND_COUNTS = (3, 3, 6, 12, 12)  # The sign test is evaluated after each of these groups.
_ROUND_SECONDS = 0.012
_TIME_LIMIT_SECONDS = 4
_MIN_Z_SCORE = 2.3


def interleave_calls(
    calls: Mapping[str, BoundCall], *, round_count: int, seconds_per_round: float = 0.0
) -> dict[str, list[float]]:
    """Return the median latency of each of `calls` in each round, in seconds."""
    for call in calls.values():
        call()
    names = list(calls)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for index in range(round_count):
        shift = index % len(names)
        for name in names[shift:] + names[:shift]:
            seconds[name].append(statistics.median(time_calls(calls[name], seconds_per_round)))
    return seconds


def compute_speedup(baseline: list[float], candidate: list[float]) -> float:
    """Return the median of the per-round latency ratios."""
    return statistics.median(a / b for a, b in zip(baseline, candidate, strict=True))


def time_calls(call: BoundCall, seconds: float) -> list[float]:
    """Repeat `call` for `seconds`, at least once, and return the latency of each call."""
    latencies: list[float] = []
    deadline = (now := time.perf_counter()) + seconds
    while not latencies or now < deadline:
        start = time.perf_counter()
        call()
        now = time.perf_counter()
        latencies.append(now - start)
    return latencies


@dataclass(frozen=True)
class LatencyComparison:
    baseline_seconds: float
    candidate_seconds: float
    speedup: float
    is_faster: bool


@dataclass(frozen=True)
class LatencyBenchmark:
    feeds: Arrays
    threads: int | None
    provider: Provider = Provider.CPU

    def bind_model(self, model: PathLike | bytes) -> BoundCall:
        options = ort.SessionOptions()
        # The threads of an idle session would otherwise spin and slow down the timed session.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return Session(model, self.provider, self.threads, options=options).bind(self.feeds)


def estimate_speedups(baseline: BoundCall, candidates: list[BoundCall]) -> list[float]:
    """Estimate the speedup of each of `candidates` in 3 rounds, without a significance test."""
    calls = {str(index): call for index, call in enumerate([baseline, *candidates])}
    first, *rest = interleave_calls(calls, round_count=3, seconds_per_round=_ROUND_SECONDS).values()
    return [compute_speedup(first, seconds) for seconds in rest]


def compare_latency(
    baseline: BoundCall,
    candidate: BoundCall,
    min_speedup: float = 1.03,
    max_rounds: int = 36,
    *,
    count_any_speedup: bool = False,
) -> LatencyComparison:
    """Set `is_faster` if the median speedup exceeds `min_speedup` and passes a sign test.

    The test counts the rounds with a speedup above `min_speedup`, or above 1 if
    `count_any_speedup`. Rounds are added while the result is not significant.
    """
    threshold = 1 if count_any_speedup else min_speedup
    calls = {"baseline": baseline, "candidate": candidate}
    rounds: list[tuple[float, ...]] = []
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    for count in _ROUND_COUNTS:
        seconds = interleave_calls(calls, round_count=count, seconds_per_round=_ROUND_SECONDS)
        rounds += zip(*seconds.values(), strict=True)
        ratios = [a / b for a, b in rounds]
        z = sum(1 if ratio > threshold else -1 for ratio in ratios) / math.sqrt(len(ratios))
        is_above = (speedup := statistics.median(ratios)) > min_speedup
        # Long calls have a low variance, so a few consistent rounds are sufficient.
        is_overdue = time.monotonic() > deadline
        is_faster = is_above and (z >= _MIN_Z_SCORE or (is_overdue and min(ratios) > min_speedup))
        is_conclusive = abs(z) >= _MIN_Z_SCORE or is_overdue or max(ratios) <= threshold
        round_limit = min(max_rounds, 12) if is_overdue else max_rounds
        if is_faster or (is_conclusive and not is_above) or len(rounds) >= round_limit:
            break
    baseline_seconds, candidate_seconds = map(statistics.median, zip(*rounds, strict=True))
    return LatencyComparison(baseline_seconds, candidate_seconds, speedup, is_faster)
