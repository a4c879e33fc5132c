"""The accuracy budget: its metrics, its sample split, and the layers excluded to meet it."""

import tracemalloc

import numpy as np
import pytest

import cnnx
from cnnx.quantization import quantizer
from cnnx.quantization.evaluation import split_samples
from cnnx.quantization.mixed_precision import minimize_exclusions
from cnnx.verification.quantized.accuracy_metrics import (
    Drop,
    Metric,
    MetricAccumulator,
    MetricConfig,
)
from tests.helpers import run_onnxruntime
from tests.passes.networks import NetworkBuilder
from tests.quantization.model_builders import (
    add_dense,
    count_runtime_kernels,
    draw_samples,
    save_classifier,
    save_float_model,
)


def compute_accuracy(path, data, labels):
    return 100 * np.mean(run_onnxruntime(path, data)[0].argmax(-1) == labels)


def test_search_excludes_sensitive_layers_to_meet_budget(tmp_path):
    source, data, labels = save_classifier(tmp_path, outlier_scale=3000)
    output = tmp_path / "out.onnx"
    before = compute_accuracy(source, data, labels)
    cnnx.quantize(source, output, data, labels, max_drop=100, threads=1)
    assert compute_accuracy(output, data, labels) < before - 20

    report = cnnx.quantize(source, output, data, labels, threads=1)
    assert report.kept == {"second": "accuracy", "third": "accuracy"}
    assert compute_accuracy(output, data, labels) >= before - 1
    assert count_runtime_kernels(output)["QLinearConv"] == 2


def test_reports_accuracy_of_written_file_on_held_out_samples(tmp_path):
    source, data, labels = save_classifier(tmp_path)
    labels[::7] = 0
    search_samples, held_out = split_samples(len(data), seed=0)
    assert sorted([*search_samples, *held_out]) == list(range(len(data)))
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    drop = cnnx.quantize(source, first, data, labels, threads=1).drop
    assert (drop.metric, drop.samples) == (Metric.ACCURACY, 300)
    assert drop.before == pytest.approx(compute_accuracy(source, data[held_out], labels[held_out]))
    assert drop.after == pytest.approx(compute_accuracy(first, data[held_out], labels[held_out]))

    changed = data.copy()
    changed[held_out] *= 3
    cnnx.quantize(source, second, changed, labels, max_drop=50, threads=1)
    np.testing.assert_array_equal(run_onnxruntime(first, data), run_onnxruntime(second, data))


def test_writes_nothing_if_held_out_samples_exceed_budget(tmp_path):
    net = NetworkBuilder(0, 8)
    source = save_float_model(net.build_model(add_dense(net, net.x, 1)), tmp_path / "f.onnx")
    data = draw_samples(net, 100)
    data[split_samples(len(data), seed=0)[1]] *= 20
    with pytest.raises(cnnx.BudgetError, match="not on the held-out samples") as raised:
        cnnx.quantize(source, tmp_path / "out.onnx", data, max_drop=5)
    assert raised.value.report.drop.points > 5
    assert [path.name for path in tmp_path.iterdir()] == ["f.onnx"]


def test_writes_nothing_if_no_layer_meets_budget(tmp_path):
    source, data, _ = save_classifier(tmp_path, sample_count=40)
    with pytest.raises(cnnx.BudgetError, match="No layer can be in int8"):
        cnnx.quantize(source, tmp_path / "out.onnx", data, max_drop=0, metric="relative")
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(("count", "is_enough"), [(40, False), (600, True)])
def test_reports_insufficient_sample_count(count, is_enough, tmp_path):
    source, data, _ = save_classifier(tmp_path, count)
    report = cnnx.quantize(source, tmp_path / "out.onnx", data, threads=1)
    assert report.drop.metric is Metric.AGREEMENT
    assert report.has_enough_samples == is_enough
    assert any("too few" in note for note in report.notes) != is_enough


def test_disabled_budget_calibrates_on_all_samples(tmp_path):
    source, data, _ = save_classifier(tmp_path, sample_count=10)
    output = tmp_path / "out.onnx"
    assert cnnx.quantize(source, output, data, max_drop=100).calibration_samples == 10
    assert cnnx.quantize(source, output, data[:1], max_drop=100).calibration_samples == 1
    with pytest.raises(cnnx.CnnxError, match="only one"):
        cnnx.quantize(source, output, data[:1])


