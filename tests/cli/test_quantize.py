"""The `cnnx quantize` command."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from cnnx.cli import app
from cnnx.metadata_keys import TUNED_KEY
from tests.passes.networks import NetworkBuilder
from tests.quantization.conftest import clock  # noqa: F401  An autouse fixture.
from tests.quantization.model_builders import save_classifier, save_float_model


@pytest.fixture
def quantize_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, data, labels = save_classifier(tmp_path, sample_count=40)
    np.save("data.npy", data)
    np.save("labels.npy", labels)
    np.save("short.npy", labels[:-1])
    np.save("shifted.npy", labels + 1)
    np.save("flat.npy", data[:, 0, 0])
    np.save("nan.npy", np.where(data > 3, np.nan, data))
    net = NetworkBuilder(0, 4, 6, 6)
    save_float_model(model := net.build_model(net.op.Relu(net.x)), tmp_path / "relu.onnx")
    model.metadata_props[TUNED_KEY] = "tiles"
    save_float_model(model, tmp_path / "tuned.onnx")

    def invoke_command(*flags, model="float.onnx", output="out.onnx", data="data.npy"):
        return CliRunner().invoke(app, ["quantize", model, "-o", output, "--data", data, *flags])

    return invoke_command


def test_summary_reports_size_latency_and_accuracy(quantize_command):
    result = quantize_command("--labels", "labels.npy")
    assert result.exit_code == 0
    for expected in ("kB ->", "2 ms -> 1 ms", "100.00% -> 100.00%", "20 held out", "too few"):
        assert expected in result.stdout


def test_prints_one_json_document_and_writes_deterministic_file(quantize_command, tmp_path):
    document = json.loads(quantize_command("--json").stdout)
    assert (document["path"], document["held_out"]) == ("out.onnx", True)
    assert document["drops"][0]["samples"] == 20
    quantize_command(output="again.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == (tmp_path / "again.onnx").read_bytes()


def test_slower_model_exits_with_1(quantize_command, clock, tmp_path):  # noqa: F811
    clock.is_int8_faster = False
    text_result, json_result = quantize_command(), quantize_command("--json")
    assert text_result.exit_code == json_result.exit_code == 1
    assert "not significantly faster" in text_result.stderr
    assert json.loads(json_result.stdout)["speedup"] == 0.5
    assert not (tmp_path / "out.onnx").exists()
    assert "--allow-slower" in text_result.stderr
    assert quantize_command("--allow-slower").exit_code == 0
    assert "already quantized" in quantize_command(model="out.onnx", output="twice.onnx").stderr


def test_model_without_quantizable_layers_exits_with_1(quantize_command):
    result = quantize_command(model="relu.onnx")
    assert result.exit_code == 1
    assert "no float32 convolution" in result.stderr


@pytest.mark.parametrize(
    ("flags", "files", "message"),
    [
        (["--max-drop", "-1"], {}, "from 0 to 100"),
        (["--max-drop", "nan"], {}, "from 0 to 100"),
        (["--to", "int4"], {}, "int8 or fp16"),
        (["--batch", "0"], {}, "--batch"),
        (["--labels", "short.npy"], {}, "39 labels for 40 samples"),
        (["--labels", "shifted.npy"], {}, "counted from 0"),
        ([], {"data": "flat.npy"}, "shape"),
        ([], {"data": "nan.npy"}, "NaN"),
        ([], {"data": "missing.npy"}, "missing.npy"),
        ([], {"model": "data.npy"}, "ONNX"),
        ([], {"model": "tuned.onnx"}, "without --tune"),
        ([], {"output": "float.onnx"}, "is an input"),
    ],
)
def test_invalid_input_exits_with_2(flags, files, message, quantize_command, tmp_path):
    result = quantize_command(*flags, **files)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "out.onnx").exists()
