"""The autotuner's search and the `tune` option, with mocked benchmark results."""

import itertools
import math
from types import SimpleNamespace

import keras
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from keras import layers

import cnnx
from cnnx.passes.winograd import single_axis
from cnnx.passes.winograd.tiling import WinogradND
from cnnx.runtime import latency
from cnnx.runtime.latency import LatencyComparison
from cnnx.tuning import autotuner, conv_microbenchmark, search_space, tuning_stage
from tests.helpers import count_file_ops, run_onnxruntime
from tests.passes.networks import NetworkBuilder


@pytest.fixture
def fake_benchmark(monkeypatch):
    """A function that sets the speedup of every candidate and disables one Winograd variant."""

    def set_speedup(speedup, disabled="select_1d_candidates"):
        comparison = LatencyComparison(1, 1, speedup, speedup > 1)
        monkeypatch.setattr(autotuner, "compare_latency", lambda *_, **__: comparison)
        monkeypatch.setattr(
            conv_microbenchmark, "estimate_speedups", lambda _, candidates: [2] * len(candidates)
        )
        monkeypatch.setattr(tuning_stage, "_SEARCH_SECONDS", 0)  # Only the first plan is tried.
        monkeypatch.setattr(search_space, disabled, lambda *_: [])

    return set_speedup


@pytest.fixture(scope="module")
def cnn():
    keras.utils.set_random_seed(0)
    convs = [layers.Conv2D(96, 3, padding="same", activation="relu") for _ in range(3)]
    return keras.Sequential([keras.Input((20, 20, 3)), *convs, layers.GlobalAveragePooling2D()])


def assert_outputs_match(model, path):
    for batch in (1, 3):
        x = np.random.default_rng(0).normal(size=(batch, *model.input_shape[1:])).astype("float32")
        np.testing.assert_allclose(run_onnxruntime(path, x)[0], model(x), atol=1e-5)


def test_applies_verifies_and_records_faster_nd_winograd(cnn, fake_benchmark, tmp_path):
    fake_benchmark(1.5)
    stages = []
    path = tmp_path / "tuned.onnx"
    report = cnnx.export(cnn, path, tune=True, threads=1, progress=stages.append)
    assert report.passed
    assert count_file_ops(path)["Conv"] == 1
    assert any("1.50x faster" in note for note in report.notes)
    assert any(stage.startswith("Tuning: timing") for stage in stages)
    assert cnnx.Session(path).metadata["cnnx.tuned_for"].endswith(", 1 thread, batch 1")
    assert_outputs_match(cnn, path)
    assert cnnx.verify(path, cnn).passed


def test_applies_verifies_and_records_faster_1d_winograd(cnn, fake_benchmark, tmp_path):
    fake_benchmark(1.5, disabled="select_nd_candidates")
    path = tmp_path / "tuned.onnx"
    assert cnnx.export(cnn, path, tune=True, threads=2, batch=8).passed
    assert "1-D Winograd for 1 Conv shape, a loop" in cnnx.Session(path).metadata["cnnx.tuned"]
    assert_outputs_match(cnn, path)
    assert cnnx.verify(path, cnn).passed


def test_slower_rewrites_leave_graph_unchanged(cnn, fake_benchmark, tmp_path):
    fake_benchmark(0.9)
    cnnx.export(cnn, tmp_path / "default.onnx")
    report = cnnx.export(cnn, tmp_path / "tuned.onnx", tune=True, threads=2, batch=8)
    assert onnx.load(tmp_path / "tuned.onnx").graph == onnx.load(tmp_path / "default.onnx").graph
    assert any("nothing faster" in note for note in report.notes)


def test_inserts_loop_for_large_batch(cnn, fake_benchmark, tmp_path):
    fake_benchmark(1.5)
    path = tmp_path / "tuned.onnx"
    cnnx.export(cnn, path, tune=True, threads=2, batch=8)
    assert count_file_ops(path)["Loop"] == 1
    assert_outputs_match(cnn, path)
    assert cnnx.verify(path, cnn).passed


def test_tiles_sequence_for_multiple_threads(fake_benchmark, tmp_path):
    fake_benchmark(1.5)
    model = keras.Sequential([keras.Input((400, 4)), layers.Conv1D(16, 5), layers.Conv1D(16, 3)])
    cnnx.export(model, tmp_path / "tuned.onnx", tune=True, threads=2)
    assert "2 tiles" in cnnx.Session(tmp_path / "tuned.onnx").metadata["cnnx.tuned"]
    assert_outputs_match(model, tmp_path / "tuned.onnx")