def test_selects_metric_per_output(tmp_path):
    net = NetworkBuilder(0, 4, 6, 6)
    image = net.add_conv(net.x, 4, 3)
    logits = add_dense(net, net.op.Flatten(image), 5)
    outputs = image, logits, net.op.Softmax(logits), net.op.ArgMax(logits, axis=1)
    source = save_float_model(net.build_model(*outputs), tmp_path / "float.onnx")
    report = cnnx.quantize(source, tmp_path / "out.onnx", draw_samples(net, 200), max_drop=20)
    expected = [Metric.RELATIVE, Metric.AGREEMENT, Metric.AGREEMENT, Metric.EQUALITY]
    assert [drop.metric for drop in report.drops] == expected


def test_relative_error_is_independent_of_batching():
    expected, noise = np.random.default_rng(0).normal(size=(2, 50, 7))
    accumulator = MetricAccumulator("y", MetricConfig(Metric.RELATIVE))
    for indices in np.split(np.arange(50), [1, 20]):
        accumulator.add(expected[indices], expected[indices] + 0.02 * noise[indices])
    assert accumulator.compute_drop().points == pytest.approx(
        2 * np.linalg.norm(noise) / np.linalg.norm(expected)
    )
    accumulator.add(expected[:1], np.full((1, 7), np.nan))
    assert accumulator.compute_drop().points == np.inf


@pytest.mark.parametrize("encoding", ["list", "one-hot", "column", "floats"])
def test_accuracy_is_independent_of_label_encoding(encoding, tmp_path):
    source, data, labels = save_classifier(tmp_path, sample_count=20)
    labels[:10] = 0
    encodings = {"list": labels.tolist(), "one-hot": np.eye(5)[labels], "column": labels[:, None]}
    encoded = encodings.get(encoding, labels.astype("float32"))
    report = cnnx.quantize(source, tmp_path / "out.onnx", data, encoded, max_drop=100)
    assert report.drop.before == pytest.approx(compute_accuracy(source, data, labels))


def test_search_removes_redundant_exclusions():
    sensitivities = {"a": 9, "b": 8, "c": 7, "d": 1}
    assert minimize_exclusions(
        "dcba", sensitivities.get, lambda excluded: {"a", "c"} <= excluded
    ) == {"a", "c"}
    assert minimize_exclusions("dcba", None, lambda excluded: True) == frozenset()


def test_excludes_layer_class_that_is_faster_in_float(clock, tmp_path):
    source, data, _ = save_classifier(tmp_path, sample_count=20)
    clock.is_float_faster_by_class = iter(
        [True]
    )  # Layer classes are benchmarked in alphabetical order.
    report = cnnx.quantize(source, tmp_path / "out.onnx", data)
    assert report.kept == {"head": "speed"}
    assert "QGemm" not in count_runtime_kernels(tmp_path / "out.onnx")


def test_report_repr_summarizes_result():
    report = cnnx.QuantizationReport("int8", 1.0, "out.onnx", lowered=1)
    assert repr(report) == "<QuantizationReport 'out.onnx': 1 layer in int8>"
    report.drops = [Drop("y", Metric.RELATIVE, samples=9, before=0, points=0.25, margin=0)]
    assert repr(report).endswith("1 layer in int8, drop 0.25 points>")


def test_slower_model_requires_allow_slower(clock, tmp_path):
    source, data, _ = save_classifier(tmp_path, sample_count=20)
    output, clock.is_int8_faster = tmp_path / "out.onnx", False
    output.write_text("earlier")
    with pytest.raises(cnnx.BudgetError, match="allow_slower=True"):
        cnnx.quantize(source, output, data)
    assert output.read_text() == "earlier"
    report = cnnx.quantize(source, output, data, allow_slower=True)
    assert report.size == (source.stat().st_size, output.stat().st_size)
    assert any("not significantly faster" in note for note in report.notes)


def test_peak_memory_is_independent_of_sample_count(tmp_path, monkeypatch):
    net = NetworkBuilder(0, 4, 32, 32)
    source = save_float_model(
        net.build_model(net.op.GlobalAveragePool(net.add_conv(net.x, 4, 1))), tmp_path / "f.onnx"
    )
    monkeypatch.setattr(quantizer, "_SAMPLES_WITHOUT_BUDGET", 32)
    peaks = []
    for count in (64, 64, 1024):
        np.save(tmp_path / "data.npy", draw_samples(net, count))
        tracemalloc.start()
        cnnx.quantize(source, tmp_path / "out.onnx", tmp_path / "data.npy", max_drop=100)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (tmp_path / "data.npy").stat().st_size / 10
