"""Measure the reference executor and `onnx.reference`, in float32."""

import statistics
import tempfile
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

import cnnx
from cnnx.reference import Executor
from cnnx.runtime.latency import compute_speedup, interleave_calls
from tools.benchmark.keras_export import get_keras_export

LARGE_SIDE = 2048

type Case = tuple[str, Path, dict[str, np.ndarray]]  # A label, an ONNX file and its feeds.


class BaselineError(Exception):
    """The baseline cannot run the file."""


def main(names: list[str]) -> None:
    _print_comparison((name, *get_keras_export(name)) for name in names)


def measure_small_networks() -> None:
    """Compare the executors on cnnx's optimized and unoptimized exports."""
    with tempfile.TemporaryDirectory() as directory:
        _print_comparison(list(export_small_networks(Path(directory))))


def export_small_networks(directory: Path) -> Iterator[Case]:
    from tools.model_zoo import networks
    from tools.model_zoo.small_networks import SMALL_NETWORKS

    for name in SMALL_NETWORKS:
        model, (x,) = networks.build_network(name, SMALL_NETWORKS)
        for label, optimize in ((name, True), (f"{name}, unoptimized", False)):
            path = directory / f"{label}.onnx"
            cnnx.export(model, path, optimize=optimize)
            yield label, path, {Executor(path).inputs[0].name: x}


def _print_comparison(cases: Iterable[Case]) -> None:
    print("| Network | onnx.reference ms | cnnx ms | Speedup | onnx.reference MB | cnnx MB |")
    print("|---|---|---|---|---|---|")
    speedups, notes = [], []
    for name, path, feeds in cases:
        try:
            calls = _create_checked_calls(name, path, feeds)
        except BaselineError as reason:
            notes.append(f"Left out: {name}, {reason}")
            continue
        seconds = interleave_calls(calls, round_count=3, seconds_per_round=0.2)
        speedups.append(compute_speedup(seconds["onnx.reference"], seconds["cnnx"]))
        times = [f"{statistics.median(seconds[label]) * 1e3:.2f}" for label in calls]
        peaks = [f"{measure_peak_bytes(call) / 1e6:.1f}" for call in calls.values()]
        print(f"| {' | '.join([name, *times, f'{speedups[-1]:.1f}x', *peaks])} |", flush=True)
    if speedups:
        print(f"| Geometric mean | | | {statistics.geometric_mean(speedups):.1f}x | | |")
    print("\nMB is the peak allocated during one warm run, beyond the loaded model.")
    for note in notes:
        print(note)


def measure_large_input() -> None:
    """Print the U-Net's peak memory on one large image, and the size of its live activations."""
    with tempfile.TemporaryDirectory() as directory:
        executor = Executor(_export_dynamic_unet(Path(directory)), np.float32)
    image = np.random.default_rng(0).random((1, LARGE_SIDE, LARGE_SIDE, 3), np.float32)
    feeds = {executor.inputs[0].name: image}
    live = compute_max_live_bytes(executor, feeds)
    peak = measure_peak_bytes(lambda: executor.run(feeds))
    print("| Input | Largest live activations MB | Peak MB | Ratio |")
    print("|---|---|---|---|")
    print(
        f"| {LARGE_SIDE}x{LARGE_SIDE} | {live / 1e6:.0f} | {peak / 1e6:.0f} | {peak / live:.2f} |"
    )


def measure_peak_bytes(call: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def compute_max_live_bytes(executor: Executor, feeds: dict[str, np.ndarray]) -> int:
    """Return the maximum over nodes of the bytes of its outputs and of all live values.

    Lifetimes come from the graph, not from what the executor frees. A node that only creates a
    view does not count, since its input and output are the same bytes.
    """
    live: dict[ir.Value, int] = {}
    executed: set[ir.Node] = set()
    largest = 0

    def record_live_bytes(node: ir.Node, inputs: list, compute: Callable[[list], list]) -> list:
        nonlocal largest
        results = compute(inputs)
        live.update({value: y.nbytes for value, y in zip(node.outputs, results, strict=False)})
        if not inputs or not np.may_share_memory(inputs[0], results[0]):
            largest = max(largest, sum(live.values()))
        executed.add(node)
        for value in node.inputs:
            if value in live and executed.issuperset(value.consumers()):
                del live[value]
        return results

    executor.run(feeds, intercept=record_live_bytes)
    return largest


def _create_checked_calls(
    name: str, path: Path, feeds: dict[str, np.ndarray]
) -> dict[str, Callable[[], list[np.ndarray]]]:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise BaselineError(f"whose Keras export is invalid: {_get_first_line(error)}") from error
    baseline, executor = ReferenceEvaluator(str(path)), Executor(path, np.float32)
    calls = {
        "onnx.reference": lambda: baseline.run(None, feeds),
        "cnnx": lambda: list(executor.run(feeds).values()),
    }
    results = calls["cnnx"]()
    try:
        expected = calls["onnx.reference"]()
    except RuntimeError as error:
        raise BaselineError(
            f"which onnx.reference fails to run: {_get_first_line(error)}"
        ) from error
    for actual, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(
            actual, reference, 0, 1e-3 * np.abs(reference).max(), err_msg=name
        )
    return calls


def _export_dynamic_unet(directory: Path) -> Path:
    import keras

    from tools.model_zoo import networks

    model = keras.models.clone_model(networks.build_unet(), keras.Input((None, None, 3)))
    model(np.zeros((1, 16, 16, 3), np.float32))  # Keras's export rejects an uncalled model.
    model.export(directory / "unet.onnx", format="onnx", verbose=False)
    return directory / "unet.onnx"


def _get_first_line(error: Exception) -> str:
    return str(error).splitlines()[0]
