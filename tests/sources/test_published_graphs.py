"""Test the forms of SavedModel and frozen graph that are commonly published, with no options."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import cnnx
from tests.helpers import run_onnxruntime
from tests.sources import model_files
from tests.sources.model_files import assert_output_close, v1

RNG = np.random.default_rng(0)
IMAGES, KERNEL, ROWS, MATRIX = (
    RNG.normal(size=shape).astype("float32")
    for shape in ((2, 6, 6, 3), (3, 3, 3, 4), (2, 3), (3, 3))
)
PADDINGS = [[0, 0], [1, 1], [1, 1], [0, 0]]


def convolve_images(images):
    return tf.nn.conv2d(images, KERNEL, 1, "VALID")


def export_frozen_graph(build_graph, directory, output_path):
    content = model_files.build_graph_def(build_graph).SerializeToString()
    return cnnx.export(model_files.write_file(directory / "model.pb", content), output_path)


def test_restores_keras3_variables_of_saved_model_save(tmp_path, out):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(2)])
    tf.saved_model.save(model, tmp_path / "model")
    cnnx.export(tmp_path / "model", out)
    assert_output_close(out, model(ROWS), ROWS)


class UnsignedModule(tf.Module):
    def __init__(self):
        # Both variables have the same name.
        self.first, self.second = tf.Variable(MATRIX), tf.Variable(MATRIX.T)
        self.bias = tf.constant(MATRIX[0])

    @tf.function(autograph=False)
    def __call__(self, x, training=False):
        return x * 2 if training else x @ self.first @ self.second + self.bias

    @tf.function(autograph=False)
    def encode(self, x):
        return {"sum": x + 1, "code": x @ self.second}


def test_exports_inference_trace_of_saved_model_without_signature(tmp_path, out):
    module = UnsignedModule()
    module(ROWS, True), module(ROWS), module.encode(ROWS)
    tf.saved_model.save(module, tmp_path / "model")
    assert "Select another (encode)" in " ".join(cnnx.export(tmp_path / "model", out).notes)
    assert_output_close(out, module(ROWS), ROWS)
    report = cnnx.export(tmp_path / "model", out, signature="encode")
    outputs = dict(zip([y.name for y in report.outputs], run_onnxruntime(out, ROWS), strict=True))
    np.testing.assert_allclose(outputs["code"], ROWS @ MATRIX.T, atol=1e-5)


def test_exports_saved_concrete_function(tmp_path, out):
    matrix = tf.constant(MATRIX)
    function = tf.function(lambda x: x @ matrix, autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec([None, 3]))
    tf.saved_model.save(concrete, tmp_path / "model", signatures={})
    cnnx.export(tmp_path / "model", out)
    assert_output_close(out, ROWS @ MATRIX, ROWS)


def test_rejects_saved_model_without_function(tmp_path, out):
    tf.saved_model.save(UnsignedModule(), tmp_path / "model")
    with pytest.raises(cnnx.CnnxError, match="neither a signature nor a traced"):
        cnnx.export(tmp_path / "model", out)


@pytest.mark.parametrize("is_v1", [True, False])
def test_dense_example_features_become_inputs(is_v1, tmp_path, out):
    def build_graph():
        examples = v1.placeholder(tf.string, [None])
        if is_v1:
            keys, defaults = ["age", "size"], [tf.zeros(0)] * 2
            age, size = tf.raw_ops.ParseExample(
                serialized=examples, names=[], sparse_keys=[], dense_keys=keys,
                dense_defaults=defaults, sparse_types=[], dense_shapes=[[1], [2]],
            ).dense_values  # fmt: skip
        else:
            specs = {
                k: tf.io.FixedLenFeature([n], tf.float32) for k, n in (("age", 1), ("size", 2))
            }
            age, size = tf.io.parse_example(examples, specs).values()
        scores = tf.matmul(tf.concat([age, size], 1), MATRIX)
        tf.tile([["a", "b", "c"]], [tf.shape(scores)[0], 1])
        tf.nn.softmax(scores)

    report = export_frozen_graph(build_graph, tmp_path, out)
    assert [x.name for x in report.inputs] == ["age", "size"]
    scores = run_onnxruntime(out, ROWS[:, :1].copy(), ROWS[:, 1:].copy())[-1]
    np.testing.assert_allclose(scores, tf.nn.softmax(ROWS @ MATRIX), atol=1e-5)


def test_decoded_sample_image_becomes_input(tmp_path, out):
    pixels = RNG.integers(0, 256, (6, 6, 3), "uint8")
    content = tf.io.encode_jpeg(pixels).numpy()

    def build_graph():
        convolve_images(tf.cast(tf.io.decode_jpeg(content, 3), tf.float32)[None] / 255)

    export_frozen_graph(build_graph, tmp_path, out)
    assert_output_close(out, convolve_images(pixels[None] / np.float32(255)), pixels)


def test_queue_declares_input_shape_and_its_labels_are_dropped(tmp_path, out):
    def build_graph():
        queue = tf.queue.FIFOQueue(4, [tf.float32, tf.int64], [(6, 6, 3), ()])
        images, labels = queue.dequeue_up_to(v1.placeholder(tf.int32))
        convolve_images(images), tf.identity(labels)

    (spec,) = export_frozen_graph(build_graph, tmp_path, out).inputs
    assert spec.shape[1:] == (6, 6, 3)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x @ MATRIX, ROWS),
        (lambda x: convolve_images(2 * x - 1), IMAGES),
        (lambda x: convolve_images(tf.expand_dims(x, 0)), IMAGES[0]),
        (lambda x: convolve_images(tf.pad(x, PADDINGS, "REFLECT")), IMAGES),
        (lambda x: convolve_images(tf.transpose(x, [0, 2, 3, 1])), IMAGES.transpose(0, 3, 1, 2)),
    ],
)
def test_infers_unknown_rank_from_consumers(function, x, tmp_path, out):
    export_frozen_graph(lambda: function(v1.placeholder(tf.float32)), tmp_path, out)
    assert_output_close(out, function(tf.constant(x)), x.copy())


def test_imports_legacy_image_ops(tmp_path, out):
    def build_graph():
        x = v1.placeholder(tf.float32, [None, 6, 6, 3])
        x = tf.raw_ops.Reverse(tensor=v1.Print(x, [], first_n=0), dims=[False, True, False, False])
        x = tf.raw_ops.SpaceToBatch(input=x, paddings=[[0, 0], [0, 0]], block_size=2)
        x = tf.raw_ops.BatchToSpace(input=x * 2, crops=[[0, 0], [0, 0]], block_size=2)
        tf.raw_ops.FusedResizeAndPadConv2D(
            input=x, size=[8, 8], paddings=PADDINGS, filter=KERNEL,
            mode="REFLECT", strides=[1] * 4, padding="VALID",
        )  # fmt: skip

    assert "unfused kernels" in " ".join(export_frozen_graph(build_graph, tmp_path, out).notes)
    resized = v1.image.resize_bilinear(IMAGES[:, ::-1] * 2, [8, 8])
    assert_output_close(out, convolve_images(tf.pad(resized, PADDINGS, "REFLECT")), IMAGES)


def test_imports_first_version_of_nms_and_keeps_detection_count(tmp_path, out):
    def select_boxes(rows):
        arguments = {"boxes": rows[:, :4], "scores": rows[:, 4], "max_output_size": 200}
        return tf.raw_ops.NonMaxSuppression(**arguments, iou_threshold=0.3)

    def build_graph():
        indices = select_boxes(v1.placeholder("float32", [300, 5]))
        tf.identity(indices), tf.identity(tf.shape(indices)[0])

    export_frozen_graph(build_graph, tmp_path, out)
    rows = RNG.normal(size=(300, 5)).astype("float32")
    indices, count = run_onnxruntime(out, rows)
    np.testing.assert_array_equal(indices, select_boxes(rows))
    assert count == len(indices)


@pytest.mark.parametrize("has_assertion", [False, True])
def test_checks_layers_after_a_loop_individually(has_assertion, tmp_path, out):
    def flip_image(image):
        with tf.control_dependencies([tf.Assert(tf.size(image) > 0, [0])] * has_assertion):
            return image[::-1] * tf.constant(2.0)

    def build_graph():
        images = tf.map_fn(flip_image, v1.placeholder(tf.float32, [None, 6, 6, 3]))
        convolve_images(tf.nn.tanh(convolve_images(images))[..., :3])

    assert export_frozen_graph(build_graph, tmp_path, out).coverage.share == 1


@pytest.mark.parametrize("dtype", ["string", "float32"])
def test_equality_of_independent_axes_is_verified_on_broadcastable_sizes(dtype, out):
    def compare_rows(x, y):
        return (x if dtype == "string" else tf.map_fn(tf.round, x)) == y

    cnnx.export(tf.function(compare_rows, [tf.TensorSpec([None], dtype)] * 2, autograph=False), out)
    x, y = (
        np.array(rows).astype(dtype.replace("string", "O")) for rows in (["1", "2"], ["1", "3"])
    )
    assert run_onnxruntime(out, x, y)[0].tolist() == [True, False]


@pytest.mark.parametrize("is_saved", [False, True])
def test_state_accumulates_random_draws(is_saved, tmp_path, out):
    module = tf.Module()
    module.position = tf.Variable(tf.zeros(3))

    def advance_position(x):
        return x + module.position.assign_add(tf.random.uniform([3], 1, 2))

    module.advance = tf.function(advance_position, [tf.TensorSpec([3])], autograph=False)
    tf.saved_model.save(module, tmp_path / "model")
    cnnx.export(tmp_path / "model" if is_saved else module.advance, out)
    y, position = run_onnxruntime(out, ROWS[0], np.full(3, 10, "float32"))
    assert ((position >= 11) & (position <= 12)).all()
    np.testing.assert_allclose(y, ROWS[0] + position, rtol=1e-6)
