"""Layerwise verification against each kind of source."""

import importlib

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

import cnnx
from cnnx.passes.fusion import fold_affine
from tests.helpers import ROOT
from tests.verification.model_builders import draw_normal, save_mutated_copy, scale_kernel
from tools.cases import tensorflow_ops


def build_nested_model():
    inner = keras.Sequential([layers.Dense(6, name="a"), layers.Dense(6, name="b")], name="block")
    x = keras.Input((5,))
    return keras.Model(x, layers.Dense(3)(inner(layers.Dense(4, "tanh")(x))))


def build_shared_layer_model():
    twice, x = layers.Dense(5, "tanh", name="twice"), keras.Input((5,))
    return keras.Model(x, layers.Dense(3)(twice(twice(x))))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [layers.Dense(6, "tanh", name=name) for name in ("first", "middle", "last")]
        self(np.zeros((1, 5), "float32"))

    def call(self, x):
        return self.parts[2](2 * self.parts[1](self.parts[0](x)))


def build_function():
    @tf.function(input_signature=[tf.TensorSpec((None, 5))])
    def call(x):
        for name in ("first", "middle", "last"):
            x = tf.tanh(tf.matmul(x, draw_normal(5, 5), name=name))
        return x

    return call


@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (build_nested_model, "block/b"),
        (build_shared_layer_model, "twice"),
        (Subclassed, "middle"),
        (build_function, "middle"),
    ],
)
def test_localizes_faulty_layer(build, layer, tmp_path):
    source = build()
    assert cnnx.export(source, tmp_path / "m.onnx").coverage.share == 1
    nodes = onnx.load(tmp_path / "m.onnx").graph.node
    *_, node = (n for n in nodes if n.op_type in ("Gemm", "MatMul") and n.name.startswith(layer))
    faulty_path = save_mutated_copy(
        tmp_path / "m.onnx", tmp_path / "wrong.onnx", node.name, scale_kernel
    )
    mismatch = cnnx.verify(faulty_path, source).first_mismatch
    assert mismatch.layer == layer
    assert f"{node.name} ({node.op_type})" in mismatch.nodes


def test_detects_wrong_weights_despite_constant_output(tmp_path):
    def build_model():
        small = keras.initializers.RandomNormal(stddev=1e-3)
        hidden = [layers.Dense(8, kernel_initializer=small, name=f"d{i}") for i in range(5)]
        return keras.Sequential([keras.Input((8,)), *hidden, layers.Softmax()])

    report = cnnx.export(build_model(), tmp_path / "m.onnx")
    assert "only the layer checks are conclusive" in " ".join(report.notes)
    other = cnnx.verify(tmp_path / "m.onnx", build_model())
    assert all(check.passed for check in other.checks)
    assert other.first_mismatch.layer == "d0"


def test_coverage_excludes_dead_layers(tmp_path):
    negative_bias = keras.initializers.Constant(-100)
    dense = layers.Dense(4, bias_initializer=negative_bias)
    model = keras.Sequential([keras.Input((4,)), dense, layers.ReLU(name="dead")])
    report = cnnx.export(model, tmp_path / "m.onnx")
    assert (report.coverage.layers, report.coverage.dead) == (2, ("dead",))
    assert "1 output only zeros" in report.verdict


@pytest.mark.parametrize(
    ("shape", "layer", "options"),
    [
        ((7,), layers.Dense, {"units": 4}),
        ((9, 3), layers.Conv1D, {"filters": 4, "kernel_size": 3}),
        ((9, 9, 3), layers.Conv2D, {"filters": 4, "kernel_size": 3, "padding": "same"}),
    ],
)
def test_checks_weights_of_inactive_channel(shape, layer, options, tmp_path):
    keras.utils.set_random_seed(0)
    first, second = layer(**options, activation="relu"), layer(**options, name="second")
    model = keras.Sequential([keras.Input(shape), first, second])
    first.bias.assign([0.1, 0.1, -100, 0.1])
    cnnx.export(model, tmp_path / "right.onnx")
    second.kernel.assign(second.kernel * np.array([[1], [1], [1.01], [1]], "float32"))

    report = cnnx.verify(tmp_path / "right.onnx", model, repro=tmp_path / "bug.onnx")
    assert report.first_mismatch.layer == "second"
    assert "channels were inactive" in " ".join(report.notes)
    (actual,) = cnnx.reference.run(
        tmp_path / "bug.onnx", dict(np.load(tmp_path / "bug.inputs.npz"))
    ).values()
    (expected,) = np.load(tmp_path / "bug.expected.npz").values()
    assert 1e-4 < abs(actual - expected).max() / abs(expected).max() < 0.1


