"""`cnnx bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import cnnx
from cnnx.cli import options
from cnnx.cli.console import open_reporter
from cnnx.cli.formatting import Lines, format_notes, format_ops, format_shapes, format_table
from cnnx.messages import format_count

if TYPE_CHECKING:
    from cnnx.api.bench import Benchmark

_MAX_LAYER_COUNT = 8


def benchmark_models(
    context: Context,
    models: Annotated[list[Path], Argument(metavar="MODEL.onnx...", show_default=False)],
    provider: options.Provider = "cpu",
    threads: options.Threads = None,
    batch: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: 1, or the file's static batch size.")
    ] = None,
    size: options.Size = None,
    data: Annotated[Path | None, Option(help="Time these samples, not synthetic inputs.")] = None,
    pixel_scale: options.PixelScale = None,
    seconds: Annotated[float, Option(help="The measurement time for each file.")] = 2.0,
    tf32: options.Tf32 = False,
    json: options.Json = False,
) -> None:
    """Measure files' latency, and show their slowest layers."""
    with open_reporter(context) as (reporter, arguments):
        benchmark = cnnx.bench(**arguments)
        reporter.print_result(benchmark.to_dict(), _format_benchmark(benchmark))


def _format_benchmark(benchmark: Benchmark) -> Lines:
    threads = format_count(benchmark.threads, "thread") if benchmark.threads else "all cores"
    yield f"onnxruntime on {benchmark.provider}, with {threads}", "bold"
    header = ["File", "Input", "Median ms", "p90", "p99", "Samples/s", "Runs", "Speedup"]
    rows = [
        [
            file.path,
            format_shapes(file.shapes),
            *map(_format_float, (file.median_ms, file.p90_ms, file.p99_ms)),
            _format_float(file.samples_per_second),
            f"{file.runs:,}",
            f"{benchmark.speedup(file):.2f}x",
        ]
        for file in benchmark.files
    ]
    end = None if len(rows) > 1 else -1
    yield from format_table(header[:end], [row[:end] for row in rows])
    for file in benchmark.files:
        rows = [
            [x.name, format_ops(x.ops), _format_float(x.milliseconds), f"{x.share:.0%}"]
            for x in file.layers[:_MAX_LAYER_COUNT]
        ]
        yield from format_table((f"Slowest in {file.path}", "Ops", "ms", "Share"), rows)
        yield from format_notes(file.notes)


def _format_float(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
