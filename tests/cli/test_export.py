"""Tests of the output and exit status of `cnnx export` and `cnnx verify`."""

import json
from dataclasses import replace

import keras
import onnx
import pytest
import tensorflow as tf

import cnnx
from cnnx.passes.rewriting import RewritePass, Rule
from cnnx.targets import TARGETS, X86
from tests.helpers import run_cli_subprocess
from tests.sources import model_files
from tests.sources.model_files import LOGITS, assert_output_close


@pytest.fixture(scope="module")
def modified_graph(tmp_path_factory):
    """Return the path of the same graph with one bias changed."""
    weights = model_files.WEIGHTS | {"dense_bias": model_files.WEIGHTS["dense_bias"] + 0.01}
    graph = model_files.build_graph_def(
        lambda: model_files.build_network(model_files.create_image_input(), weights=weights)
    )
    return model_files.write_file(
        tmp_path_factory.mktemp("other") / "m.pb", graph.SerializeToString()
    )


def test_subprocess_prints_no_library_logs(saved, tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    result = run_cli_subprocess("export", saved("keras2_h5"), "--json", cwd=tmp_path)
    assert result.returncode == 0
    assert json.loads(result.stdout)["path"] == "model.onnx"
    stages = ["Loading", "Translating", "Optimizing", "Verifying", "Writing"]
    assert result.stderr.splitlines() == [f"{stage}..." for stage in stages]
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert_output_close(tmp_path / "model.onnx", LOGITS)


@pytest.mark.parametrize("option", [{"data_format": "channels_first"}, {"dilation_rate": 2}])
def test_source_without_default_cpu_kernel_is_verified(option, tmp_path, monkeypatch):
    layers = [keras.layers.Conv2D(3, 1), keras.layers.Conv2DTranspose(2, 3, **option)]
    keras.Sequential([keras.Input((3, 5, 5)), *layers]).save(tmp_path / "m.keras")
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    result = run_cli_subprocess("export", "m.keras", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Verified" in result.stdout


def test_summary_lists_path_inputs_and_verdict(saved, out, cli):
    result = cli("export", saved("checkpoint"), "-o", out)
    assert result.exit_code == 0
    for text in (str(out), "image: float32[batch, 6, 6, 3]", "keep_prob = 1.0", "Verified"):
        assert text in result.stdout


def test_verify_exit_status_matches_verdict(saved, modified_graph, out, cli):
    cnnx.export(saved("graph"), out)
    for source, status in ((saved("graph"), 0), (modified_graph, 1), (out.with_name("missing"), 2)):
        result = cli("verify", out, "--source", source, "--json")
        assert result.exit_code == status
        document = json.loads(result.stdout)
        assert document.get("passed") == {0: True, 1: False, 2: None}[status]
        assert ("error" in document) == (status == 2)


def test_verify_rejects_non_onnx_file(saved, cli):
    result = cli("verify", saved("keras3_keras"))
    assert result.exit_code == 2
    assert "not an ONNX model" in result.stderr


def test_failed_export_exits_with_1_and_prints_verdict_once(saved, out, cli, monkeypatch):
    def negate_relu(op, node):
        return op.Neg(node.inputs[0])

    target = replace(X86, passes=[RewritePass([Rule(("Relu",), negate_relu)])])
    monkeypatch.setitem(TARGETS, "x86", target)
    result = cli("export", saved("graph"), "-o", out, "--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["passed"]) == (1, False)
    assert document["rewrites"]["negate_relu"] == 1
    assert cli("export", saved("graph"), "-o", out).output.count(document["verdict"]) == 1
    assert not out.exists()


def test_output_of_build_function_goes_to_stderr(tmp_path, out, cli):
    code = "from tests.sources.model_files import build_keras_model as build\nprint('hello')"
    result = cli("export", model_files.write_file(tmp_path / "net.py", code), "-o", out, "--json")
    assert json.loads(result.stdout)["passed"]
    assert "hello" in result.stderr


def test_markup_and_control_characters_in_names_are_escaped(tmp_path, out, cli):
    function = tf.function(lambda x: {"[red]\x1b[2J": -x}, [tf.TensorSpec((None, 2))])
    cnnx.export(function, out)
    assert onnx.load(out).graph.output[0].name == "[red]\x1b[2J"
    assert r"[red]\x1b[2J" in cli("verify", out).stdout