@pytest.mark.parametrize("size", [1e-6, 4e-6, 1e-4, 0.1])
def test_product_before_small_bias_causes_no_false_positive(size, tmp_path):
    small = keras.initializers.RandomNormal(stddev=size, seed=0)
    dense = [layers.Dense(300, bias_initializer=small) for _ in range(3)]
    model = keras.Sequential([keras.Input((300,)), *dense])
    assert cnnx.export(model, tmp_path / "m.onnx", optimize=False).coverage.share == 1


def test_attributes_faulty_pass_to_optimization(tmp_path, monkeypatch):
    original = fold_affine.to_channel_vector
    monkeypatch.setattr(
        fold_affine, "to_channel_vector", lambda *a: None if (x := original(*a)) is None else 2 * x
    )
    with pytest.raises(cnnx.VerificationError) as exception_info:
        cnnx.export(ROOT / "models/digits.keras", tmp_path / "m.onnx", report=tmp_path / "r.html")
    mismatch = exception_info.value.report.first_mismatch
    assert (mismatch.stage, mismatch.layer) == ("optimisation", "conv2d")
    assert "optimis" not in str(exception_info.value) + (tmp_path / "r.html").read_text("utf-8")
    assert [path.name for path in tmp_path.iterdir()] == ["r.html"]


def test_loop_control_input_requires_data(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec((), name="size"), tf.TensorSpec((), name="by")])
    def decrement_size(size, by):
        return tf.while_loop(lambda x: x > -5, lambda x: [x - by], [size])[0]

    with pytest.raises(cnnx.CnnxError, match=r"size may prevent a loop from terminating.*`data`"):
        cnnx.export(decrement_size, tmp_path / "m.onnx")
    assert cnnx.export(
        decrement_size, tmp_path / "m.onnx", data=[np.float32([3]), np.float32([1])]
    ).passed


def test_series_approximation_causes_no_false_positive(tmp_path):
    signature = [tf.TensorSpec((None, 50))]
    source = tf.function(lambda x: tf.math.expm1(x) / x, input_signature=signature)
    assert cnnx.export(source, tmp_path / "m.onnx").coverage.share == 1


def test_intermediate_value_does_not_match_missing_layer(tmp_path):
    """The file has no transposed scores, but it has masked scores that resemble them."""
    source, _ = tensorflow_ops.CASES["ctc_greedy"]()
    assert cnnx.export(source, tmp_path / "m.onnx").passed


def test_input_of_final_relu_causes_no_false_positive(tmp_path):
    last = layers.Conv2D(4, 1, activation="relu", bias_initializer=keras.initializers.Constant(0.5))
    model = keras.Sequential([keras.Input((6, 5, 3)), last])
    assert cnnx.export(model, tmp_path / "m.onnx", nchw=True).passed


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_detects_fault_in_channel_zeroed_by_relu(tmp_path, library):
    keras_module = importlib.import_module(library)
    conv = keras_module.layers.Conv2D(4, 3, activation="relu", name="conv")
    model = keras_module.Sequential(
        [keras_module.Input((8, 8, 3)), conv, keras_module.layers.Flatten()]
    )
    conv.bias.assign([-50.0, 0, 0, 0])
    activation = conv.activation
    cnnx.export(model, tmp_path / "right.onnx")
    assert conv.activation is activation

    def scale_first_filter(kernel):
        kernel[0] *= 1.01
        return kernel

    paths = tmp_path / "right.onnx", tmp_path / "wrong.onnx"
    faulty_path = save_mutated_copy(*paths, "conv/Conv", scale_first_filter)
    assert cnnx.verify(faulty_path, model).first_mismatch.layer == "conv"


