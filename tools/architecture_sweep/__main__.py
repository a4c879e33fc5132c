"""Export architectures from other libraries, and count the false positives of verification.

Each architecture runs with its default weights, and again with calibrated ones. After a
verification failure, an unverified export is compared with the model on onnxruntime. The sweep
skips the runs that the results file already has. The libraries are not dependencies of cnnx:

    uv run --with keras-hub --with keras-cv-attention-models --with keras-unet-collection \\
        --with segmentation-models --with keras-tcn python -m tools.architecture_sweep
"""

import argparse
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tools.architecture_sweep.libraries import list_libraries, load_library
from tools.architecture_sweep.results import (
    Outcome,
    Result,
    Run,
    Variant,
    append_result,
    count_results,
    read_results,
)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.architecture_sweep",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a library or an architecture; default: all"
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(".cache", "architecture_sweep.tsv"),
        metavar="FILE",
        help="default: %(default)s",
    )
    parser.add_argument("--retry", action="store_true", help="repeat the runs that did not verify")
    arguments = parser.parse_args()
    runs = [
        Run(library, architecture, variant)
        for library in list_libraries()
        for architecture in load_library(library).ARCHITECTURES
        for variant in Variant
    ]
    names = set(arguments.names)
    known_names = {name for run in runs for name in (run.library, run.architecture)}
    if unknown_names := names - known_names:
        parser.error(f"unknown {sorted(unknown_names)}; expected any of {sorted(known_names)}")
    runs = [run for run in runs if not names or names & {run.library, run.architecture}]
    completed_runs = {
        run
        for run, row in read_results(arguments.results).items()
        if not arguments.retry or row["outcome"] == Outcome.VERIFIED
    }
    for library in list_libraries():
        pending_runs = [run for run in runs if run.library == library and run not in completed_runs]
        _run_library(library, pending_runs, arguments.results)
    results = read_results(arguments.results)
    _print_counts([results[run] for run in runs])
    sys.exit(any(results[run]["outcome"] != Outcome.VERIFIED for run in runs))


def _run_library(library: str, runs: list[Run], results_path: Path) -> None:
    """Execute `runs` in a worker process. If it terminates early, record that and start another."""
    legacy_flag = str(int(load_library(library).USES_LEGACY_KERAS))
    environment = os.environ | {"TF_USE_LEGACY_KERAS": legacy_flag}
    command = [sys.executable, "-m", "tools.architecture_sweep.worker", results_path, library]
    while runs:
        initial_row_count = count_results(results_path)
        run_arguments = [f"{run.architecture}:{run.variant}" for run in runs]
        exit_status = subprocess.run([*command, *run_arguments], env=environment).returncode
        runs = runs[count_results(results_path) - initial_row_count :]
        if runs:
            message = f"The worker crashed or timed out, with exit status {exit_status}."
            append_result(results_path, runs.pop(0), Result(Outcome.CRASHED, message=message))


def _print_counts(rows: list[dict[str, str]]) -> None:
    built_rows = [row for row in rows if row["outcome"] != Outcome.NOT_BUILT]
    has_batch_norm = {
        (row["library"], row["architecture"]): int(row["batch_norm_count"] or 0) > 0
        for row in built_rows
    }
    print(f"{len(has_batch_norm)} architectures, {sum(has_batch_norm.values())} with BatchNorm")
    for variant in Variant:
        counts = Counter(row["outcome"] for row in rows if row["variant"] == variant)
        print(f"{variant}:", ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome))


if __name__ == "__main__":
    main()
