"""Export models that draw random numbers, and verify them on fixed draws."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import cnnx
from cnnx.translate.handlers import random_sampling
from cnnx.verification import random_nodes
from tests.helpers import run_onnxruntime

SAMPLE_COUNT = 20_000
X = np.float32([[0.5, -1, 2, 0]])
LOGITS = np.float32([0, -np.inf, 0, -1])
GENERATOR = tf.random.Generator.from_seed(1)
SAMPLERS = {
    "two_normals": lambda x: tf.random.normal(tf.shape(x), x) - tf.random.normal(tf.shape(x)),
    "uniform_float64": lambda x: tf.random.uniform(tf.shape(x), -1, 3, tf.float64),
    "truncated_normal": lambda x: tf.random.truncated_normal(tf.shape(x), x, 2),
    "integers": lambda x: tf.random.uniform(tf.shape(x), -2, 3, tf.int32),
    "categorical": lambda x: tf.random.categorical(x + LOGITS, 3),
    "generator": lambda x: x + GENERATOR.normal(tf.shape(x)),
    "loop": lambda x: tf.while_loop(
        lambda i, _: i < 3, lambda i, y: (i + 1, y + tf.random.normal(tf.shape(x))), (0, x)
    )[1],
}


class Sampling(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.seed_generator = keras.random.SeedGenerator(7)

    def call(self, x):
        mean, log_variance = keras.ops.split(x, 2, -1)
        noise = keras.random.normal(keras.ops.shape(mean), seed=self.seed_generator)
        return mean + keras.ops.exp(log_variance / 2) * noise


def build_autoencoder():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), layers.Dense(6), Sampling(), layers.Dense(4)])


def trace_sampler(function, shape=(None, 4)):
    return tf.function(function, [tf.TensorSpec(shape)])


def assert_same_distribution(path, function):
    """Compare each column by the two-sample Kolmogorov-Smirnov test, at a level of 1e-13."""
    batch = X.repeat(SAMPLE_COUNT, 0)
    (actual,), expected = run_onnxruntime(path, batch), np.asarray(function(batch))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    for columns in zip(actual.T, expected.T, strict=True):
        thresholds = np.concatenate(columns) + 1e-4  # Equal outcomes differ by rounding.
        ranks = [np.searchsorted(np.sort(c), thresholds) for c in columns]
        assert np.abs(ranks[0] - ranks[1]).max() < 0.04 * SAMPLE_COUNT


@pytest.mark.parametrize("name", SAMPLERS)
def test_random_op_has_distribution_of_source(name, out):
    function = trace_sampler(SAMPLERS[name])
    report = cnnx.export(function, out)
    assert any("fixed draws" in note for note in report.notes)
    assert_same_distribution(out, function)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_monte_carlo_dropout_stays_active(library, out):
    x = library.Input((4,))
    dropped = library.layers.Dropout(0.25)(library.layers.Dense(8)(x), training=True)
    model = library.Model(x, library.layers.Dense(3)(dropped))
    cnnx.export(model, out)
    assert_same_distribution(out, model)


@pytest.mark.parametrize("kind", ["keras", "saved_model"])
def test_seed_generator_draws_anew_and_verifies_later(kind, tmp_path, out):
    source = model = build_autoencoder()
    if kind == "saved_model":
        model.export(source := tmp_path / "model", verbose=False)
    seed_state = model.layers[1].seed_generator.state.numpy()
    cnnx.export(source, out)
    assert cnnx.verify(out, source).passed
    assert cnnx.verify(out).passed
    np.testing.assert_array_equal(model.layers[1].seed_generator.state.numpy(), seed_state)
    assert len(cnnx.Session(out).inputs) == 1
    assert_same_distribution(out, model)


def test_seed_generator_is_no_state_of_stateful_model(out):
    x = keras.Input(batch_shape=(2, 3, 4))
    cnnx.export(keras.Model(x, Sampling()(layers.GRU(4, stateful=True)(x))), out)
    assert list(cnnx.Session(out).get_initial_state()) == ["state_0"]


@pytest.mark.parametrize("opset", [13, 18])
def test_static_shape_is_not_folded(opset, out):
    generator = keras.random.SeedGenerator(1)
    function = trace_sampler(lambda x: x + keras.random.uniform((1, 4), seed=generator), (1, 4))
    cnnx.export(function, out, opset=opset)
    session = cnnx.Session(out)
    first, second = (session.run({"x": X})["output"] for _ in range(2))
    assert (first != second).all()


def test_rejects_seed_variable_that_never_changes(out):
    seed = tf.Variable([1, 2])
    function = trace_sampler(lambda x: x + tf.random.stateless_normal(tf.shape(x), seed))
    with pytest.raises(cnnx.VerificationError, match="the source's seed never changes"):
        cnnx.export(function, out)


def test_detects_wrong_transformation_of_draws(out, monkeypatch):
    monkeypatch.setattr(random_sampling, "_ERFINV_COEFFICIENTS", [1.5014, 0.2466])
    with pytest.raises(cnnx.VerificationError):
        cnnx.export(trace_sampler(SAMPLERS["truncated_normal"]), out)


@pytest.mark.parametrize("defect", ["scale", "distribution", "shared_draws"])
def test_detects_corrupt_random_node(defect, out):
    cnnx.export(function := trace_sampler(SAMPLERS["two_normals"]), out)
    model = onnx.load(out)
    first, second = (node for node in model.graph.node if node.op_type == "RandomNormalLike")
    if defect == "scale":
        second.attribute.append(onnx.helper.make_attribute("scale", 1.001))
    elif defect == "distribution":
        second.op_type = "RandomUniformLike"
    else:
        second.CopyFrom(onnx.helper.make_node("Identity", first.output, second.output))
    onnx.save(model, out)
    assert not cnnx.verify(out, function).passed


def test_detects_runtime_with_wrong_distribution(out, monkeypatch):
    monkeypatch.setattr(random_nodes, "_build_sampler", build_scaled_sampler)
    with pytest.raises(cnnx.VerificationError, match="has a distribution function that is off"):
        cnnx.export(trace_sampler(SAMPLERS["two_normals"]), out)


def build_scaled_sampler(model, node, build=random_nodes._build_sampler):
    proto = onnx.load_from_string(build(model, node))
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("scale", 1.1))
    return proto.SerializeToString()


def test_optimizes_and_runs_random_file(tmp_path, out):
    cnnx.export(build_autoencoder(), out, optimize=False)
    assert cnnx.optimize(out, tmp_path / "optimized.onnx").passed
    with pytest.raises(cnnx.CnnxError, match="draws random numbers"):
        cnnx.quantize(out, tmp_path / "quantized.onnx", data=X)
    for provider in ("cpu", "reference"):
        (results,) = cnnx.Stream(out, X.repeat(3, 0), provider=provider)
        assert results.samples == [0, 1, 2]
        assert len(np.unique(*results.outputs.values(), axis=0)) == 3
