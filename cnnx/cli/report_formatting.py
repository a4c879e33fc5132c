"""Format the report that export, optimize and verify print."""

from pathlib import Path

import cnnx
from cnnx.cli.formatting import Lines, format_notes
from cnnx.messages import format_list, format_size


def format_report(report: cnnx.Report, is_written: bool = False, has_verdict: bool = True) -> Lines:
    if is_written and report.path:
        size = Path(report.path).stat().st_size
        article = "an" if str(report.source).startswith(tuple("AEIOUaeiou")) else "a"
        origin = f" from {article} {report.source}" if report.source else ""
        yield f"Wrote {report.path} ({format_size(size)}){origin}", "bold"
    for role, specs in (("input", report.inputs), ("output", report.outputs)):
        for spec in specs:
            yield f"  {role:<7} {spec}", ""
    if report.basis:
        yield f"  tested  on {report.basis}", ""
        if report.passed and report.input_coverage:
            yield f"  covered {', '.join(map(str, report.input_coverage))}", ""
            if uncovered := [name for item in report.input_coverage for name in item.uncovered]:
                yield f"          except {format_list(uncovered)}", ""
        yield from _format_errors(report)
    yield from format_notes(report.notes)
    if report.passed:
        yield f"Verified: {report.verdict}", "bold green"
    elif has_verdict:
        yield f"Mismatch: {report.verdict}", "bold red"
    yield from _format_mismatch(report)
    if "report" in report.attachments:
        yield f"Wrote the report {report.attachments['report']}", ""


def _format_errors(report: cnnx.Report) -> Lines:
    """Yield the largest error of each comparison, with its unit and limit."""
    rows = [(f"{c.stage.label}, worst layer", c) for c in report.stretches]
    rows += [(c.stage.label, c) for c in report.checks]
    for index, (label, unit) in enumerate(dict.fromkeys((label, c.unit) for label, c in rows)):
        checks = [c for row_label, c in rows if (row_label, c.unit) == (label, unit)]
        check = max(checks, key=lambda c: (not c.passed, c.error))
        error = f"{check.amount} {unit.label} (limit {check.limit:g})"
        title = "" if index else "error"
        yield f"  {title:<7} {label}: {'cannot be compared' if check.problem else error}", ""


def _format_mismatch(report: cnnx.Report) -> Lines:
    if (mismatch := report.first_mismatch) is None:
        return
    layers = mismatch.layers if len(mismatch.layers) > 1 else ()
    for title, names in (("layers", layers), ("nodes", mismatch.nodes)):
        if names:
            yield f"  {title:<7} {format_list(names)}", ""
    if mismatch.pattern:
        yield f"  cause   {mismatch.pattern}", ""
    if "repro" in report.attachments:
        path = report.attachments["repro"]
        yield f"Wrote the failing subgraph {path}, with its inputs and expected outputs", ""
    elif report.reproducer is not None:
        yield "Add --repro bug.onnx to save the failing subgraph and its inputs.", ""
