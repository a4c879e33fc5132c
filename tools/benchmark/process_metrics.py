"""Measure the time and peak memory of one `cnnx` command in a subprocess."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# Linux counts the parent's memory in a child's `ru_maxrss`, so the child reads its own peak.
_SCRIPT = """
import atexit, json, resource, sys, time
from pathlib import Path

def print_metrics():
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(json.dumps([time.process_time(), peak * 1024]))

atexit.register(print_metrics)
if cap := int(sys.argv.pop(1)):
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
from cnnx.cli import main
main()
"""


class ProcessMetrics(NamedTuple):
    exit_code: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    stderr: str


def measure_command(
    arguments: list[str], directory: Path, max_bytes: int = 0, timeout: float | None = None
) -> ProcessMetrics:
    command = [sys.executable, "-c", _SCRIPT, str(max_bytes), *arguments]
    start = time.perf_counter()
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=timeout)
    seconds = time.perf_counter() - start
    cpu_seconds, peak_bytes = json.loads(result.stdout.splitlines()[-1])
    return ProcessMetrics(result.returncode, seconds, cpu_seconds, peak_bytes, result.stderr)
