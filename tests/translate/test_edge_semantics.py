"""Check that exports match TensorFlow on inputs for which onnxruntime's kernels differ from it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import cnnx
from tests.helpers import count_file_ops, run_onnxruntime

NAN = np.nan


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)


def build_model(shape, *model_layers, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *model_layers])


def build_function(function, *shapes, dtype="float32"):
    specs = [tf.TensorSpec(shape, dtype, name=f"x{index}") for index, shape in enumerate(shapes)]
    return tf.function(function, input_signature=specs, autograph=False)


def assert_file_matches(expected_outputs, *arrays, path="model.onnx"):
    pairs = zip(run_onnxruntime(path, *arrays), tf.nest.flatten(expected_outputs), strict=True)
    for actual, expected in pairs:
        if (expected := np.asarray(expected)).dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def assert_export_matches(source, *arrays, **options):
    cnnx.export(source, "model.onnx", **options)
    is_keras = isinstance(source, keras.Model) and len(arrays) > 1
    assert_file_matches(source(list(arrays)) if is_keras else source(*arrays), *arrays)


def create_sequences_with_nan():
    sequences = np.random.default_rng(0).normal(size=(3, 6, 4)).astype("float32")
    sequences[0, 2, 1], sequences[1, 3, 0] = NAN, np.inf
    return sequences


FUNCTIONS = {
    "reversed_slice": (lambda x: x[:, -5::-1], np.ones((1, 3), "float32")),
    "log_sigmoid": (lambda x: tf.math.log(tf.sigmoid(x)), np.float32([[-17, -21, -50]])),
    "normalized_sigmoids": (
        lambda x: tf.sigmoid(x) / tf.reduce_sum(tf.sigmoid(x), 1, True),
        np.float32([[-20, -21, -50]]),
    ),
    "log_softmax": (lambda x: tf.math.log(tf.nn.softmax(x)), np.float32([[-100, 100]])),
    "int64_sum": (lambda x: tf.reduce_sum(x, 1), np.int64([[2**53, 1]])),
    "int64_product": (lambda x: tf.reduce_prod(x, 1), np.int64([[2**27 + 1, 2**27 + 1]])),
    "maximum_with_nan": (lambda x: tf.reduce_max(x, 1), np.float32([[1, NAN, 3, 2]])),
    "empty_mean": (lambda x: tf.reduce_mean(tf.boolean_mask(x, x > 0)), -np.ones((1, 8), "f")),
}


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"opset": 13}], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_on_boundary_input(name, options):
    function, x = FUNCTIONS[name]
    assert_export_matches(build_function(function, (None, None), dtype=x.dtype), x, **options)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_guard_survives_verification_on_boundary_input_and_optimize(name):
    function, x = FUNCTIONS[name]
    source = build_function(function, (None, None), dtype=x.dtype)
    cnnx.export(source, "model.onnx", data=x)
    cnnx.optimize("model.onnx", "optimized.onnx")
    assert_file_matches(source(x), x, path="optimized.onnx")


def test_broadcasts_dynamic_axis_of_size_one():
    def compute_weighted_mean(weights, values):
        total_weights = tf.reduce_sum(tf.broadcast_to(weights, tf.shape(values)), 0)
        return tf.reduce_sum(weights * values, 0) / total_weights

    source = build_function(compute_weighted_mean, (None, 4), (None, 4))
    assert_export_matches(source, np.ones((1, 4), "float32"), np.ones((7, 4), "float32"))


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_center_crop_matches_on_smaller_image(data_format):
    order = (0, 1, 2, 3) if data_format == "channels_last" else (0, 3, 1, 2)
    shape = [(None, None, None, 3)[axis] for axis in order[1:]]
    model = build_model(shape, layers.CenterCrop(24, 24, data_format))
    cnnx.export(model, "model.onnx")
    for size in ((20, 30), (30, 20), (1, 1), (24, 24), (25, 31)):
        images = np.random.default_rng(0).random((2, *size, 3), "float32").transpose(order)
        assert_file_matches(model(images), images)


@pytest.mark.parametrize("source_format", ["keras", "saved_model"])
def test_log_of_saturated_softmax_is_verified_on_data(source_format):
    model = build_model((2,), layers.Softmax(), layers.Lambda(keras.ops.log))
    model.export("saved_model", verbose=False)
    logits = np.float32([[-100, 100], [0, 1]])
    cnnx.export(model if source_format == "keras" else source_format, "model.onnx", data=logits)
    assert_file_matches(model.predict(logits, verbose=0), logits)


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: layers.LSTM(5),
        lambda: layers.GRU(5, return_sequences=True),
        lambda: layers.LSTM(5, return_sequences=True, return_state=True, go_backwards=True),
        lambda: layers.Bidirectional(layers.GRU(5, return_sequences=True, return_state=True)),
        lambda: layers.SimpleRNN(5, activation="hard_sigmoid", return_sequences=True),
        lambda: keras.Sequential([layers.LSTM(5, return_sequences=True), layers.GRU(3)]),
        lambda: keras.Sequential([layers.GRU(n, return_sequences=True) for n in (5, 4, 3)]),
        lambda: keras.Sequential(
            [layers.Bidirectional(layers.GRU(n, return_sequences=True)) for n in (5, 4)]
        ),
        layers.GlobalMaxPooling1D,
    ],
)
def test_layer_propagates_nan(create_layer):
    model = keras.Model(x := keras.Input((6, 4)), create_layer()(x))
    sequences = create_sequences_with_nan()
    assert_export_matches(model, sequences)
    assert all(np.isnan(y).any() for y in run_onnxruntime("model.onnx", sequences))


def test_masked_nan_is_not_propagated():
    inputs = keras.Input((6, 4)), keras.Input((6,), dtype="bool")
    model = keras.Model(inputs, layers.LSTM(5, return_sequences=True)(inputs[0], mask=inputs[1]))
    sequences = create_sequences_with_nan()[[0, 0]]
    assert_export_matches(model, sequences, np.arange(6) != [[2], [4]])


def test_nan_in_initial_state_is_propagated():
    inputs = keras.Input((6, 4)), keras.Input((5,))
    model = keras.Model(inputs, layers.GRU(5)(inputs[0], initial_state=inputs[1]))
    states = np.float32([[0, NAN, 0, 0, 0], [1] * 5])
    assert_export_matches(model, np.ones((2, 6, 4), "float32"), states)


def test_recurrent_layer_accepts_empty_selection():
    select = layers.Lambda(lambda x: tf.boolean_mask(x, x[:, 0, 0] > -0.9), output_shape=(6, 4))
    model = build_model((6, 4), select, layers.Bidirectional(layers.LSTM(5)))
    cnnx.export(model, "model.onnx", data=np.ones((2, 6, 4), "float32"))
    assert run_onnxruntime("model.onnx", -np.ones((2, 6, 4), "float32"))[0].shape == (0, 10)


@pytest.mark.parametrize(
    ("create_model", "expected_ops"),
    [
        (lambda: build_model((4,), layers.Dense(3, "sigmoid")), {"MatMul", "Sigmoid"}),
        (
            lambda: build_model((4,), layers.Dense(3, "sigmoid"), layers.Dense(3, "softmax")),
            {"MatMul", "Sigmoid", "Softmax"},
        ),
        (
            lambda: build_model(
                (6,), layers.Embedding(9, 4), layers.GlobalMaxPooling1D(), dtype="int32"
            ),
            {"Less", "Add", "Where", "Gather", "ReduceMax"},
        ),
    ],
)
def test_omits_unnecessary_guards(create_model, expected_ops):
    cnnx.export(create_model(), "model.onnx")
    assert set(count_file_ops("model.onnx")) == expected_ops


def test_exports_concrete_function_with_three_arguments():
    function = build_function(lambda a, b, c: a * b - c, (2,), (2,), (2,)).get_concrete_function()
    assert_export_matches(function, *np.float32([[1, 2], [3, 4], [5, 6]]))
