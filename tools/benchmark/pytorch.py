"""Measure `cnnx optimize` on PyTorch's exports of timm's trained ResNets.

PyTorch is no dependency of cnnx. Write the exports once, with a Python that has torch, timm and
onnxscript: `python tools/benchmark/pytorch_exports.py`.
"""

import tempfile
from pathlib import Path

import numpy as np

import cnnx
from cnnx.runtime.latency import compute_speedup
from tools.benchmark.baselines import THREAD_COUNT, bind_onnxruntime
from tools.benchmark.inference_latency import is_output_close, measure_latencies
from tools.benchmark.pytorch_exports import EXPORT_DIRECTORY
from tools.benchmark.tables import MarkdownTable, format_milliseconds


def main(batch: int = 1) -> None:
    if not (paths := sorted(EXPORT_DIRECTORY.glob("*.onnx"))):
        raise SystemExit(__doc__)
    x = np.random.default_rng(0).normal(size=(batch, 3, 224, 224)).astype("float32")
    columns, ratios = ["PyTorch's file", "optimized", "tuned"], ["optimized", "tuned"]
    table = MarkdownTable(f"Network, batch {batch}", columns, ratios)
    for path in paths:
        with tempfile.TemporaryDirectory() as scratch:
            optimized, tuned = Path(scratch, "optimized.onnx"), Path(scratch, "tuned.onnx")
            cnnx.optimize(path, optimized)
            cnnx.optimize(path, tuned, tune=True, threads=THREAD_COUNT, batch=batch)
            runs = [bind_onnxruntime(file, x) for file in (path, optimized, tuned)]
        assert all(is_output_close(run, runs[0]()[0]) for run in runs)
        baseline, *candidates = measure_latencies(dict(zip(columns, runs, strict=True))).values()
        cells = list(map(format_milliseconds, (baseline, *candidates)))
        table.add_row(
            path.stem, cells, [compute_speedup(baseline, seconds) for seconds in candidates]
        )
    table.print_means()
