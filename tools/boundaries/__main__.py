"""Compare every handler with TensorFlow on boundary values and sizes, for a range of seeds."""

import argparse
import sys
from fnmatch import fnmatch

from tools.boundaries.cases import CASES
from tools.boundaries.comparison import check_case


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.boundaries", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="case names, such as 'Sum_*'")
    parser.add_argument("--seeds", type=int, default=1, metavar="COUNT", help="seeds for each case")
    options = parser.parse_args()
    names = [name for name in CASES if any(fnmatch(name, pattern) for pattern in options.patterns)]
    failure_count = 0
    for name in names:
        try:
            for seed in range(options.seeds):
                check_case(CASES[name], seed)
        except Exception as error:
            failure_count += 1
            print(f"{name}: {' '.join(str(error).split())[:600]}", flush=True)
    print(f"{len(names) - failure_count} of {len(names)} cases agree.")
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()
