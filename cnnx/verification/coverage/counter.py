"""Count the conditions that the test inputs did and did not cover."""

from cnnx.verification.report.results import Feature, InputCoverage


class CoverageCounter:
    def __init__(self) -> None:
        self._counts: dict[Feature, dict[str, tuple[int, int]]] = {f: {} for f in Feature}

    def add(self, feature: Feature, name: str, covered: int, total: int = 1) -> None:
        """Count the conditions of `name` once, with their best result."""
        counts = self._counts[feature]
        counts[name] = max(counts.get(name, (0, 0)), (int(covered), total))

    def summarize(self) -> list[InputCoverage]:
        return [
            InputCoverage(
                feature,
                sum(covered for covered, _ in counts.values()),
                sum(total for _, total in counts.values()),
                tuple(name for name, (covered, total) in counts.items() if covered < total),
            )
            for feature, counts in self._counts.items()
            if counts
        ]
