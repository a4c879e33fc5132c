"""Tests of the example networks in models/."""

import gzip
import runpy
import sys

import numpy as np
import pytest

import cnnx
from models import mnist_cnn, numpy_cnn, signal_cnn
from tests.helpers import ROOT, run_onnxruntime

MODELS = ROOT / "models"


def build_deep_network():
    network = numpy_cnn.CNN(17, 14, 3).add_convolution(5, 4).add_pooling(3).add_convolution(6, 2)
    return network.add_dense(7, relu=True).add_dense(2)


@pytest.mark.parametrize(
    ("build_network", "batch"),
    [
        (numpy_cnn.build_example_network, 1),
        (build_deep_network, 5),
        (lambda: numpy_cnn.CNN(9, 8, 2).add_pooling(2).add_convolution(3, 1), 2),
    ],
)
def test_numpy_tensorflow_and_onnxruntime_agree(build_network, batch, tmp_path):
    network = build_network()
    images = np.random.default_rng(0).normal(size=(batch, *network.input_shape)).astype("float32")
    expected, model = network.forward(images), network.to_keras()
    cnnx.export(model, tmp_path / "m.onnx")
    assert expected.shape == (batch, *network.shape)
    np.testing.assert_allclose(model(images), expected, atol=1e-5)
    np.testing.assert_allclose(run_onnxruntime(tmp_path / "m.onnx", images)[0], expected, atol=1e-5)


def test_numpy_layers_infer_their_shapes():
    assert numpy_cnn.build_example_network().layers[-1].kernel.shape == (13 * 13 * 32, 10)
    with pytest.raises(ValueError, match="5x5 window does not fit"):
        numpy_cnn.CNN(8, 8, 1).add_pooling(2).add_convolution(1, 5)


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"),
    [
        ("numpy_cnn", ["image: float32[batch, 28, 28, 1]"], ["dense: float32[batch, 10]"]),
        ("mnist_cnn", ["image: float32[batch, 28, 28, 1]"], ["logits: float32[batch, 10]"]),
        (
            "signal_cnn",
            ["signal: float32[25]"],
            ["convolution: float32[21]", "pooling: float32[17]", "dense: float32[5]"],
        ),
    ],
)
def test_untrained_example_exports_with_note(name, inputs, outputs, tmp_path):
    report = cnnx.export(MODELS / f"{name}.py", tmp_path / "m.onnx")
    assert list(map(str, report.inputs)) == inputs
    assert list(map(str, report.outputs)) == outputs
    assert any("untrained" in note for note in report.notes)


def test_signal_network_matches_numpy_computation(tmp_path):
    network = signal_cnn.build()
    cnnx.export(network, tmp_path / "m.onnx")
    variables = {v.shape.rank: v.numpy() for v in network.get_concrete_function().variables}
    signal = np.random.default_rng(0).normal(size=25).astype("float32")
    convolution = 1 / (1 + np.exp(-np.correlate(signal, variables[3].ravel())))
    pooling = np.lib.stride_tricks.sliding_window_view(convolution, 5).max(-1)
    expected = [convolution, pooling, pooling @ variables[2] + variables[1]]
    for actual, reference in zip(
        run_onnxruntime(tmp_path / "m.onnx", signal), expected, strict=True
    ):
        np.testing.assert_allclose(actual, reference, atol=1e-6)


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype("uint8").tobytes()))


def test_mnist_script_trains_and_export_keeps_accuracy(tmp_path, monkeypatch, capsys):
    digits = np.load(MODELS / "sample_digits.npy")[..., 0]
    for split in ("train", "t10k"):
        write_idx(tmp_path / f"{split}-images-idx3-ubyte.gz", digits)
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte.gz", np.arange(10))
    saved = tmp_path / "trained.keras"
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "-o", str(saved), "--steps", "40"])
    runpy.run_path(mnist_cnn.__file__, run_name="__main__")
    first, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert first < 0.5 < last

    cnnx.export(saved, tmp_path / "m.onnx")
    for provider in ("cpu", "reference"):
        logits = cnnx.run(tmp_path / "m.onnx", digits / 255, provider=provider)["logits"]
        assert np.mean(logits.argmax(-1) == np.arange(10)) == last


def test_bundled_model_is_under_300_kb():
    assert (MODELS / "digits.keras").stat().st_size < 300_000
