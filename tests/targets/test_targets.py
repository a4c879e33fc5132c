"""Target selection in `export`, `optimize` and `quantize`."""

import keras
import numpy as np
import onnx
import pytest

import cnnx
from cnnx.targets import PORTABLE, TARGETS
from tests.model_builders import run_cli, save_small_cnn
from tests.passes.networks import NetworkBuilder, count_ops, optimize_network


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    layers, image = keras.layers, keras.Input((12, 12, 3))
    x = layers.Conv2D(48, 3, padding="same", activation="hard_silu")(image)
    x = layers.DepthwiseConv2D(5, padding="same", activation="swish")(layers.Conv2D(48, 3)(x))
    x *= layers.Dense(48, "hard_sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    x = layers.Conv2DTranspose(6, 3, strides=2, padding="same", activation="relu")(x)
    x = layers.Bidirectional(layers.GRU(4, reset_after=False))(layers.Reshape((20, -1))(x))
    return keras.Model(image, layers.Dense(5, "softmax")(x))


@pytest.mark.parametrize("target", TARGETS)
def test_target_is_recorded_verified_and_inherited(model, out, tmp_path, target):
    report = cnnx.export(model, out, target=target, image_input=True, pixel_scale="0..1", top=2)
    assert any("No GPU is usable" in note for note in report.notes) == (target == "cuda")
    assert cnnx.verify(out, model).passed
    samples = np.random.default_rng(0).integers(0, 256, (6, 12, 12, 3), "uint8")
    paths = [tmp_path / f"{name}.onnx" for name in ("optimized", "int8", "fp16")]
    cnnx.optimize(out, paths[0])
    for path in paths[1:]:
        cnnx.quantize(out, path, samples, max_drop=100, to=path.stem, allow_slower=True)
    assert {cnnx.Session(path).metadata["cnnx.target"] for path in (out, *paths)} == {target}


@pytest.mark.parametrize("target", TARGETS)
def test_target_supports_an_older_opset(model, out, target):
    assert cnnx.export(model, out, target=target, opset=13).passed


def test_invalid_target_writes_nothing(model, tmp_path, out):
    result = run_cli("optimize", save_small_cnn(tmp_path / "m.onnx"), "-o", out, "--target", "arm")
    assert result.exit_code == 2
    assert "--target must be x86 or cuda or web or portable, not 'arm'" in result.stderr
    with pytest.raises(cnnx.CnnxError, match="target='web' conflicts with optimize=False"):
        cnnx.export(model, out, target="web", optimize=False)
    assert not out.exists()


def test_portable_int8_computes_only_on_dequantized_values(model, out, tmp_path):
    cnnx.export(model, out, target="portable")
    samples = np.random.default_rng(0).random((6, 12, 12, 3), "float32")
    cnnx.quantize(out, int8 := tmp_path / "int8.onnx", samples, max_drop=100)
    nodes = onnx.load(int8).graph.node
    quantized = {node.output[0] for node in nodes if node.op_type == "QuantizeLinear"}
    assert {n.op_type for n in nodes if quantized & {*n.input}} == {"DequantizeLinear"}


@pytest.mark.parametrize("group_count", [2, 3])
def test_portable_channel_shuffle_has_no_gather(group_count):
    net = NetworkBuilder(0, 12, 3, 2)
    y = net.op.Gather(net.x, np.arange(12).reshape(group_count, -1).T.ravel(), axis=1)
    assert count_ops(optimize_network(net, y, target=PORTABLE)[1]) == {"Reshape": 2, "Transpose": 1}


def test_portable_gru_gets_one_zero_state_that_no_guard_reads(out):
    sequence = keras.Input((5, 3))
    gru = keras.layers.Bidirectional(keras.layers.GRU(4, return_sequences=True))
    cnnx.export(keras.Model(sequence, gru(sequence)), out, target="portable")
    nodes = onnx.load(out).graph.node
    (node,) = (node for node in nodes if node.op_type == "GRU")
    assert "activations" not in {attribute.name for attribute in node.attribute}
    assert [n.op_type for n in nodes if node.input[5] in n.input] == ["GRU"]