def test_determinant_tolerance_allows_cancellation_and_detects_fault(tmp_path):
    def build_source(factor):
        signature = [tf.TensorSpec((None, 3, 3))]
        return tf.function(lambda x: tf.linalg.det(factor * x), input_signature=signature)

    x = draw_normal(8, 3, 3)
    x[:, 2] = x[:, 0] + x[:, 1] + 0.01 * x[:, 2]
    assert cnnx.export(build_source(2), tmp_path / "m.onnx", data=x).passed
    assert not cnnx.verify(tmp_path / "m.onnx", build_source(2.001), draw_normal(8, 3, 3)).passed


def build_upsampling_layers():
    """After one axis is upsampled, the file's value equals every second pixel of the result."""
    inactive_bias = keras.initializers.Constant([-100, 0, 0, 0])
    first = layers.Conv3D(4, 1, activation="relu", bias_initializer=inactive_bias)
    return (4, 3, 2, 3), [first, layers.UpSampling3D((2, 1, 2)), layers.Conv3D(4, 2)]


def build_strided_layers():
    """The file computes rows 0 and 3, which resemble rows 0 and 2 in shape and value."""
    blur = layers.AveragePooling2D((20, 1), 1)
    return (23, 8, 16), [
        blur,
        layers.Conv2D(64, (1, 3), activation="relu"),
        layers.Conv2D(8, 1, (3, 1)),
    ]


@pytest.mark.parametrize("network", [build_upsampling_layers, build_strided_layers])
def test_false_strided_match_causes_no_false_positive(network, tmp_path):
    keras.utils.set_random_seed(0)
    shape, stack = network()
    assert cnnx.export(keras.Sequential([keras.Input(shape), *stack]), tmp_path / "m.onnx").passed


@pytest.mark.parametrize("channels", [20, 30])
def test_matches_layers_with_padded_channels(channels, tmp_path):
    stack = [layers.Conv2D(channels, 3, name="padded"), layers.MaxPooling2D(), layers.Conv2D(16, 1)]
    model, path = keras.Sequential([keras.Input((8, 8, 16)), *stack]), tmp_path / "m.onnx"
    cnnx.export(model, path)
    assert max(max(w.dims) for w in onnx.load(path).graph.initializer) > channels
    assert cnnx.verify(path, model).coverage.share == 1


@pytest.mark.parametrize("rounding", [0, 6e-8, 1e-4])
def test_single_class_softmax_allows_only_rounding_error(rounding, tmp_path):
    """Some TensorFlow kernels return 0.99999994 for a single class."""
    model = keras.Sequential([keras.Input((40, 3)), layers.Dense(1, activation="softmax")])
    path = tmp_path / "model.onnx"
    assert cnnx.export(model, path, optimize=False).passed
    proto = onnx.load(path)
    softmax = next(node for node in proto.graph.node if node.op_type == "Softmax")
    scale = onnx.numpy_helper.from_array(np.float32(1 - rounding), "scale")
    proto.graph.initializer.append(scale)
    proto.graph.node.append(onnx.helper.make_node("Mul", ["exact", "scale"], softmax.output))
    softmax.output[0] = "exact"
    onnx.save(proto, path)
    assert cnnx.verify(path, model).passed == (rounding < 1e-6)


@pytest.mark.parametrize("optimize", [False, True])
def test_output_that_feeds_later_layer_is_checked_individually(optimize, tmp_path):
    image = keras.Input((6, 6, 3))
    features = layers.Conv2D(4, 3)(image)
    scores = layers.Dense(4)(layers.GlobalAveragePooling2D()(layers.Conv2D(4, 3)(features)))
    model = keras.Model(image, [features, scores, layers.Dense(2)(scores)])
    assert cnnx.export(model, tmp_path / "m.onnx", optimize=optimize).coverage.share == 1


def test_nested_branches_do_not_deadlock_activation_capture(tmp_path):
    source, _ = tensorflow_ops.CASES["flips"]()
    assert cnnx.export(source, tmp_path / "m.onnx").passed