def test_reshapes_dilated_convs_for_multiple_threads(fake_benchmark, tmp_path):
    fake_benchmark(1.5)
    convs = [layers.Conv1D(16, 3, padding="causal", dilation_rate=rate) for rate in (1, 8, 64)]
    model = keras.Sequential([keras.Input((400, 4)), *convs])
    assert cnnx.export(model, tmp_path / "tuned.onnx", tune=True, threads=2).passed
    assert "polyphase dilated Convs" in cnnx.Session(tmp_path / "tuned.onnx").metadata["cnnx.tuned"]
    assert_outputs_match(model, tmp_path / "tuned.onnx")


@pytest.mark.parametrize("is_tiled", list(itertools.product([True, False], repeat=3)))
def test_search_selects_algorithm_per_geometry(monkeypatch, is_tiled):
    net, sizes = NetworkBuilder(0, 96, 24, 24), (24, 20, 16)
    x = net.x
    for _ in sizes:
        x = net.op.MaxPool(net.add_conv(x, 96, 3), kernel_shape=[5, 5])
    expected_direct_sizes = set(sizes) - set(itertools.compress(sizes, is_tiled))

    def count_mismatches(model):
        geometries = search_space.enumerate_algorithms(model, batch=1)
        return len(expected_direct_sizes ^ {geometry.input_size[0] for geometry in geometries})

    def bind_model(content):
        """Use the mismatch count as the model's latency."""
        return count_mismatches(ir.from_proto(onnx.load_from_string(content)))

    def compare_latency(baseline, candidate, *_, **__):
        return LatencyComparison(1, 1, 2, candidate < baseline)

    def benchmark_algorithms(space, *_):
        return {algorithms[0]: 1.1 for algorithms in space.values()}

    monkeypatch.setattr(autotuner, "compare_latency", compare_latency)
    monkeypatch.setattr(autotuner, "benchmark_algorithms", benchmark_algorithms)
    benchmark = SimpleNamespace(threads=1, bind_model=bind_model)
    result = autotuner.tune_model(net.build_model(x), benchmark, 1, print, timeout=math.inf)
    assert count_mismatches(result.model) == 0


def test_verification_detects_fault_in_nd_winograd(cnn, fake_benchmark, monkeypatch, tmp_path):
    fake_benchmark(1.5)
    original = WinogradND.build_weights
    monkeypatch.setattr(
        WinogradND, "build_weights", lambda self, op, conv: op.Mul(original(self, op, conv), 1.0005)
    )
    with pytest.raises(cnnx.VerificationError):
        cnnx.export(cnn, tmp_path / "tuned.onnx", tune=True, threads=1)
    assert not list(tmp_path.iterdir())


def test_verification_detects_fault_in_1d_winograd(cnn, fake_benchmark, monkeypatch, tmp_path):
    fake_benchmark(1.5, disabled="select_nd_candidates")
    original = single_axis.compute_transforms
    monkeypatch.setattr(
        single_axis,
        "compute_transforms",
        lambda *sizes: (t := original(*sizes))._replace(kernel=t.kernel * 1.0005),
    )
    with pytest.raises(cnnx.VerificationError, match=cnn.layers[1].name):
        cnnx.export(cnn, tmp_path / "tuned.onnx", tune=True, threads=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 2}, "Add tune=True"),
        ({"tune": True, "batch": 0}, "`batch` must be"),
        ({"tune": True, "threads": 0}, "`threads` must be"),
        ({"tune": True, "optimize": False}, "optimize=False"),
    ],
)
def test_rejects_invalid_tuning_options(cnn, tmp_path, options, message):
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.export(cnn, tmp_path / "tuned.onnx", **options)


@pytest.mark.parametrize(
    ("ratios", "count_any_speedup", "is_faster"),
    [
        *(
            (ratios, count_any_speedup, is_faster)
            for count_any_speedup in (False, True)
            for ratios, is_faster in [
                ([1.2], True),
                ([1.02], False),
                ([0.8], False),
                ([1.5, 0.9], False),
                ([1.2] * 9 + [1], True),
                ([1.01, 1.02, 1.3], False),
            ]
        ),
        ([1.01, 1.05, 1.06], True, True),
        ([1.01, 1.05, 1.06], False, False),
    ],
)
def test_speedup_must_be_significant(monkeypatch, ratios, count_any_speedup, is_faster):
    ratio_cycle = itertools.cycle(ratios)

    def interleave_calls(calls, round_count, **_):
        baseline, candidate = calls
        seconds = list(itertools.islice(ratio_cycle, round_count))
        return {baseline: seconds, candidate: [1.0] * round_count}

    monkeypatch.setattr(latency, "interleave_calls", interleave_calls)
    comparison = latency.compare_latency(print, print, count_any_speedup=count_any_speedup)
    assert comparison.is_faster == is_faster
