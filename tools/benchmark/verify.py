"""Measure the time and memory of `cnnx.verify` against a model in memory, and of Keras's export.

Each call is the first in a new process, on a model that is already built and called.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from tools.benchmark.export import measure_call, measure_in_subprocess
from tools.benchmark.tables import MarkdownTable

_ROUND_COUNT = 2
_SAMPLE_COUNTS = (8, 2000)


def main(network: str = "resnet50") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        measure_in_subprocess(__name__, "export", network, scratch)
        jobs = {"Keras export": "keras", "verify": "verify"}
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in jobs}
        for _ in range(_ROUND_COUNT):
            for name, job in jobs.items():
                runs[name].append(measure_in_subprocess(__name__, job, network, scratch))
        for count in _SAMPLE_COUNTS:
            runs[f"verify, {count} samples"] = [
                measure_in_subprocess(__name__, "verify", network, scratch, count)
            ]
    seconds = {
        k: statistics.median(run["seconds"] for run in results) for k, results in runs.items()
    }
    table = MarkdownTable(network, ["seconds", "fraction of Keras export", "peak, MB"], [])
    for name, results in runs.items():
        fraction, peak = (
            seconds[name] / seconds["Keras export"],
            max(run["peak"] for run in results),
        )
        table.add_row(name, [f"{seconds[name]:.2f}", f"{fraction:.2f}", f"{peak / 1e6:.0f}"], [])


def _measure_job(job: str, network: str, scratch: str, samples: str = "0") -> dict[str, float]:
    import numpy as np

    import cnnx
    from tools.model_zoo import networks

    model, (x,) = networks.build_network(network)
    model(x)
    path, data = Path(scratch, "model.onnx"), None
    if count := int(samples):
        data = Path(scratch, "samples.npy")
        np.save(data, np.broadcast_to(x, (count, *x.shape[1:])))
    calls = {
        "keras": lambda: model.export(path.with_stem("keras"), format="onnx", verbose=False),
        "export": lambda: cnnx.export(model, path),
        "verify": lambda: cnnx.verify(path, model, data),
    }
    return measure_call(calls[job])


if __name__ == "__main__":
    print(json.dumps(_measure_job(*sys.argv[1:])))
