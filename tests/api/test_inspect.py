import keras
import numpy as np
import pytest
import tensorflow as tf

import cnnx
from tests.model_builders import run_cli, run_cli_json, save_small_cnn, save_text_model


def _get_costs(inspection):
    return {x.name: (x.parameters, x.multiply_adds) for x in inspection.layers if x.parameters}


def _create_ones(*shape):
    return np.ones(shape, np.float32)


def test_describes_third_party_onnx_file(tmp_path):
    path = save_small_cnn(tmp_path / "NET.BIN")
    assert _get_costs(cnnx.inspect(path)) == {"wide": (1200, 1200 * 32 * 32), "head": (68, 64)}
    inspection = run_cli_json("inspect", path)
    assert inspection["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["N", 3, 32, 32]}]
    assert (inspection["opset"], inspection["can_verify"], inspection["can_export"]) == (
        18,
        True,
        None,
    )
    rows = [line.split() for line in run_cli("inspect", path).stdout.splitlines()]
    assert ["Total", "1,268", "1,228,864"] in rows
    assert repr(cnnx.inspect(path)).endswith(": 1,268 parameters>")


@pytest.mark.parametrize(
    ("shape", "body", "weights", "expected"),
    [
        ("N, 4, L", "y = Conv <group = 2, strides = [2]> (x, w)", (6, 2, 2), 6 * 5 * 2 * 2),
        ("N, 4, L", "y = ConvTranspose <strides = [2]> (x, w)", (4, 3, 2), 4 * 10 * 3 * 2),
        ("N, L, 4", "y = MatMul(x, w)", (4, 3), 10 * 4 * 3),
        ("N, L, 4", 'y = Einsum <equation = "...i,ij->...j"> (x, w)', (4, 3), 10 * 4 * 3),
        ("7, 1, 4", "s, y = GRU <hidden_size = 4> (x, w, w)", (1, 12, 4), 7 * 2 * 12 * 4),
    ],
)
def test_multiply_adds_match_direct_algorithm(tmp_path, shape, body, weights, expected):
    signature = f"(float[{shape}] x) => (float[A, B, C] y)"
    path = save_text_model(tmp_path / "m.onnx", signature, body, w=_create_ones(*weights))
    assert cnnx.inspect(path, size=10).multiply_adds == expected


def test_counts_multiply_adds_of_every_loop_iteration(tmp_path):
    body = """y = Loop(times, "", x) <body = step (int64 i, bool go, float[1, 4] a)
        => (bool more, float[1, 4] b) { more = Identity(go) b = MatMul(a, w) }>"""
    signature = "(float[1, 4] x) => (float[1, 4] y)"
    path = save_text_model(
        tmp_path / "m.onnx", signature, body, times=np.int64(5), w=_create_ones(4, 4)
    )
    assert cnnx.inspect(path).multiply_adds == 5 * 16


def test_reports_load_error_as_problem(tmp_path):
    path = save_text_model(tmp_path / "m.onnx", "(float[N, 2] x) => (float[N, 2] y)", "y = Erfc(x)")
    inspection = cnnx.inspect(path)
    assert not inspection.can_verify
    assert "Erfc" in inspection.problem


def test_source_and_export_have_same_signature_and_costs(tmp_path):
    layers = [
        keras.layers.Conv2D(4, 3, name="stem"),
        keras.layers.BatchNormalization(name="norm"),
        keras.layers.Flatten(),
        keras.layers.Dense(2, name="head"),
    ]
    model = keras.Sequential([keras.Input((6, 6, 1)), *layers])
    model.save(tmp_path / "m.keras")
    inspection = cnnx.inspect(tmp_path / "m.keras")
    assert _get_costs(inspection) == {"stem": (40, 16 * 36), "norm": (16, 0), "head": (130, 128)}
    assert inspection.parameters == model.count_params()
    assert inspection.can_export
    cnnx.export(model, tmp_path / "m.onnx")
    exported = cnnx.inspect(tmp_path / "m.onnx")
    assert (inspection.inputs, inspection.outputs) == (exported.inputs, exported.outputs)
    assert "cnnx" in exported.origin and "Keras" in exported.origin
    assert [x.name for x in exported.layers if x.multiply_adds] == ["stem", "head"]


def test_reports_unsupported_op_of_source():
    @tf.function(input_signature=[tf.TensorSpec([2, 2])])
    def compute_spectral_radius(x):
        return tf.reduce_max(tf.abs(tf.linalg.eigvals(x)))

    inspection = cnnx.inspect(compute_spectral_radius)
    assert inspection.can_export is False
    assert "Eig" in inspection.problem


@pytest.mark.parametrize("content", [b"", b"Some notes.", None])
def test_rejects_invalid_model_file(tmp_path, content):
    path = save_small_cnn(tmp_path / "m.onnx")
    path.write_bytes(path.read_bytes()[:300] if content is None else content)
    result = run_cli("inspect", path)
    assert result.exit_code == 2
    assert "m.onnx is" in result.stderr
