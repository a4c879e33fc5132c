"""The results file: one tab-separated row for each run."""

import csv
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple


class Variant(StrEnum):
    DEFAULT = "default"  # The library's initial weights and BatchNorm statistics.
    CALIBRATED = "calibrated"  # Random biases and gains, and the BatchNorm statistics of one batch.


class Outcome(StrEnum):
    VERIFIED = "verified"
    FALSE_POSITIVE = "false positive"  # Verification failed, but the file's outputs are correct.
    MISMATCH = "mismatch"  # Verification failed, and so did the independent comparison.
    REJECTED = "rejected"  # Any other `CnnxError`.
    CRASHED = "crashed"  # Any other exception, a signal or a timeout.
    NOT_BUILT = "not built"  # The library cannot build or call the model.


class Run(NamedTuple):
    library: str
    architecture: str
    variant: str


@dataclass
class Result:
    """The columns after those of `Run`. The durations cover `cnnx.export` alone."""

    outcome: Outcome
    batch_norm_count: int | None = None
    checked_layer_count: int | None = None
    layer_count: int | None = None
    seconds: float | None = None
    cpu_seconds: float | None = None
    relative_error: str = ""  # See `OutputComparison`; only after a verification failure.
    input_sensitivity: str = ""
    message: str = ""


def read_results(path: Path) -> dict[Run, dict[str, str]]:
    """Return the last row of each run in `path`, which need not exist."""
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        rows = csv.DictReader(file, delimiter="\t")
        return {Run(*(row[name] for name in Run._fields)): row for row in rows}


def append_result(path: Path, run: Run, result: Result) -> None:
    """Append a row to `path`, and print it."""
    row = run._asdict() | asdict(result) | {"message": " ".join(result.message.split())}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="") as file:
        columns = [*Run._fields, *(field.name for field in fields(Result))]
        writer = csv.DictWriter(file, columns, delimiter="\t", lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)
    print(*run, result.outcome, row["message"], sep="\t", flush=True)


def count_results(path: Path) -> int:
    """Return the number of rows in `path`, including those that a retry superseded."""
    return len(path.read_text().splitlines()[1:]) if path.exists() else 0
