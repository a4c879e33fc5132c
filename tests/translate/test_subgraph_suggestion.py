"""Run each suggested command, and compare the exported part with the model's real result."""

import shlex
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from typer.testing import CliRunner

import cnnx
from cnnx.cli import app

RNG = np.random.default_rng(0)
KERNEL = RNG.normal(size=(3, 3, 3, 4)).astype("float32")
MATRIX = RNG.normal(size=(6, 4)).astype("float32")
FEATURES = RNG.normal(size=(2, 6)).astype("float32")
IMAGES = RNG.integers(0, 256, (2, 8, 8, 3), "uint8")


def export_suggestion(path, expected_flags):
    """Run the command that the failed export of `path` prints, and load the file that it writes."""
    output = ["-o", str(path.with_name("m.onnx"))]
    failure = CliRunner().invoke(app, ["export", str(path), *output])
    command = shlex.split(failure.output.strip().splitlines()[-1])
    assert command == ["cnnx", "export", str(path), *expected_flags.split()], failure.output
    success = CliRunner().invoke(app, [*command[1:], *output])
    assert success.exit_code == 0, success.output
    return cnnx.Session(output[1])


def assert_outputs_close(session, inputs, expected_outputs):
    feeds = {spec.name: np.asarray(x) for spec, x in zip(session.inputs, inputs, strict=True)}
    for actual, expected in zip(session.run(feeds).values(), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def save_function(function, spec, directory, kind):
    concrete = tf.function(function).get_concrete_function(spec)
    if kind == "saved_model":
        tf.saved_model.save(tf.Module(), directory / "model", concrete)
        return directory / "model"
    graph_def = convert_variables_to_constants_v2(concrete).graph.as_graph_def()
    (directory / "m.pb").write_bytes(graph_def.SerializeToString())
    return directory / "m.pb"


@pytest.mark.parametrize(
    ("kind", "expected_name"), [("keras", "tokens"), ("saved_model", "RaggedTensorToTensor")]
)
def test_cuts_after_text_vectorization(kind, expected_name, tmp_path):
    tokenizer = layers.TextVectorization(vocabulary=["a", "b"], name="tokens")
    head = [layers.Embedding(4, 3), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((1,), dtype="string"), tokenizer, *head])
    path = tmp_path / ("m.keras" if kind == "keras" else "model")
    model.save(path) if kind == "keras" else model.export(path, verbose=False)
    session, text = export_suggestion(path, f"--inputs {expected_name}"), tf.constant([["b A c"]])
    assert_outputs_close(session, [tokenizer(text)], [model(text)])


def test_cuts_after_each_hash_and_keeps_other_inputs(tmp_path):
    city, job = (keras.Input((1,), dtype="string", name=name) for name in ("city", "job"))
    age = keras.Input((1,), name="age")
    hashes = [layers.Hashing(5, name=f"{x.name}_id")(x) for x in (city, job)]
    encoded = [layers.CategoryEncoding(5)(x) for x in hashes]
    score = layers.Dense(2)(layers.Concatenate()([*encoded, layers.Rescaling(0.1)(age)]))
    model = keras.Model([city, job, age], score)
    model.save(tmp_path / "m.keras")
    session = export_suggestion(tmp_path / "m.keras", "--inputs age,job_id,city_id")
    inputs = [tf.constant([["Oslo"]]), tf.constant([["cook"]]), tf.constant([[30.0]])]
    ids = keras.Model(model.inputs[:2], hashes)(inputs[:2])
    assert_outputs_close(session, [inputs[2], *ids[::-1]], [model(inputs)])


def classify_images(images):
    features = tf.nn.conv2d(tf.image.resize(images, (6, 6)) / 255, KERNEL, 1, "VALID")
    return tf.reduce_mean(features, (1, 2))


@pytest.mark.parametrize("kind", ["saved_model", "frozen_graph"])
def test_cuts_after_jpeg_decoding(kind, tmp_path):
    def classify_file(content):
        return classify_images(tf.io.decode_jpeg(content, 3)[None])

    path = save_function(classify_file, tf.TensorSpec((), tf.string), tmp_path, kind)
    session = export_suggestion(path, "--inputs DecodeJpeg")
    assert_outputs_close(session, IMAGES[:1], [classify_images(IMAGES[:1])])


