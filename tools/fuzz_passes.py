"""Optimize random ONNX graphs, and compare each with its original in the float64 reference."""

import argparse
import sys

from tools.cases.random_graphs import check_random_graph


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz_passes", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    options = parser.parse_args()
    seeds, failure_count = range(options.start, options.stop), 0
    for seed in seeds:
        try:
            check_random_graph(seed)
        except Exception as error:
            failure_count += 1
            message = " ".join(str(error).split())
            print(f"Seed {seed}: {type(error).__name__}: {message}", flush=True)
    print(f"{len(seeds) - failure_count} of {len(seeds)} graphs agree.")
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()
