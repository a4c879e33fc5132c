"""Valid models with nearly equal tensors, verified by their record and by a search."""

import json

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers, ops

import cnnx
from cnnx.metadata_keys import ORIGINS_KEY
from cnnx.verification.layerwise import checker, verdict
from tests.verification.model_builders import draw_normal, save_mutated_copy, save_text_graph


def build_concat_conv_batch_norm():
    image = keras.Input((16, 16, 16))
    first = layers.Conv2D(16, 1, activation="relu")(image)
    small_initializer = keras.initializers.RandomNormal(0, 0.03)
    second = layers.Conv2D(16, 1, activation="relu", kernel_initializer=small_initializer)(image)
    x = layers.Conv2D(8, 1, use_bias=False)(layers.Concatenate()([first, second]))
    x = layers.Conv2D(16, 1)(layers.ReLU()(layers.BatchNormalization()(x)))
    return keras.Model(image, layers.GroupNormalization(2, epsilon=1e-5)(x))


def build_input_batch_norm():
    image = keras.Input((48, 48, 3))
    x = layers.ZeroPadding2D(3)(layers.BatchNormalization(epsilon=2e-5, scale=False)(image))
    x = layers.ReLU()(layers.Conv2D(16, 7, strides=2, use_bias=False)(x))
    for _ in range(3):
        x = layers.Conv2D(16, 1, activation="relu")(x)
    return keras.Model(image, layers.GroupNormalization(2, epsilon=1e-9)(x))


def build_split_concat():
    image = keras.Input((16, 16, 16))
    scaled = image * np.float32([1] * 2 + [0.1] * 14)
    first, second = ops.split(
        layers.DepthwiseConv2D(1, depthwise_initializer="ones")(scaled), [2], -1
    )
    x = ops.concatenate([first, layers.DepthwiseConv2D(5, padding="same")(second)], -1)
    return keras.Model(image, layers.Conv2D(16, 1)(x))


class BiasedAttention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.query, self.projection = layers.Dense(16), layers.Dense(16)
        self.dropout = layers.Dropout(0.1)

    def build(self, x_shape):
        self.position_bias = self.add_weight((1, 16, 16), "random_normal")

    def call(self, x, padding):
        mask = ops.cast(padding[:, None], "float32") * np.tri(16, dtype="float32")
        bias = self.position_bias + (1 - mask) * -1e9
        weights = ops.softmax(ops.einsum("bqd,bkd->bqk", self.query(x), x) + bias)
        return self.projection(self.dropout(weights) @ x), bias


def build_biased_attention():
    x, padding = keras.Input((16, 16)), keras.Input((16,), dtype="int32")
    return keras.Model([x, padding], BiasedAttention()(x, padding)[0])


def build_conv_batch_norm_swish():
    x = image = keras.Input((32, 32, 3))
    for _ in range(5):
        x = layers.BatchNormalization(momentum=0.0)(layers.Conv2D(16, 3, use_bias=False)(x))
        x = layers.Activation("swish")(x)
    model = keras.Model(image, x)
    model(np.random.default_rng(0).uniform(-1, 1, (8, 32, 32, 3)), training=True)
    return model


def build_log_of_power():
    """The power equals its sum with the epsilon, within the rounding error of the largest."""
    scales = np.logspace(-6, 1, 64, dtype="float32")
    signature = [tf.TensorSpec((None, 64))]
    return tf.function(
        lambda x: tf.math.log(tf.square(x * scales) + 1e-10), input_signature=signature
    )


def build_sliced_sequence():
    """The file computes only steps 5, 8 and 11, and the steps that they read."""
    x = signal = keras.Input((64, 8))
    for _ in range(3):
        x = layers.Conv1D(8, 2, dilation_rate=3, padding="causal", activation="relu")(x)
    return keras.Model(signal, x[:, 5:12:3])


def build_padded_strided_network():
    stack = [
        layers.Conv2D(30, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(16, 3),
        layers.Conv2D(8, 1, 2),
    ]
    return keras.Sequential([keras.Input((20, 20, 16)), *stack])


BUILDERS = [
    build_concat_conv_batch_norm,
    build_input_batch_norm,
    build_split_concat,
    build_biased_attention,
    build_conv_batch_norm_swish,
    build_log_of_power,
]


def save_with_record(path, edit_record):
    model = onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    metadata[ORIGINS_KEY] = edit_record(metadata[ORIGINS_KEY])
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)


