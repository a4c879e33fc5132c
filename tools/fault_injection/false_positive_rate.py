"""Verify correct files on many seeds, and count the false positives."""

import sys
from collections import Counter
from functools import cached_property

from cnnx.data import Samples
from cnnx.errors import CnnxError
from cnnx.verification.report.results import ErrorUnit
from tools.benchmark.tables import MarkdownTable
from tools.cases.catalog import CASE_TABLES
from tools.fault_injection.models import FaultInjectionTarget

_MAX_SMALL_FILE_BYTES = 5e6  # A larger file is verified on a tenth of the seeds.


def create_case_targets() -> dict[str, list[FaultInjectionTarget]]:
    return {
        title: [_CaseTarget(*case) for case in table.items()]
        for title, table in CASE_TABLES.items()
    }


class _CaseTarget(FaultInjectionTarget):
    @cached_property
    def source(self):
        source, self._inputs = self.source_factory()
        if not getattr(source, "inputs", None) and hasattr(source, "layers"):
            self.samples = Samples.from_data(self._inputs)  # They define its input shapes.
        return source

    def verify(self, *arguments):
        """Use the case's own inputs if generated inputs are invalid for it."""
        try:
            return super().verify(*arguments)
        except CnnxError:
            self.samples = Samples.from_data(self._inputs)
            return super().verify(*arguments)

    def export_baseline(self) -> None:
        """Return no file: many of these models are cases because Keras exports them incorrectly."""


def _count_outcomes(target: FaultInjectionTarget, seed_count: int) -> Counter:
    counts, max_error = Counter(), 0.0
    try:
        for exporter, model, content in target.iterate_exports():
            counts["files"] += 1
            for seed in range(
                seed_count if len(content) < _MAX_SMALL_FILE_BYTES else max(seed_count // 10, 1)
            ):
                report = target.verify(model, content, seed)
                counts.update({"runs": 1, "false positives": not report.passed})
                checks = [*report.stretches, *report.checks]
                errors = [c.error for c in checks if c.passed and c.unit is ErrorUnit.ROUNDING]
                max_error = max([max_error, *errors])
                if not report.passed:
                    print(target.name, exporter, seed, report.verdict, sep="\t", file=sys.stderr)
    except CnnxError as error:
        counts["rejected"] += 1
        print(target.name, " ".join(str(error).split()), sep="\t", file=sys.stderr)
    print(target.name, dict(counts), f"largest error {max_error:.1f}", sep="\t", file=sys.stderr)
    return counts


def main(groups: dict[str, list[FaultInjectionTarget]], seed_count: int) -> bool:
    columns = ["files", "runs", "false positives", "rejected"]
    table, failure_count = MarkdownTable("Models", columns, []), 0
    for name, targets in groups.items():
        counts = Counter()
        while targets:
            counts.update(_count_outcomes(targets.pop(0), seed_count))
        table.add_row(name, [str(counts[column]) for column in columns], [])
        failure_count += counts["false positives"]
    return not failure_count
