"""A small network, and functions that save it in each model format."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.helpers import run_onnxruntime

v1 = tf.compat.v1
IMAGE_SHAPE = (6, 6, 3)
_rng = np.random.default_rng(0)
IMAGES = _rng.normal(size=(2, *IMAGE_SHAPE)).astype("float32")
WEIGHTS = {
    "kernel": _rng.normal(0, 0.3, (3, 3, 3, 4)).astype("float32"),
    "bias": _rng.normal(0, 0.1, 4).astype("float32"),
    "dense": _rng.normal(0, 0.3, (4, 5)).astype("float32"),
    "dense_bias": _rng.normal(0, 0.1, 5).astype("float32"),
}


def compute_features(images):
    return np.maximum(tf.nn.conv2d(images, WEIGHTS["kernel"], 1, "SAME") + WEIGHTS["bias"], 0)


def compute_logits(features):
    return features.mean((1, 2)) @ WEIGHTS["dense"] + WEIGHTS["dense_bias"]


LOGITS = compute_logits(compute_features(IMAGES))


def assert_output_close(path, expected, *inputs):
    (actual,) = run_onnxruntime(path, *(inputs or [IMAGES]))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def build_keras_model(library=keras, activation="relu"):
    layers = library.layers
    x = image = library.Input(IMAGE_SHAPE, name="image")
    x = layers.Conv2D(4, 3, padding="same", name="conv")(x)
    x = layers.Activation(activation, name="features")(x)
    x = layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(x))
    model = library.Model(image, layers.Dense(5, name="logits")(x))
    model.set_weights(list(WEIGHTS.values()))
    model.compile("adam", "mse")
    return model


def build_network(image, dropout=lambda x: x, weights=None):
    """Add the network to the default graph, with variables unless `weights` is passed."""
    w = weights or {
        name: v1.get_variable(name, initializer=value, use_resource=False)
        for name, value in WEIGHTS.items()
    }
    x = tf.nn.bias_add(tf.nn.conv2d(image, w["kernel"], 1, "SAME"), w["bias"])
    x = tf.reduce_mean(tf.nn.relu(x, name="features"), (1, 2))
    return tf.nn.bias_add(dropout(x) @ w["dense"], w["dense_bias"], name="logits")


def create_image_input():
    return v1.placeholder("float32", (None, *IMAGE_SHAPE), "image")


def add_training_ops(logits, labels=None):
    labels = v1.placeholder("int64", (None,), "labels") if labels is None else labels
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    v1.train.AdamOptimizer().minimize(loss)
    tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), "float32"), name="accuracy")
    v1.summary.scalar("loss", loss)


def build_training_graph():
    keep_prob = v1.placeholder("float32", (), "keep_prob")
    logits = build_network(create_image_input(), lambda x: v1.nn.dropout(x, rate=1 - keep_prob))
    add_training_ops(logits)


def save_checkpoint(directory, build=build_training_graph):
    with tf.Graph().as_default(), v1.Session() as session:
        build()
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(directory / "model.ckpt"))
    return directory / "model.ckpt.meta"


def build_graph_def(build=lambda: build_network(create_image_input(), weights=WEIGHTS)):
    with tf.Graph().as_default() as graph:
        build()
    return graph.as_graph_def()


def write_file(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_tf1_saved_model(directory):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        build_training_graph()
        session.run(v1.global_variables_initializer())
        image, keep_prob, logits = (
            graph.get_tensor_by_name(f"{name}:0") for name in ("image", "keep_prob", "logits")
        )
        inputs = {"image": image, "keep_prob": keep_prob}
        v1.saved_model.simple_save(session, str(directory / "model"), inputs, {"logits": logits})
    return directory / "model"


def save_tf2_saved_model(directory, keys=("serving_default",)):
    """Each signature after the first negates the logits."""
    module = tf.Module()
    module.weights = {name: tf.Variable(value) for name, value in WEIGHTS.items()}

    def trace_signature(sign):
        function = tf.function(
            lambda image: {"logits": sign * build_network(image, weights=module.weights)},
            autograph=False,
        )
        return function.get_concrete_function(tf.TensorSpec((None, *IMAGE_SHAPE), name="image"))

    signatures = {key: trace_signature(-1.0 if index else 1.0) for index, key in enumerate(keys)}
    tf.saved_model.save(module, str(directory / "model"), signatures)
    return directory / "model"


def make_keras_saver(library, name):
    def save_model(directory):
        build_keras_model(library).save(str(directory / name))
        return directory / name

    return save_model


def make_json_saver(library, weights):
    def save_model(directory):
        model = build_keras_model(library)
        model.save_weights(str(directory / weights))
        return write_file(directory / "model.json", model.to_json())

    return save_model


def to_tflite(function, *specs, **options):
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module())
    for name, value in options.items():
        setattr(converter, name, value)
    return converter.convert()


def save_tflite(directory):
    def compute_outputs(image):
        features = tf.nn.conv2d(image, WEIGHTS["kernel"], 1, "SAME") + WEIGHTS["bias"]
        pooled = tf.reduce_mean(tf.nn.relu(features, name="features"), (1, 2))
        return {"logits": pooled @ WEIGHTS["dense"] + WEIGHTS["dense_bias"]}

    spec = tf.TensorSpec((None, *IMAGE_SHAPE), name="image")
    return write_file(directory / "model.tflite", to_tflite(compute_outputs, spec))


SAVERS = {
    "keras3_keras": make_keras_saver(keras, "model.keras"),
    "keras3_h5": make_keras_saver(keras, "model.h5"),
    "keras3_json": make_json_saver(keras, "model.weights.h5"),
    "keras2_keras": make_keras_saver(tf_keras, "model.keras"),
    "keras2_h5": make_keras_saver(tf_keras, "model.h5"),
    "keras2_json": make_json_saver(tf_keras, "weights.h5"),
    "tf2_saved_model": save_tf2_saved_model,
    "tf1_saved_model": save_tf1_saved_model,
    "checkpoint": save_checkpoint,
    "graph": lambda directory: write_file(
        directory / "model.pb", build_graph_def().SerializeToString()
    ),
    "text_graph": lambda directory: write_file(directory / "model.pbtxt", str(build_graph_def())),
    "tflite": save_tflite,
}