@pytest.mark.parametrize("build", [*BUILDERS, build_sliced_sequence, build_padded_strided_network])
def test_own_file_needs_no_search_or_correction(build, tmp_path, monkeypatch):
    monkeypatch.setattr(checker, "search_alignment", None)
    monkeypatch.setattr(verdict, "_iterate_corrections", None)
    keras.utils.set_random_seed(0)
    source = build()
    assert cnnx.export(source, tmp_path / "m.onnx").passed
    coverage = cnnx.verify(tmp_path / "m.onnx", source).coverage
    assert coverage.share == 1 or build is build_biased_attention


@pytest.mark.parametrize("build", BUILDERS)
def test_false_guess_does_not_fail_valid_file(build, tmp_path):
    keras.utils.set_random_seed(0)
    cnnx.export(source := build(), path := tmp_path / "m.onnx")
    save_with_record(path, lambda _: "")
    report = cnnx.verify(path, source)
    assert report.passed
    assert report.coverage.share == 1 or build is build_biased_attention


def shift_origins(text):
    record = json.loads(text)
    origins = list(record["values"].values())
    record["values"] = dict(zip(record["values"], [*origins[-1:], *origins[:-1]], strict=True))
    return json.dumps(record)


@pytest.mark.parametrize(
    "edit_record",
    [
        lambda text: text[:-9],
        lambda text: text.replace('"layouts":[', '"layouts":[[[9,0,1,null,0]],'),
        lambda text: text.replace('"layouts":[', '"layouts":[[[0,0,0,"x",0]],'),
        lambda text: text.replace('"values":{', '"values":{"missing":[[0,0]],'),
        shift_origins,
    ],
)
def test_damaged_record_neither_fails_valid_file_nor_hides_fault(edit_record, tmp_path):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(8, "tanh", name=f"d{index}") for index in range(4)]
    cnnx.export(
        source := keras.Sequential([keras.Input((8,)), *stack]), path := tmp_path / "m.onnx"
    )
    save_with_record(path, edit_record)
    assert cnnx.verify(path, source).passed
    faulty_path = save_mutated_copy(path, tmp_path / "wrong.onnx", "d2/MatMul", lambda w: w * 1.001)
    assert not cnnx.verify(faulty_path, source).passed


def test_rescaled_layers_are_valid_despite_record(tmp_path):
    stack = [layers.Dense(8, "relu", use_bias=False, name=f"d{index}") for index in range(3)]
    cnnx.export(
        source := keras.Sequential([keras.Input((8,)), *stack]), path := tmp_path / "m.onnx"
    )
    save_mutated_copy(path, path, "d0/MatMul", lambda w: w * 2)
    model = onnx.load(path)
    (kernel,) = (t for t in model.graph.initializer if t.name == "d1/MatMul/input1")
    kernel.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(kernel) / 2, kernel.name)
    )
    onnx.save(model, path)
    assert cnnx.verify(path, source).passed


@pytest.mark.parametrize(("bound", "is_valid"), [(6, True), (7, False)])
def test_guess_that_holds_only_on_samples_is_not_used_at_boundary(bound, is_valid, tmp_path):
    """The Relu's output equals that of the Clip on every random sample."""
    head = "(float[n, 8] x) => (float[n, 8] y) { a = MatMul(x, w) "
    weights = {"w": draw_normal(8, 8) / 4, "low": np.float32(0)}
    text = head + "b = Clip(a, low, high)  y = MatMul(b, w) }"
    source = save_text_graph(tmp_path / "a.onnx", text, high=np.float32(6), **weights)
    text = head + "r = Relu(a)  b = Min(r, high)  y = MatMul(b, w) }"
    path = save_text_graph(tmp_path / "b.onnx", text, high=np.float32(bound), **weights)
    assert cnnx.verify(path, source).passed == is_valid
    assert cnnx.verify(source, path).passed == is_valid
