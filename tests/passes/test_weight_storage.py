"""A weight is stored once, and in no wider a dtype than the source stores it in."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import cnnx
from tests.helpers import count_file_ops, run_onnxruntime
from tests.tensorflow_helpers import (
    assert_export_matches,
    build_function,
    count_runtime_ops,
    draw_normal,
    list_weights,
)


@pytest.fixture(autouse=True)
def set_seed():
    keras.utils.set_random_seed(0)


def create_batch_norm():
    initializer = keras.initializers.RandomUniform(0.5, 2)
    return layers.BatchNormalization(gamma_initializer=initializer, beta_initializer="normal")


def count_weight_bytes(path):
    return sum(np.dtype(dtype).itemsize * size for dtype, size in list_weights(path, 1))


class TestSharedWeights:
    def test_shared_weights_are_stored_once(self, out):
        head = layers.Conv2D(128, 3, padding="same")
        levels = [keras.Input((size, size, 128)) for size in (2, 4, 6, 8, 10)]
        model = keras.Model(levels, [head(level) for level in levels])
        cnnx.export(model, out)
        assert out.stat().st_size < 1.2 * 4 * model.count_params()

    def test_each_use_has_its_own_batch_norm(self, out):
        head = layers.Conv2D(32, 3, padding="same")
        levels = [keras.Input((size, size, 32)) for size in (2, 4, 6)]
        cnnx.export(keras.Model(levels, [create_batch_norm()(head(x)) for x in levels]), out)
        assert list_weights(out) == [("float32", 32 * 32 * 9)]
        assert not {"BatchNormalization", "Mul"} & count_runtime_ops(out).keys()

    @pytest.mark.parametrize("mode", [None, "int8"])
    def test_tied_embedding(self, out, mode):
        embedding, tokens = layers.ReversibleEmbedding(50, 24), keras.Input((5,), dtype="int32")
        model = keras.Model(tokens, embedding(keras.ops.tanh(embedding(tokens)), reverse=True))
        if mode:
            model.quantize(mode)
        assert_export_matches(model, out, np.arange(10, dtype="int32").reshape(2, 5))
        assert list_weights(out) == [(mode or "float32", 1200)]

    def test_weight_inside_and_outside_a_loop(self, out):
        weights = tf.Variable(draw_normal(20, 20, scale=0.2))

        def apply_layers(x):
            loop = tf.while_loop(
                lambda *_: True, lambda y: [tf.tanh(y @ weights)], [x], maximum_iterations=3
            )
            return tf.matmul(loop[0], weights, transpose_b=True) * draw_normal(20)

        assert_export_matches(build_function(apply_layers, (None, 20)), out, draw_normal(2, 20))
        assert list_weights(out) == [("float32", 400)]
        assert out.stat().st_size < 2 * 1600 + 1500

    def test_permuted_elements_are_not_a_shared_weight(self, out):
        weights = draw_normal(20, 20)
        function = build_function(lambda x: x @ weights + x @ weights[::-1], (None, 20))
        assert_export_matches(function, out, draw_normal(2, 20))
        assert list_weights(out) == [("float32", 400)] * 2


class TestKerasQuantization:
    def test_keras_int8_weights_stay_int8(self, out):
        dense_layers = [layers.Dense(512, activation="relu"), layers.Dense(512)]
        model = keras.Sequential([keras.Input((256,)), *dense_layers])
        model.quantize("int8")
        cnnx.export(model, out)
        assert out.stat().st_size < 1.2 * model.count_params()
        kernels = count_runtime_ops(out)
        assert kernels["MatMulInteger"] + kernels["MatMulIntegerToFloat"] == 2

    @pytest.mark.filterwarnings("ignore:.*do not support quantization")
    @pytest.mark.parametrize(("mode", "byte_count"), [("int8", 1), ("int4", 0.5), ("float8", 1)])
    def test_dense_einsum_and_embedding(self, out, mode, byte_count):
        einsum = layers.EinsumDense("abc,cde->abde", (None, 4, 32), bias_axes="de")
        tokens = keras.Input((3,), dtype="int32")
        model = keras.Model(tokens, layers.Dense(256)(einsum(layers.Embedding(20, 256)(tokens))))
        model.quantize(mode)
        assert_export_matches(model, out, np.int32([[0, 7, 19]]))
        embedding_bytes = 20 * 256 * (4 if mode == "float8" else byte_count)
        assert (
            count_weight_bytes(out) < embedding_bytes + (256 * 128 + 32 * 256) * byte_count + 8192
        )


def decode_weight(dtype, *shape, is_per_channel=False):
    """Return the ops that a TFLite or TensorFlow.js file has for a quantized weight."""
    weight = draw_normal(*shape, scale=np.prod(shape[:-1]) ** -0.5)
    if "float" in dtype:
        return tf.cast(tf.constant(weight.astype(tf.as_dtype(dtype).as_numpy_dtype)), "float32")
    limits = np.iinfo(dtype)
    axes = tuple(range(len(shape) - is_per_channel))
    scale = np.ptp(weight, axes) / (limits.max - limits.min)
    stored = np.rint((weight - weight.min(axes)) / scale + limits.min).astype(dtype)
    return tf.cast(tf.constant(stored), "float32") * scale + (weight.min(axes) - limits.min * scale)


def apply_network(x, decode):
    x = tf.nn.relu(tf.nn.conv2d(x / 3, decode(3, 3, 3, 30), 2, "SAME") * draw_normal(30))
    x = tf.nn.max_pool2d(x, 2, 2, "VALID")
    x = tf.nn.depthwise_conv2d(x, decode(3, 3, 30, 1), [1] * 4, "SAME") + draw_normal(30)
    x = tf.nn.relu(x @ decode(30, 32)) + decode(10, 10, 32)
    left, right = tf.split(tf.nn.relu(tf.nn.conv2d(x, decode(3, 3, 32, 32), 2, "SAME")), 2, -1)
    x = tf.nn.conv2d_transpose(left * right, decode(2, 2, 8, 16), [1, 10, 10, 8], 2)
    return tf.reshape(x, [-1, 800]) @ decode(800, 6) + draw_normal(6)


class TestNarrowConstants:
    @pytest.mark.parametrize(
        ("dtype", "is_per_channel"),
        [
            ("uint8", False),
            ("int8", True),
            ("uint16", False),
            ("float16", False),
            ("bfloat16", False),
        ],
    )
    def test_weights_stay_narrow_and_fold_at_load(self, out, dtype, is_per_channel):
        def decode(*shape):
            return decode_weight(dtype, *shape, is_per_channel=is_per_channel)

        x = draw_normal(1, 40, 40, 3)
        function = build_function(lambda x: apply_network(x, decode), x.shape)
        assert_export_matches(function, out, x, atol=1e-4)
        assert {name for name, size in list_weights(out) if size != 800} == {dtype}
        kernels = count_runtime_ops(out)
        assert "Cast" not in kernels
        if not is_per_channel:  # The same rewrites apply as to float32 weights.
            decode_eagerly = tf.init_scope()(lambda *shape: decode(*shape).numpy())
            cnnx.export(build_function(lambda x: apply_network(x, decode_eagerly), x.shape), out)
            assert kernels == count_runtime_ops(out)

    def test_transposes_are_applied_to_the_stored_array(self, out):
        def apply_conv(x):
            kernel = decode_weight("int8", 3, 3, 8, 16, is_per_channel=True)
            return tf.reduce_mean(tf.nn.conv2d(x, kernel, 1, "SAME"), [1, 2])

        cnnx.export(build_function(apply_conv, (1, 4, 4, 8)), out)
        assert count_file_ops(out)["Transpose"] == 1  # That of the input.

    def test_optimize_keeps_the_weights_narrow(self, out, tmp_path):
        cnnx.export(build_function(lambda x: x @ decode_weight("uint8", 20, 30), (2, 20)), out)
        cnnx.optimize(out, tmp_path / "optimized.onnx")
        assert list_weights(tmp_path / "optimized.onnx") == [("uint8", 600)]

    def test_quantize_reads_narrow_weights(self, out, tmp_path):
        def apply_conv(x):
            return tf.nn.conv2d(x, decode_weight("float16", 3, 3, 8, 16), 1, "SAME")

        cnnx.export(build_function(apply_conv, (None, 4, 4, 8)), out)
        path, samples = tmp_path / "int8.onnx", draw_normal(64, 4, 4, 8)
        cnnx.quantize(out, path, samples, max_drop=100, allow_slower=True)
        assert list_weights(path) == [("int8", 1152)]

    def test_float16_variables(self, out):
        model_layers = [layers.Dense(32, dtype="float16"), layers.LSTM(16, dtype="float16")]
        cnnx.export(keras.Sequential([keras.Input((3, 16)), *model_layers]), out)
        assert {dtype for dtype, _ in list_weights(out)} == {"float16"}


@pytest.mark.parametrize("mode", ["MIN_FIRST", "MIN_COMBINED", "SCALED"])
def test_frozen_graph_with_dequantize(out, tmp_path, mode):
    graph, rng, weights = tf.Graph(), np.random.default_rng(0), []
    variants = [
        (tf.quint8, -1.0, 1.0, None),
        (tf.qint8, -0.7, 0.4, None),
        (tf.quint16, 0.1, 2.0, None),
    ]
    if mode != "MIN_FIRST":  # TensorFlow has no such kernel.
        variants.append((tf.qint8, -rng.random(20), rng.random(20), 0))
    with graph.as_default():
        x = tf.compat.v1.placeholder("float32", (None, 20), "x")
        for dtype, low, high, axis in variants:
            limits = np.iinfo(dtype.name[1:])
            stored = rng.integers(limits.min, limits.max, (20, 16), limits.dtype)
            constant = tf.constant(stored, dtype)
            weights.append(
                tf.quantization.dequantize(
                    constant, low, high, mode, axis=axis, narrow_range=axis == 0
                )
            )
        y = tf.concat([x @ weight for weight in weights], 1, name="y")
    (path := tmp_path / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    cnnx.export(path, out)
    inputs = np.eye(20, dtype="float32")
    with tf.compat.v1.Session(graph=graph) as session:
        expected = session.run(y, {x: inputs})
    np.testing.assert_allclose(run_onnxruntime(out, inputs)[0], expected, atol=1e-6)
    assert list_weights(out) == sorted((variant[0].name[1:], 320) for variant in variants)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_cast_to_float8_rounds_as_tensorflow(out, dtype):
    function = build_function(lambda x: tf.cast(tf.cast(x, dtype), "float32"), (None,))
    x = np.ldexp(np.arange(-64, 64, dtype="float32")[:, None], np.arange(-24, 12)).ravel()
    assert_export_matches(function, out, x, atol=0)
