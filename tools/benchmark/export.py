"""Measure the time and memory of `cnnx.export`, verification included, and of Keras's export.

Each export is the first in a new process, on a model that is already built and called.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from cnnx.runtime.latency import compute_speedup
from tools.benchmark.tables import MarkdownTable

_ROUND_COUNT = 2


def main(names: list[str]) -> None:
    columns = ["Keras, s", "cnnx, s", "weights, MB", "Keras's peak, MB", "cnnx's peak, MB"]
    table = MarkdownTable("Network", columns, ["speedup"])
    for name in names:
        runs: dict[str, list[dict[str, float]]] = {"keras": [], "cnnx": []}
        for index in range(_ROUND_COUNT):
            for exporter in sorted(runs, reverse=index % 2 == 0):
                runs[exporter].append(measure_in_subprocess(__name__, exporter, name))
        seconds = [[run["seconds"] for run in results] for results in runs.values()]
        sizes = [runs["cnnx"][0]["weights"], *(max(r["peak"] for r in rs) for rs in runs.values())]
        cells = [f"{statistics.median(s):.1f}" for s in seconds] + [f"{n / 1e6:.0f}" for n in sizes]
        table.add_row(name, cells, [compute_speedup(*seconds)])
    table.print_means()


def measure_depth_scaling() -> None:
    """Print the export time of residual networks of two depths."""
    table = MarkdownTable("Blocks", ["cnnx, s", "per block, ms"], [])
    for blocks in (20, 200):
        seconds = measure_in_subprocess(__name__, "cnnx", str(blocks))["seconds"]
        table.add_row(str(blocks), [f"{seconds:.1f}", f"{seconds / blocks * 1e3:.0f}"], [])


def measure_in_subprocess(module: str, *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    stdout = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(stdout.splitlines()[-1])


def _measure_export(exporter: str, name: str) -> dict[str, float]:
    import cnnx
    from tools.model_zoo import networks

    factories = {name: lambda: networks.build_residual_network(int(name))}
    model, (x,) = (
        networks.build_network(name, factories) if name.isdigit() else networks.build_network(name)
    )
    model(x)  # Keras's export rejects a model that was never called.
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        if exporter == "keras":
            metrics = measure_call(lambda: model.export(path, format="onnx", verbose=False))
        else:
            metrics = measure_call(lambda: cnnx.export(model, path))
    return metrics | {"weights": model.count_params() * 4}


def measure_call(call: Callable[[], object]) -> dict[str, float]:
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak resident set size.
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return {"seconds": seconds, "peak": int(peak) * 1024}


if __name__ == "__main__":
    print(json.dumps(_measure_export(*sys.argv[1:])))
