import numpy as np
import onnx_ir as ir
import pytest

import cnnx
from cnnx.api import bench
from cnnx.runtime.profile_attribution import LAYOUT_CHANGE_LABEL, KernelLayerResolver
from tests.model_builders import (
    run_cli,
    run_cli_json,
    save_identity_model,
    save_small_cnn,
    save_text_model,
)

FAST_FLAGS = ("--seconds", 0.001, "--threads", 1)


def test_statistics_match_call_latencies(tmp_path, monkeypatch):
    slow, fast = [n / 1000 for n in range(1, 101)], [0.017]
    rounds = iter([slow, fast] * 10)
    monkeypatch.setattr(bench, "time_calls", lambda call, seconds: next(rounds))
    model = save_small_cnn(tmp_path / "m.onnx")
    first, second = run_cli_json("bench", model, model, "--batch", 4, *FAST_FLAGS)["files"]
    statistics = [first[key] for key in ("runs", "median_ms", "p90_ms", "p99_ms")]
    assert statistics == pytest.approx([1000, 51, 91, 100])
    assert first["samples_per_second"] == pytest.approx(4 / 0.0505)
    assert first["shapes"] == {"x": [4, 3, 32, 32]}
    assert second["speedup"] == pytest.approx(3)


@pytest.mark.parametrize("value_name", ["{}", "{}:0"])
def test_attributes_kernel_time_to_source_layers(tmp_path, value_name):
    model = ir.load(save_small_cnn(tmp_path / "m.onnx"))
    for node in model.graph:  # onnxruntime names kernels after these cnnx or tf2onnx value names.
        node.outputs[0].name = value_name.format(node.name)
    ir.save(model, tmp_path / "m.onnx")
    (file,) = cnnx.bench(tmp_path / "m.onnx", seconds=0.001, threads=1).files
    assert {layer.name for layer in file.layers} - {LAYOUT_CHANGE_LABEL} == {"wide", "pool", "head"}
    assert sum(layer.share for layer in file.layers) == pytest.approx(1)


def test_attributes_fused_kernel_to_convolution(tmp_path):
    model = save_text_model(
        tmp_path / "m.onnx",
        "(float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y)",
        '["conv_2/Conv"] a = Conv(x, x) ["relu_7/Relu"] y = Relu(a)',
    )
    layers = KernelLayerResolver(ir.load(model))
    assert layers.find_layer("y_nchwc", "Conv") == "conv_2"
    assert layers.find_layer("relu_7/Relu", "Relu") == "relu_7"
    assert layers.find_layer("ReorderOutput_token_3", "ReorderOutput") == LAYOUT_CHANGE_LABEL


def test_prints_one_row_per_file(tmp_path):
    models = save_small_cnn(tmp_path / "a.onnx"), save_small_cnn(tmp_path / "b.onnx", 2)
    lines = run_cli("bench", *models, *FAST_FLAGS).stdout.splitlines()
    assert lines[2].split()[-1] == "Speedup"
    assert "[1, 3, 32, 32]" in lines[3] and lines[3].endswith("1.00x")
    assert "[2, 3, 32, 32]" in lines[4]


def test_resolves_dynamic_axes_from_size_or_data(tmp_path):
    model = save_identity_model(tmp_path, "N, L, 2")
    assert cnnx.bench(model, size=9, seconds=0.001).files[0].shapes == {"x": (1, 9, 2)}
    benchmark = cnnx.bench(model, data=np.zeros((2, 5, 2)), batch=3, seconds=0.001)
    assert benchmark.files[0].shapes == {"x": (3, 5, 2)}
    assert "identity.onnx" in repr(benchmark) and "layers" not in repr(benchmark)


@pytest.mark.parametrize(
    ("shape", "flags", "message"),
    [
        ("2, 3", ["--batch", 4], "does not accept a batch size of 4"),
        ("N, H, W", ["--size", 100_000], "over 2 GiB"),
        ("N, 3", ["--seconds", 0], "seconds above 0"),
    ],
)
def test_rejects_invalid_arguments(tmp_path, shape, flags, message):
    result = run_cli("bench", save_identity_model(tmp_path, shape), *flags)
    assert result.exit_code == 2
    assert message in result.stderr