@pytest.mark.parametrize("kind", ["saved_model", "frozen_graph"])
def test_cuts_after_loop_that_decodes_jpegs(kind, tmp_path):
    def decode_file(content):
        return tf.image.resize(tf.io.decode_jpeg(content, 3), (8, 8), "area")

    def classify_files(contents):
        return classify_images(tf.map_fn(decode_file, contents, fn_output_signature=tf.float32))

    path = save_function(classify_files, tf.TensorSpec([None], tf.string), tmp_path, kind)
    session = export_suggestion(path, "--inputs TensorListStack")
    assert_outputs_close(session, [IMAGES], [classify_images(IMAGES)])


def test_cuts_after_tensorflow1_loop(tmp_path):
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            contents = tf.compat.v1.placeholder(tf.string, [None])
            decode_file = partial(tf.io.decode_jpeg, channels=3)
            images = tf.map_fn(decode_file, contents, fn_output_signature=tf.uint8)
            classify_images(images)
    finally:
        tf.compat.v1.enable_control_flow_v2()
    (tmp_path / "m.pb").write_bytes(graph.as_graph_def(add_shapes=True).SerializeToString())
    session = export_suggestion(tmp_path / "m.pb", "--inputs TensorArrayGatherV3")
    assert_outputs_close(session, [IMAGES], [classify_images(IMAGES)])


def test_drops_formatted_classes_of_parsed_examples(tmp_path):
    def classify_examples(examples):
        x = tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([6], tf.float32)})["x"]
        scores = tf.nn.softmax(x @ MATRIX)
        classes = tf.tile(tf.as_string(tf.range(4), width=2)[None], [tf.shape(scores)[0], 1])
        return {"classes": classes, "scores": scores}

    spec = tf.TensorSpec([None], tf.string)
    path = save_function(classify_examples, spec, tmp_path, "saved_model")
    session = export_suggestion(path, "--outputs scores")
    assert_outputs_close(session, [FEATURES], [tf.nn.softmax(FEATURES @ MATRIX)])


def test_replaces_formatted_output_by_scores_and_keeps_other_outputs(tmp_path):
    def describe_scores(x):
        scores = tf.nn.softmax(x @ MATRIX, name="scores")
        return {"count": tf.reduce_sum(x, 1), "text": "p=" + tf.as_string(scores, 2)}

    path = save_function(describe_scores, tf.TensorSpec([None, 6]), tmp_path, "saved_model")
    session = export_suggestion(path, "--outputs count,scores")
    assert_outputs_close(session, [FEATURES], [FEATURES.sum(1), tf.nn.softmax(FEATURES @ MATRIX)])


def test_suggests_call_for_in_memory_function(tmp_path):
    function = tf.function(lambda x: tf.math.lgamma(x) @ MATRIX, [tf.TensorSpec([None, 6])])
    with pytest.raises(cnnx.UnsupportedOpsError, match=r"cnnx.export\(model, output, in") as caught:
        cnnx.export(function, tmp_path / "m.onnx")
    cnnx.export(function, tmp_path / "m.onnx", **caught.value.cut)
    assert_outputs_close(cnnx.Session(tmp_path / "m.onnx"), [FEATURES], [FEATURES @ MATRIX])


@pytest.mark.parametrize("location", ["weights", "between_layers", "no_layers"])
def test_suggests_no_cut_that_loses_weights(location, tmp_path):
    weights = tf.Variable(MATRIX)
    function = {
        "weights": lambda x: x @ tf.math.lgamma(weights),
        "between_layers": lambda x: tf.math.lgamma(x @ weights) @ MATRIX.T,
        "no_layers": lambda x: tf.math.lgamma(x + 1) * 2,
    }[location]
    with pytest.raises(cnnx.UnsupportedOpsError, match="compute them in the application") as caught:
        cnnx.export(tf.function(function, [tf.TensorSpec([None, 6])]), tmp_path / "m.onnx")
    assert not caught.value.cut
