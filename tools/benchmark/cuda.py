"""Measure files of the cuda target, and Keras's export, on onnxruntime's CUDA provider.

Each call is host to host, with its copies. The float exports are cached, so a GPU machine that has
a copy of `.cache` needs no TensorFlow.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.transformers.float16 import convert_float_to_float16

import cnnx
from cnnx.runtime import check_provider
from cnnx.runtime.cuda_graphs import CALLS_BEFORE_CAPTURE, CapturedGraph
from cnnx.runtime.latency import compute_speedup
from cnnx.runtime.providers import CPU, CUDA
from tools.benchmark.inference_latency import measure_latencies
from tools.benchmark.keras_export import CACHE_DIRECTORY, get_keras_export
from tools.benchmark.tables import MarkdownTable, format_milliseconds

type GpuCall = Callable[[], dict[str, np.ndarray]]

COLUMNS = ["Keras", "Keras, graph", "Keras fp16, graph", "cnnx", "tuned", "tuned fp16"]
# The title, the baseline and the candidate of each ratio.
RATIOS = [
    ("cnnx / Keras", "Keras", "cnnx"),
    ("tuned / Keras", "Keras", "tuned"),
    ("fp16 / Keras", "Keras", "tuned fp16"),
    ("fp16 / Keras fp16", "Keras fp16, graph", "tuned fp16"),
]
# Against the float file on the CPU, as a fraction of the largest output. Keras's columns use TF32.
_FLOAT32_TOLERANCE, _REDUCED_TOLERANCE = 1e-3, 0.1


def main(names: list[str], batch: int = 1) -> None:
    check_provider("cuda")
    table = MarkdownTable(f"Network, batch {batch}", COLUMNS, [title for title, *_ in RATIOS])
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            calls, failures = _bind_columns(name, batch, Path(scratch))
        seconds = measure_latencies(calls, seconds_per_round=0.02, total_seconds=2)
        cells = [failures.get(column) or format_milliseconds(seconds[column]) for column in COLUMNS]
        ratios = [
            compute_speedup(seconds[a], seconds[b]) if {a, b} <= seconds.keys() else None
            for _, a, b in RATIOS
        ]
        table.add_row(name, cells, ratios)
    table.print_means()


def _bind_columns(
    name: str, batch: int, directory: Path
) -> tuple[dict[str, GpuCall], dict[str, str]]:
    stock, feeds = get_keras_export(name)
    (input_name, x), exported = next(iter(feeds.items())), _get_cnnx_export(name)
    feeds[input_name] = x = x.repeat(batch, axis=0)

    def bind_cnnx(is_tuned: bool, is_fp16: bool) -> GpuCall:
        path = exported
        if is_fp16:
            cnnx.quantize(
                path, path := directory / "fp16.onnx", x, max_drop=100, to="fp16", allow_slower=True
            )
        if is_tuned:
            cnnx.optimize(path, path := directory / "tuned.onnx", tune=True, batch=batch)
        session = cnnx.Session(path, "cuda")
        return partial(session.run, {session.inputs[0].name: x})

    def bind_stock(has_graph: bool, is_fp16: bool) -> GpuCall:
        model = onnx.load(stock)
        model = convert_float_to_float16(model, keep_io_types=True) if is_fp16 else model
        return _bind_plain_session(model.SerializeToString(), feeds, has_graph)

    variants = [(False, False), (True, False), (True, True)]
    loaders = [partial(bind, *variant) for bind in (bind_stock, bind_cnnx) for variant in variants]
    on_cpu, calls, failures = cnnx.Session(exported), {}, {}
    (expected,) = on_cpu.run({on_cpu.inputs[0].name: x}).values()
    for column, load in zip(COLUMNS, loaders, strict=True):
        try:
            call = load()
            results = [next(iter(call().values())) for _ in range(CALLS_BEFORE_CAPTURE + 1)]
        except Exception as error:  # onnxruntime's exceptions have no common base class.
            print(f"{name}, {column}: {error}", file=sys.stderr)
            failures[column] = "fails"
            continue
        tolerance = _FLOAT32_TOLERANCE if column in ("cnnx", "tuned") else _REDUCED_TOLERANCE
        if np.allclose(results[-1], expected, rtol=0, atol=tolerance * np.abs(expected).max()):
            calls[column] = call
        else:
            failures[column] = "wrong"
    return calls, failures


def _bind_plain_session(model: bytes, feeds: dict[str, np.ndarray], has_graph: bool) -> GpuCall:
    def create_session(**options: str) -> ort.InferenceSession:
        providers = [(CUDA, options), (CPU, {})]
        return ort.InferenceSession(model, ort.SessionOptions(), providers=providers)

    session = create_session()
    names = [output.name for output in session.get_outputs()]

    def run_session() -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, feeds), strict=True))

    if not has_graph:
        return run_session
    graph = CapturedGraph(create_session(enable_cuda_graph="1"), feeds, run_session())
    return partial(graph.run, feeds)


def _get_cnnx_export(name: str) -> Path:
    if not (path := CACHE_DIRECTORY / f"{name}.cuda.onnx").exists():
        subprocess.run([sys.executable, "-m", __name__, name, path], check=True)
    return path


if __name__ == "__main__":
    from tools.model_zoo import networks

    cnnx.export(networks.build_network(sys.argv[1])[0], sys.argv[2], target="cuda")
