"""Measure the verifier. The table goes to stdout, and each case to stderr.

detection        inject faults into cnnx's and Keras's exports, and count those detected
false-positives  verify correct files on many seeds, and count the failures
"""

import argparse
import logging
import os
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.fault_injection",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("table", choices=["detection", "false-positives"])
    parser.add_argument("names", nargs="*", help="only these models or groups; default: all")
    parser.add_argument(
        "--saved",
        type=Path,
        action="append",
        default=[],
        metavar="DIRECTORY",
        help="also the saved models that this directory's cases.tsv lists",
    )
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_intermixed_args()
    logging.disable(logging.CRITICAL)
    from tools.fault_injection import detection_rate, false_positive_rate, models

    is_detection = options.table == "detection"
    groups = {path.name: models.read_saved_targets(path, is_detection) for path in options.saved}
    groups["zoo"] = models.create_zoo_targets()
    if not is_detection:
        groups |= false_positive_rate.create_case_targets()
    if names := set(options.names):
        selected = {k: [s for s in targets if names & {k, s.name}] for k, targets in groups.items()}
        groups = {name: targets for name, targets in selected.items() if targets}
    if is_detection:
        has_passed = detection_rate.main([s for name in list(groups) for s in groups.pop(name)])
    else:
        has_passed = false_positive_rate.main(groups, options.seeds)
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
