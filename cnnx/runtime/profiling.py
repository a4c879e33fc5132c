"""Measure the time of each kernel with onnxruntime's profiler."""

import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import onnxruntime as ort

from cnnx.file_io import PathLike
from cnnx.runtime.session import Session
from cnnx.tensor_spec import Arrays

type Kernel = tuple[str, str]  # The node name and op type after onnxruntime's rewrites.

_MIN_RUNS, _MAX_RUNS, _SECONDS = 2, 25, 0.5


def profile_kernels(model: PathLike, feeds: Arrays, **keywords: Any) -> dict[Kernel, float]:
    """Return the median seconds per run of each kernel. `keywords` are passed to `Session`."""
    with tempfile.TemporaryDirectory() as directory:
        options = ort.SessionOptions()
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(directory, "profile"))
        session = Session(model, options=options, **keywords)
        call, deadline = session.bind(feeds), time.perf_counter() + _SECONDS
        for index in range(_MAX_RUNS):
            if index < _MIN_RUNS or time.perf_counter() < deadline:
                call()
        events = json.loads(session.end_profiling().read_bytes(), strict=False)
    runs = _group_by_run(events)[1:]  # The first run includes memory allocation.
    return {k: statistics.median(run[k] for run in runs) / 1e6 for k in (runs[0] if runs else ())}


def _group_by_run(events: list[dict[str, Any]]) -> list[Counter[Kernel]]:
    runs: list[Counter[Kernel]] = [Counter()]
    for event in events:
        if event["name"] == "model_run":  # This event is recorded at the end of a run.
            runs.append(Counter())
        elif event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            op = event["args"]["op_name"]
            if op not in ("If", "Loop", "Scan"):  # The kernels in their subgraphs have events.
                runs[-1][event["name"].removesuffix("_kernel_time"), op] += event["dur"]
    return runs[:-1]
