"""`cnnx.export` writes a verified file, or no file."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

import cnnx
from cnnx.passes.fusion import fold_affine
from tests.helpers import ROOT, count_file_ops, run_onnxruntime

DIGITS = ROOT / "models" / "digits.keras"


@pytest.fixture(scope="module")
def exported_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "digits.onnx"
    cnnx.export(DIGITS, path)
    return path


def test_exported_model_classifies_sample_digits(exported_path):
    digits = np.load(ROOT / "models" / "sample_digits.npy").astype("float32")
    assert run_onnxruntime(exported_path, digits)[0].argmax(-1).tolist() == list(range(10))


def test_exported_model_is_standard_onnx(exported_path):
    onnx.checker.check_model(exported_path, full_check=True)
    model = onnx.load(exported_path)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    assert model.ir_version == 8
    (image,), (digit,) = model.graph.input, model.graph.output
    assert (image.name, digit.name) == ("image", "digit")
    assert [v.type.tensor_type.shape.dim[0].dim_param for v in (image, digit)] == ["batch"] * 2
    assert str(ROOT).encode() not in exported_path.read_bytes()


def test_removes_scaling_normalization_and_dropout(exported_path):
    assert count_file_ops(exported_path) == {
        "Reshape": 2,
        "Conv": 2,
        "Relu": 2,
        "MaxPool": 2,
        "Gemm": 1,
        "Softmax": 1,
    }


def test_node_names_contain_source_layers(exported_path):
    names = {layer.name for layer in keras.saving.load_model(DIGITS).layers}
    nodes = onnx.load(exported_path).graph.node
    assert {node.name.rsplit("/", 1)[0] for node in nodes} <= names
    conv = next(node for node in nodes if node.op_type == "Conv")
    assert conv.name == "conv2d/Conv"
    assert "batch_normalization" in conv.doc_string


def test_export_is_byte_reproducible(exported_path, tmp_path):
    cnnx.export(DIGITS, tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == exported_path.read_bytes()


def test_verifies_unoptimized_translation(tmp_path):
    assert cnnx.export(DIGITS, tmp_path / "m.onnx", optimize=False).passed
    assert count_file_ops(tmp_path / "m.onnx")["Transpose"] > 2


@pytest.mark.parametrize("op_type", ["Conv", "Gemm"])
def test_kernel_scaled_by_one_percent_fails_verification(exported_path, op_type, tmp_path):
    model = onnx.load(exported_path)
    name = next(node for node in model.graph.node if node.op_type == op_type).input[1]
    kernel = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    scaled = onnx.numpy_helper.to_array(kernel) * np.float32(1.01)
    kernel.CopyFrom(onnx.numpy_helper.from_array(scaled, name))
    onnx.save(model, tmp_path / "wrong.onnx")

    assert not cnnx.verify(tmp_path / "wrong.onnx", DIGITS).passed
    runtime_report = cnnx.verify(tmp_path / "wrong.onnx")
    assert runtime_report.passed
    assert "conversion was not verified" in runtime_report.verdict


def test_faulty_pass_preserves_existing_output(tmp_path, monkeypatch):
    original = fold_affine.to_channel_vector

    def perturb_vector(*arguments):
        vector = original(*arguments)
        return None if vector is None else vector * 1.001

    monkeypatch.setattr(fold_affine, "to_channel_vector", perturb_vector)
    (tmp_path / "m.onnx").write_text("the earlier export")
    with pytest.raises(cnnx.VerificationError, match="No file was written") as error_info:
        cnnx.export(DIGITS, tmp_path / "m.onnx")
    assert not error_info.value.report.passed
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the earlier export"]


def test_reports_all_unsupported_ops_with_layers(tmp_path):
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Lambda(lambda x: tf.math.igamma(x, x), name="first"),
            layers.Dense(2),
            layers.Lambda(lambda x: tf.math.zeta(x, x), name="second"),
        ]
    )
    with pytest.raises(cnnx.UnsupportedOpsError) as error_info:
        cnnx.export(model, tmp_path / "m.onnx")
    assert error_info.value.layers_by_op == {"Igamma": ["first"], "Zeta": ["second"]}
    assert not list(tmp_path.iterdir())


def test_export_does_not_modify_source_model(tmp_path):
    x = keras.Input((4, 3))
    model = keras.Model(x, layers.BatchNormalization()(layers.GRU(2)(x), training=True))
    weights, config = model.get_weights(), model.get_config()
    cnnx.export(model, tmp_path / "m.onnx")
    assert model.get_config() == config
    assert all("call" not in vars(layer) for layer in model.layers)
    for before, after in zip(weights, model.get_weights(), strict=True):
        np.testing.assert_array_equal(before, after)
