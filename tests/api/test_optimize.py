"""`cnnx optimize` on files from other exporters."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from typer.testing import CliRunner

import cnnx
from cnnx.cli import app
from cnnx.passes.rewriting import RewritePass, Rule
from cnnx.targets import X86
from cnnx.verification import cases
from tests.helpers import count_file_ops, run_onnxruntime

X = np.random.default_rng(1).normal(size=(3, 4, 9, 9)).astype("float32")
SHAPES = {"w": (8, 4, 3, 3), "scale": (8,), "shift": (8,), "mean": (8,), "variance": (8,)}


def save_conv_model(path, opset=17, last="y = Relu(n)", **save_options):
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>
        net (float[N, 4, 9, 9] x) => (float[N, 8, ?, ?] y) {{
            c = Conv<pads = [1, 1, 1, 1]>(x, w)
            n = BatchNormalization(c, scale, shift, mean, variance)
            {last}
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in SHAPES.items():
        array = rng.uniform(0.1 if name == "variance" else -1, 1, shape).astype("float32")
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    model.metadata_props.add(key="classes", value="cat,dog")
    onnx.save(model, path, **save_options)
    return path


@pytest.mark.parametrize(
    ("opset", "last"),
    [
        (9, "y = Relu(n)"),
        (11, "y = Softmax<axis = 1>(n)"),
        (17, "y = com.microsoft.QuickGelu(n)"),
        (19, "y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(n)"),
        (20, "y = Gelu(n)"),
        (20, 'y = Gelu<approximate = "tanh">(n)'),
        (21, "y = Cast<to = 1, saturate = 1>(n)"),
        (23, "y = HardSwish(n)"),
        (24, "y = Swish(n)"),
    ],
)
def test_folds_batch_norm_and_preserves_outputs(tmp_path, opset, last):
    original, optimized = save_conv_model(tmp_path / "in.onnx", opset, last), tmp_path / "out.onnx"
    assert cnnx.optimize(original, optimized).passed
    assert "BatchNormalization" not in count_file_ops(optimized)
    np.testing.assert_allclose(
        run_onnxruntime(optimized, X), run_onnxruntime(original, X), atol=1e-4
    )
    session = cnnx.Session(optimized)
    assert [spec.name for spec in (*session.inputs, *session.outputs)] == ["x", "y"]
    assert session.metadata["classes"] == "cat,dog"


def test_inlines_external_data_and_does_not_overwrite_it(tmp_path):
    save_options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    original = save_conv_model(tmp_path / "in.onnx", **save_options)
    expected = run_onnxruntime(original, X)
    with pytest.raises(cnnx.CnnxError, match="is an input"):
        cnnx.optimize(original, tmp_path / "weights")
    cnnx.optimize(original, tmp_path / "out.onnx")
    (tmp_path / "weights").unlink()
    np.testing.assert_allclose(run_onnxruntime(tmp_path / "out.onnx", X), expected, atol=1e-4)


def test_incorrect_rewrite_writes_no_file(tmp_path, monkeypatch):
    rule = Rule(("Relu",), lambda op, node: op.LeakyRelu(node.inputs[0], alpha=1e-3))
    monkeypatch.setattr("cnnx.targets.X86", replace(X86, passes=[RewritePass([rule])]))
    with pytest.raises(cnnx.VerificationError):
        cnnx.optimize(save_conv_model(tmp_path / "in.onnx"), tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


def test_cli_optimizes_and_rejects_input_as_output(tmp_path):
    original = str(save_conv_model(tmp_path / "in.onnx"))
    result = CliRunner().invoke(app, ["optimize", original, "-o", f"{original}2", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (0, True)
    assert CliRunner().invoke(app, ["optimize", original, "-o", original]).exit_code == 2


def test_verifies_float16_file_at_float16_tolerance(tmp_path):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        net (float[N, 4, 9, 9] x) => (float[N, 8, 7, 7] y) {
            half = Cast<to = 10>(x)
            c = Conv(half, w)
            r = Tanh(c)
            y = Cast<to = 1>(r)
        }""")
    kernel = np.random.default_rng(0).normal(0, 0.2, SHAPES["w"]).astype("float16")
    model.graph.initializer.append(numpy_helper.from_array(kernel, "w"))
    original, perturbed = tmp_path / "in.onnx", tmp_path / "wrong.onnx"
    onnx.save(model, original)
    assert cnnx.verify(original).passed
    assert cnnx.optimize(original, tmp_path / "out.onnx").passed
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(kernel * np.float16(1.05), "w"))
    onnx.save(model, perturbed)
    assert not cnnx.verify(perturbed, original).passed


def test_detects_runtime_error_in_large_model(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "_MAX_SMALL_ELEMENT_COUNT", 0)
    original = save_conv_model(tmp_path / "in.onnx")
    assert cnnx.optimize(original, tmp_path / "out.onnx").passed
    run = cnnx.Session.run
    monkeypatch.setattr(
        cnnx.Session, "run", lambda *args: {k: y * 1.00002 for k, y in run(*args).items()}
    )
    assert cnnx.verify(tmp_path / "out.onnx", original).first_mismatch.stage == "runtime"


@pytest.mark.parametrize("placeholder", ["?", "None", "-1", -1])
def test_axes_with_placeholder_names_are_independent(placeholder, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        main (float[a, 3] x, float[b, 3] z) => (float[c, 3] y) {
            shape = Shape(z)
            y = Expand(x, shape)
        }""")
    for value in model.graph.input:
        field = "dim_value" if isinstance(placeholder, int) else "dim_param"
        setattr(value.type.tensor_type.shape.dim[0], field, placeholder)
    onnx.save(model, tmp_path / "a.onnx")
    cnnx.optimize(tmp_path / "a.onnx", tmp_path / "b.onnx")
    feeds = {"x": np.ones((1, 3), "float32"), "z": np.ones((4, 3), "float32")}
    assert cnnx.Session(tmp_path / "b.onnx").run(feeds)["y"].shape == (4, 3)
