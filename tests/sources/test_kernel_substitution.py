"""Models whose TensorFlow CPU kernels are faulty must export, and be checked layer by layer."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import cnnx
from cnnx.sources import kernel_substitution, load_source
from tests.helpers import run_cli_subprocess

SEGMENT_IDS = np.zeros(512, np.int32)


def build_model(shape, *stack):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), *stack])


def build_pooling_model(policy="mixed_bfloat16", pool_size=16):
    convolution = layers.Conv2D(8, 3, padding="same", activation="relu", dtype=policy)
    pool = layers.AveragePooling2D(pool_size, dtype=policy, name="pool")
    return build_model((64, 64, 3), convolution, pool)


def build_strided_model():
    return build_model(
        (27, 27, 27, 2),
        layers.Conv3D(2, 1, strides=3, padding="same"),
        layers.MaxPooling3D(1, strides=3, padding="same"),
        layers.AveragePooling3D(1, strides=3, padding="same"),
    )


def convert_model(model, model_format, directory):
    if model_format == "keras":
        return model
    if model_format == "keras_file":
        model.save(directory / "m.keras")
        return directory / "m.keras"
    if model_format == "saved_model":
        model.export(directory / "saved", verbose=False)
        return directory / "saved"
    signature = [tf.TensorSpec(model.input_shape)]
    function = tf.function(lambda x: tf.cast(model(x), tf.float32), input_signature=signature)
    if model_format == "function":
        return function
    frozen = convert_variables_to_constants_v2(function.get_concrete_function())
    (directory / "m.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    return directory / "m.pb"


def run_function(function, *arrays):
    signature = [tf.TensorSpec(array.shape) for array in arrays]
    source = load_source(tf.function(function, input_signature=signature, autograph=False))
    feeds = {spec.name: array for spec, array in zip(source.inputs, arrays, strict=True)}
    return next(iter(source.run(feeds).values()))


def get_kernel_notes(report):
    return [note for note in report.notes if "TensorFlow's own kernel" in note]


@pytest.mark.parametrize(("policy", "pool_size"), [("mixed_float16", 2), ("mixed_bfloat16", 16)])
def test_average_pool_in_16_bits(policy, pool_size, out):
    report = cnnx.export(build_pooling_model(policy, pool_size), out)
    (note,) = get_kernel_notes(report)
    assert "AvgPool accumulates in 16 bits" in note
    assert report.coverage.share == 1


@pytest.mark.parametrize("model_format", ["keras_file", "function", "saved_model", "frozen"])
def test_16_bit_pool_exports_from_every_format(model_format, tmp_path, out):
    report = cnnx.export(convert_model(build_pooling_model(), model_format, tmp_path), out)
    assert len(get_kernel_notes(report)) == 1


@pytest.mark.parametrize("model_format", ["keras", "function", "saved_model", "frozen"])
def test_strided_3d_windows_export_from_every_format(model_format, tmp_path, out, monkeypatch):
    monkeypatch.setattr(kernel_substitution, "_has_window_offset", lambda dtype: True)
    report = cnnx.export(convert_model(build_strided_model(), model_format, tmp_path), out)
    (note,) = get_kernel_notes(report)
    assert "AvgPool3D, Conv3D, MaxPool3D offsets the windows" in note
    assert not report.doubt


def test_strided_3d_windows_export_without_onednn(tmp_path, monkeypatch):
    build_strided_model().save(tmp_path / "m.keras")
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    result = run_cli_subprocess("export", "m.keras", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "explicit padding" in result.stdout


def test_correct_kernels_are_not_substituted(out):
    model = build_model((9, 9, 9, 1), layers.Conv3D(2, 3, strides=3, padding="same"))
    assert not get_kernel_notes(cnnx.export(model, out))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k, s: tf.nn.max_pool3d(x, k, s, "SAME"),
        lambda x, k, s: tf.nn.avg_pool3d(x, k, s, "SAME"),
        lambda x, k, s: tf.nn.conv3d(x, tf.ones([*k[1:4], 2, 3]), s, "SAME"),
    ],
)
def test_explicit_padding_matches_xla(function, monkeypatch):
    monkeypatch.setattr(kernel_substitution, "_has_window_offset", lambda dtype: True)
    x = np.random.default_rng(0).normal(-3, 1, (2, 5, 6, 7, 2)).astype(np.float32)
    window = [1, 2, 3, 4, 1], [1, 5, 2, 1, 1]  # Only the first axis has gaps and no padding.
    expected = tf.function(function, jit_compile=True, autograph=False)(x, *window)
    np.testing.assert_allclose(run_function(lambda x: function(x, *window), x), expected, 1e-5)


def test_volume_patches_start_at_the_first_element():
    x = np.arange(6, dtype=np.float32).reshape(1, 6, 1, 1, 1)
    window = [1] * 5, [1, 3, 1, 1, 1]
    actual = run_function(lambda x: tf.extract_volume_patches(x, *window, "SAME"), x)
    assert actual.ravel().tolist() == [0, 3]


def reshape_to_image(x):
    return tf.reshape(x, [1, 16, 16, 16])


def reshape_to_volume(x):
    return tf.reshape(x, [1, 8, 8, 8, 8])


ACCUMULATIONS = {
    "pool_1d": lambda x: tf.nn.avg_pool1d(x[None], 256, 256, "VALID"),
    "pool_3d": lambda x: tf.nn.avg_pool3d(reshape_to_volume(x), 8, 8, "VALID"),
    "mean": lambda x: tf.reduce_mean(x, 0),
    "sum": lambda x: tf.reduce_sum(x, 0),
    "product": lambda x: tf.reduce_prod(x, 0),
    "cumsum": lambda x: tf.cumsum(x, 0),
    "cumprod": lambda x: tf.math.cumprod(x, 0),
    "softmax": lambda x: tf.nn.softmax(x * 16),
    "log_softmax": lambda x: tf.nn.log_softmax(x * 16),
    "add_n": lambda x: tf.add_n(tf.split(x, 64)),
    "einsum": lambda x: tf.einsum("ij->j", x),
    "lrn": lambda x: tf.nn.lrn(tf.reshape(x, [1, 4, 4, 256]), 50),
    "segment_mean": lambda x: tf.math.segment_mean(x, SEGMENT_IDS),
    "segment_sum": lambda x: tf.math.unsorted_segment_sum(x, SEGMENT_IDS, 1),
    "scatter": lambda x: tf.scatter_nd(SEGMENT_IDS[:, None], x, [1, 8]),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(
        reshape_to_image(x), tf.reshape(x, [16, 16, 16, 1]), [1] * 4, "SAME"
    ),
    "transposed": lambda x: tf.nn.conv2d_transpose(
        reshape_to_image(x), tf.reshape(x, [16, 16, 1, 16]), [1, 16, 16, 1], 1, "SAME"
    ),
    "branch": lambda x: tf.cond(x[0, 0] > 0, lambda: tf.cumsum(x, 0), lambda: x),
}


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
@pytest.mark.parametrize("name", ACCUMULATIONS)
def test_16_bit_accumulation_is_rounded_once(name, dtype):
    function = ACCUMULATIONS[name]
    x = np.random.default_rng(0).uniform(0.9, 1.1, (512, 8)).astype(dtype.as_numpy_dtype)
    x = x.astype(np.float32)
    actual = run_function(lambda x: tf.cast(function(tf.cast(x, dtype)), tf.float32), x)
    unit_roundoff = 2**-11 if dtype == tf.float16 else 2**-8
    np.testing.assert_allclose(actual, function(tf.constant(x)), 1.01 * unit_roundoff)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_convolutions_and_softmax_in_16_bits(policy, out):
    model = build_model(
        (32, 32, 4),
        layers.DepthwiseConv2D(13, dtype=policy),
        layers.Conv2DTranspose(32, 7, 2, dtype=policy),
        layers.Rescaling(64, dtype=policy),
        layers.Softmax(dtype=policy),
    )
    (note,) = get_kernel_notes(cnnx.export(model, out))
    assert "Conv2DBackpropInput, DepthwiseConv2dNative, Softmax accumulates" in note


def test_log_of_softmax_does_not_underflow():
    def compute_log_probabilities(x):
        return tf.cast(tf.math.log(tf.nn.softmax(tf.cast(x, tf.float16))), tf.float32)

    actual = run_function(compute_log_probabilities, np.float32([[0, -50]]))
    assert actual.tolist() == [[0, -50]]


def test_layer_that_branches_on_a_tensor_is_captured(out):
    class Branch(layers.Layer):
        def call(self, x):
            if tf.reduce_max(x) > 0:
                return x * 2
            return x

        def compute_output_shape(self, input_shape):
            return input_shape

    pool = layers.AveragePooling1D(32, dtype="mixed_bfloat16")
    report = cnnx.export(build_model((64, 2), Branch(), pool, layers.GRU(3), layers.Dense(2)), out)
    assert report.coverage.share == 1


def test_substitution_does_not_affect_other_threads_or_later_calls():
    model = build_pooling_model()
    x = np.random.default_rng(0).random((1, 64, 64, 3), np.float32)
    original = model(x).numpy()

    def run_source():
        source = load_source(model)
        activations = source.capture_activations({source.inputs[0].name: x})[1]
        return next(item.array for item in activations if item.layer == "pool")

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(run_source) for _ in range(2)]
        np.testing.assert_array_equal(model(x), original)
    expected = tf.nn.avg_pool2d(tf.cast(model.layers[0](x), tf.float32), 16, 16, "VALID")
    for future in futures:
        np.testing.assert_allclose(future.result(), expected, 2**-8)
    np.testing.assert_array_equal(model(x), original)
