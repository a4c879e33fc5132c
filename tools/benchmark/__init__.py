"""The benchmarks: `python -m tools.benchmark --help`."""
